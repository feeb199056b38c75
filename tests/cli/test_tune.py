"""`tritoncore tune`: the requests that it replays, and what it chooses."""

import json

import pytest
from google.protobuf import text_format

from tests.scheduling.rig import TENSORS
from tests.support.repository import takes, write_model
from tritoncore import ServingError
from tritoncore.cli import main
from tritoncore.cli.tune_report import chart, config_lines, table
from tritoncore.cli.tune_samples import make_samples, read_samples
from tritoncore.cli.tune_search import Point, Setting, best_of
from tritoncore.config import ModelConfig, read_config
from tritoncore.metrics.units import duration

WAITS = """
import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.05)
        given = [pb_utils.get_input_tensor_by_name(each, "IN").as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", each)]) for each in given]
"""
CONFIG = text_format.Parse(
    f"max_batch_size: 4 {takes('IN', 'INT32', [-1])} {takes('TEXT', 'STRING', [1])}", ModelConfig()
)
BODY = {
    "inputs": [
        {"name": "IN", "datatype": "INT32", "shape": [1, 2], "data": [[3, 4]]},
        {"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": ["café"]},
    ]
}
DATA = {"IN": {"content": [3, 4], "shape": [2]}, "TEXT": ["café"]}


@pytest.fixture
def model(tmp_path):
    config = 'backend: "python" max_batch_size: 1', *TENSORS
    return write_model(tmp_path / "models", "m", *config, files={"model.py": WAITS})


def test_a_model_that_waits_gets_more_instances_and_no_file_changes(model, tmp_path, capsys):
    written, output = (model / "config.pbtxt").read_text(), tmp_path / "chosen.pbtxt"
    flags = "--p99=5s", "--measure=100ms", "--max-instances=2", f"--output={output}"
    assert main(["tune", str(model), *flags]) == 0
    printed = capsys.readouterr()
    assert "instance_group { count: 2 kind: KIND_CPU }" in printed.out
    assert "instances 2, threads auto, callers 2" in printed.err
    assert (model / "config.pbtxt").read_text() == written
    assert read_config(output).instance_group[0].count == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--p99=1ms"], "no setting has a p99 within 1.0 ms"),
        (["--p99=1s", "--shape=IN:2,2"], "has the shape [1, 2, 2]"),
        (["--p99=1s", "--shape=in:2"], "names no input 'in'"),
        (["--p99=1s", "--requests=missing.json"], "cannot read missing.json"),
    ],
)
def test_failures_name_their_cause(model, capsys, flags, words):
    assert main(["tune", str(model), "--measure=50ms", "--max-instances=1", *flags]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps([BODY, BODY], indent=2),
        f"{json.dumps(BODY, ensure_ascii=False)}\r\n\r\n{json.dumps(BODY)}\r\n",
        json.dumps({"data": [DATA, DATA]}),
    ],
)
def test_each_form_of_file_gives_the_same_requests(tmp_path, text, encoding):
    (path := tmp_path / "requests.json").write_bytes(text.encode(encoding))
    found = [{name: a.tolist() for name, a in each.items()} for each in read_samples(path, CONFIG)]
    assert found == [{"IN": [[3, 4]], "TEXT": [["café".encode()]]}] * 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1"),
        ("[]", "holds no requests"),
        ("3", "neither request bodies"),
        ('{"X": [1]}', "no input 'X'"),
        ('{"inputs": [{"name": "IN"}]}', "lacks 'data'"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, words):
    (path := tmp_path / "requests.json").write_text(text)
    with pytest.raises(ServingError, match=words):
        read_samples(path, CONFIG)


def test_made_requests_follow_the_config():
    assert [array.shape for array in make_samples(CONFIG, {})[0].values()] == [(1, 32), (1, 1)]
    assert make_samples(CONFIG, {"IN": [5]})[0]["IN"].shape == (1, 5)


def test_a_slight_gain_does_not_pay_for_an_instance():
    points = [
        Point(Setting(1), 4, 100, 0.04, 0.05),
        Point(Setting(2, 1), 4, 103, 0.03, 0.04),
        Point(Setting(4), 16, 200, 0.1, 0.3),
    ]
    assert [best_of(points, p99) for p99 in (0.01, 0.045, 0.1, 1)] == [
        None,
        *(points[n] for n in (1, 0, 2)),
    ]
    assert list(table(points, 0.1))[-1].endswith("300 ms  over the target")
    drawn = [line.partition("|")[2].strip(" .") for line in chart(points, 0.1)]
    assert list(filter(None, drawn)) == ["C", "A", "B"]


def test_the_lines_hold_the_threads_and_the_target():
    text = "max_batch_size: 4 dynamic_batching {} instance_group { name: 'm_0' kind: KIND_CPU }"
    config = Setting(2, 3).applied_to(text_format.Parse(text, ModelConfig()), duration("0.15 s"))
    assert list(config_lines(config)) == [
        "instance_group { count: 2 kind: KIND_CPU }",
        'parameters { key: "intra_op_thread_count" value { string_value: "3" } }',
        'parameters { key: "tritoncore.latency_target_ms" value { string_value: "150" } }',
    ]


def test_a_target_needs_a_unit(model, capsys):
    with pytest.raises(SystemExit):
        main(["tune", str(model), "--p99", "150"])
    assert "such as 150ms" in capsys.readouterr().err
