import json
import threading

import numpy as np
import pytest

from tests.metrics.records import record
from tests.support.waiting import wait_until
from tritoncore.errors import ServingError, invalid
from tritoncore.messages import InferRequest
from tritoncore.metrics.tracing import Tracer, writer
from tritoncore.metrics.tracing.trace import parse_context
from tritoncore.settings import Settings

IDS = f"{'1' * 32}-{'1' * 16}"


@pytest.fixture
def new_tracer(tmp_path):
    made = []

    def make(frequency=0, **common):
        triton = {"file": str(tmp_path / "trace"), "log-frequency": str(frequency)}
        config = {"": {"level": "TIMESTAMPS", "rate": "1"} | common, "triton": triton}
        made.append(Tracer(Settings(trace_config=config)))
        return made[-1]

    yield make
    for tracer in made:
        tracer.close()


def start(tracer, model="m", parent=None, id="", **inputs):
    return tracer.start(model, "1", InferRequest(model, inputs, id=id), parent)


def run(tracer, count, model="m"):
    """The positions of the requests that were traced."""
    traces = [start(tracer, model, id=str(position)) for position in range(count)]
    for trace in filter(None, traces):
        trace.end(record(), None)
    return [position for position, trace in enumerate(traces) if trace]


def request_ids(folder):
    return {
        path.name: [
            each["request_id"] for each in json.loads(path.read_text()) if "request_id" in each
        ]
        for path in folder.iterdir()
    }


def test_file_has_tritons_records(new_tracer, tmp_path):
    tracer, times = new_tracer(level="TIMESTAMPS,TENSORS"), record()
    numbers = np.array([[1, 0.1]], np.float32)
    outer = start(tracer, 'en"semble', id="r\n1", x=numbers)
    numbers[:] = 0
    inner = start(tracer, parent=outer)
    inner.end(
        record(started_ns=0, compute_start_ns=0, compute_end_ns=0, finished_ns=0), invalid("no")
    )
    outer.record_outputs({"y": np.array([b"a,b", b"\xff"], object), "z": np.array(True)})
    outer.end(times, None)
    tracer.close()

    step, step_times, head, stamps, *tensors = json.loads((tmp_path / "trace").read_text())
    assert step == {"id": 2, "model_name": "m", "model_version": 1, "parent_id": 1, "error": "no"}
    assert not any(stamp["name"].startswith("COMPUTE") for stamp in step_times["timestamps"])
    assert head == {"id": 1, "model_name": 'en"semble', "model_version": 1, "request_id": "r\n1"}
    assert {stamp["name"]: stamp["ns"] - times.accepted_ns for stamp in stamps["timestamps"]} == {
        "REQUEST_START": 0,
        "QUEUE_START": 0,
        "COMPUTE_START": 1000,
        "COMPUTE_INPUT_END": 3000,
        "COMPUTE_OUTPUT_START": 6000,
        "COMPUTE_END": 10000,
        "INFER_RESPONSE_COMPLETE": 10500,
        "REQUEST_END": 10500,
    }
    assert [(each["activity"], *each["tensor"].values()) for each in tensors] == [
        ("TENSOR_QUEUE_INPUT", "x", "1,0.1", "1,2", "FP32"),
        ("TENSOR_BACKEND_OUTPUT", "y", r'"a,b","\\xff"', "2", "BYTES"),
        ("TENSOR_BACKEND_OUTPUT", "z", "1", "", "BOOL"),
    ]


def test_log_frequency_numbers_the_files(new_tracer, tmp_path):
    tracer = new_tracer(frequency=2, rate="2")
    assert run(tracer, 10) == [1, 3, 5, 7, 9]
    tracer.close()
    assert request_ids(tmp_path) == {"trace.0": ["1", "3"], "trace.1": ["5", "7"], "trace.2": ["9"]}


def test_file_appears_when_the_count_runs_out(new_tracer, tmp_path):
    tracer = new_tracer(count="2")
    assert run(tracer, 4) == [0, 1]
    wait_until((tmp_path / "trace.0").exists)
    assert request_ids(tmp_path) == {"trace.0": ["0", "1"]}
    assert tracer.get_settings()["trace_count"] == "0"
    tracer.update_settings({"trace_count": "1"})
    assert run(tracer, 4) == [0]


def test_model_follows_the_server_in_what_it_does_not_set(new_tracer):
    tracer = new_tracer(level="OFF", rate="5")
    assert not tracer.active
    tracer.update_settings({"trace_level": ["TIMESTAMPS"]}, "m")
    tracer.update_settings({"trace_rate": "2"})
    assert tracer.active
    assert (run(tracer, 4), run(tracer, 4, "other")) == ([1, 3], [])
    tracer.update_settings({"trace_count": "1"}, "m")
    assert run(tracer, 4) == [1]
    assert tracer.get_settings()["trace_count"] == "-1"
    assert tracer.update_settings({"trace_rate": None})["trace_rate"] == "5"
    cleared = tracer.update_settings({"trace_level": None, "trace_count": None}, "m")
    assert cleared == tracer.get_settings()
    assert not tracer.active


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trace_file": "elsewhere"}, "cannot be set over the network"),
        ({"trace_mode": "opentelemetry"}, "cannot be set over the network"),
        ({"trace_rate": "0"}, "at least 1"),
        ({"trace_rate": 1.5}, "whole number"),
        ({"trace_count": "-2"}, "at least -1"),
        ({"trace_level": ["OFF", "TENSORS"]}, "OFF alone"),
        ({"trace_colour": None}, "no trace setting"),
    ],
)
@pytest.mark.parametrize("model", ["", "m"])
def test_bad_change_is_refused_whole(new_tracer, change, message, model):
    tracer = new_tracer()
    before = tracer.get_settings(model)
    with pytest.raises(ServingError, match=message):
        tracer.update_settings({"log_frequency": "9"} | change, model)
    assert tracer.get_settings(model) == before


def test_tracing_needs_somewhere_to_write(tmp_path):
    with pytest.raises(ServingError, match="nowhere to go"):
        Tracer(Settings()).update_settings({"trace_level": ["TIMESTAMPS"]})
    with pytest.raises(ServingError, match="folder that can be written"):
        Tracer(Settings(trace_config={"triton": {"file": str(tmp_path / "missing/trace")}}))
    with pytest.raises(ServingError, match="no triton setting 'path'"):
        Tracer(Settings(trace_config={"triton": {"path": "trace"}}))


def test_stalled_sink_costs_traces_and_not_memory(new_tracer, caplog):
    gate, written = threading.Event(), []

    class Stalled:
        def write(self, trace, last):
            gate.wait()
            written.append(trace)

        def close(self):
            pass

    trace, stalled = start(new_tracer()), writer.Writer(Stalled())
    trace.nbytes = writer.MAX_BACKLOG_BYTES // 4
    for _ in range(10):
        stalled.put(trace, last=False)
    gate.set()
    stalled.close()
    assert len(written) == 4
    assert "dropped" in caplog.text


@pytest.mark.parametrize(
    "header",
    ["", "junk", f"00-{'0' * 32}-{'1' * 16}-01", f"ff-{IDS}-01", f"00-{IDS}-01-more"],
)
def test_invalid_traceparent_is_ignored(header):
    assert parse_context(header, "a=b") is None


@pytest.mark.parametrize(
    ("sent", "kept"), [(" a=b, c=d ", "a=b, c=d"), ("a=b\r\nc: d", ""), ("a=" + "b" * 20_000, "")]
)
def test_tracestate_is_kept_if_it_is_fit_for_a_header(sent, kept):
    assert parse_context(f"01-{IDS}-01-more", sent).state == kept
