import threading
import time

import numpy as np
import pytest

from tests.scheduling.rig import DECOUPLED, TENSORS, echo, instances, row, step
from tests.scheduling.test_streams import Counter
from tests.support.repository import gives, parameter, takes
from tests.support.waiting import wait_until
from tritoncore import Code, ServingError
from tritoncore.backend import Window

ADDER = *TENSORS, takes("B", "INT32", [-1])
UNFINISHED = "tritoncore_unfinished_requests"


def add(requests):
    for request in requests:
        request.respond({"OUT": request.inputs["IN"] + request.inputs["B"]})


@pytest.mark.parametrize(
    ("threaded", "cap", "pending", "unfinished"),
    [(False, [], 4, 1), (True, [], 0, 5), (True, [2], 3, 2)],
)
def test_pending_gauge_report(rig, threaded, cap, pending, unfinished):
    def speak(request):
        request.send({"OUT": row(1)})
        rig.pass_gate("slow", "middle")
        request.respond({"OUT": row(2)})

    def run(requests):
        if threaded:
            threading.Thread(target=speak, args=(requests[0],)).start()
        else:
            speak(requests[0])

    limits = [parameter("tritoncore.max_unfinished_requests", each) for each in cap]
    rig.model("first")
    rig.model("slow", DECOUPLED, *limits, run=run)
    rig.model("last")
    rig.chain("whole", "first", "slow", "last")
    rig.start()

    def gauges():
        models = "whole", "first", "slow", "last"
        return [*map(rig.pending, models), rig.metric(UNFINISHED, "slow")]

    rig.close("slow", "middle")
    readers = [rig.send("whole", n) for n in range(5)]
    wait_until(lambda: sum(len(reader.responses) for reader in readers) == unfinished)
    wait_until(lambda: gauges() == [0, 0, pending, 0, unfinished])
    rig.open_all()
    assert [reader.values() for reader in readers] == [[1, 2]] * 5
    assert gauges() == [0] * 5


def test_only_the_steps_that_lead_to_the_wanted_outputs_run(rig):
    writeable = []
    rig.model("a", run=lambda r: (writeable.append(r[0].inputs["IN"].flags.writeable), echo(r)))
    rig.model("b")
    steps = step("a", {"IN": "IN"}, {"OUT": "OUT"}), step("b", {"IN": "IN"}, {"OUT": "SIDE"})
    rig.ensemble("whole", *steps, tensors=(*TENSORS, gives("SIDE", "INT32", [-1])))
    rig.start()
    assert list(rig.server.infer("whole", {"IN": row(1)}, outputs=["SIDE"]).outputs) == ["SIDE"]
    assert rig.started("a") == []
    assert list(rig.server.infer("whole", {"IN": row(2)}).outputs) == ["OUT", "SIDE"]
    assert writeable == [False]


def test_an_error_names_the_step_and_cancels_its_siblings(rig):
    rig.model("bad", run=lambda requests: requests[0].fail(ServingError("no", Code.NOT_FOUND)))
    rig.model("busy")
    rig.model("add", tensors=ADDER, run=add)
    rig.ensemble(
        "whole",
        step("busy", {"IN": "IN"}, {"OUT": "x"}),
        step("bad", {"IN": "IN"}, {"OUT": "y"}),
        step("add", {"IN": "x", "B": "y"}, {"OUT": "OUT"}),
    )
    rig.start()
    rig.occupy("busy")
    error = rig.send("whole", 1).error()
    assert (error.message, error.code) == (
        "in ensemble 'whole', step 2 (model 'bad'): no",
        Code.NOT_FOUND,
    )
    assert rig.pending("busy") == 0


def test_a_tensor_that_a_step_left_out_is_missed_only_by_a_step_that_needs_it(rig):
    rig.model("mute", run=lambda requests: requests[0].respond({}))
    rig.model("after")
    rig.chain("early", "mute", "after")
    rig.chain("late", "after", "mute")
    rig.start()
    assert "'IN' from 'link1' (absent)" in rig.send("early", 1).error().message
    assert rig.send("late", 1).values() == []


@pytest.mark.parametrize("config", [[], [DECOUPLED]])
def test_cancellation_reaches_a_nested_step(rig, config):
    rig.model("busy", *config)
    rig.chain("inner", "busy")
    rig.chain("outer", "inner")
    rig.start()
    rig.occupy("busy")
    reader = rig.send("outer", 1)
    assert rig.pending("busy") == 1
    reader.cancel()
    assert reader.error().code is Code.CANCELLED
    assert rig.pending("busy") == 0


def test_steps_may_differ_in_whether_they_batch(rig):
    rig.model("flat", max_batch=0)
    rig.model("batched")
    rig.chain("whole", "flat", "batched", "flat")
    rig.start()
    assert rig.server.infer("whole", {"IN": row(1, 2)}).outputs["OUT"].tolist() == [[1, 2]]


def test_a_tensor_made_once_serves_each_response_of_a_stream(rig):
    rig.model("source", DECOUPLED, run=Counter())
    rig.model("add", tensors=ADDER, run=add)
    steps = (
        step("source", {"IN": "IN"}, {"OUT": "n"}),
        step("add", {"IN": "n", "B": "IN"}, {"OUT": "OUT"}),
    )
    rig.ensemble("whole", *steps)
    rig.start()
    assert rig.send("whole", 3).values() == [3, 4, 5]
    assert rig.send("whole", 0).values() == []


def test_streams_are_paired_and_the_longer_one_does_not_hang(rig):
    def few(requests):
        requests[0].send({"OUT": row(100)})
        requests[0].respond({"OUT": row(200)})

    rig.model("many", DECOUPLED, run=Counter())
    rig.model("few", DECOUPLED, run=few)
    rig.model("add", tensors=ADDER, run=add)
    rig.ensemble(
        "whole",
        step("many", {"IN": "IN"}, {"OUT": "x"}),
        step("few", {"IN": "IN"}, {"OUT": "y"}),
        step("add", {"IN": "x", "B": "y"}, {"OUT": "OUT"}),
    )
    rig.start(stream_window=Window(2))
    assert rig.send("whole", 50).values() == [100, 201]


def test_a_stream_keeps_its_order_through_a_step_with_two_instances(rig):
    rig.model("source", DECOUPLED, run=Counter())
    rig.model("pair", instances(2))
    rig.chain("whole", "source", "pair")
    rig.start()
    rig.close("pair", 0)
    reader = rig.send("whole", 4)
    wait_until(lambda: rig.metric("nv_inference_request_success", "pair") == 3)
    rig.open_all()
    assert reader.values() == [0, 1, 2, 3]


def test_two_decoupled_steps_in_a_row(rig):
    rig.model("outer", DECOUPLED, run=Counter())
    rig.model("inner", DECOUPLED, run=Counter())
    rig.chain("whole", "outer", "inner")
    rig.start(stream_window=Window(1))
    assert rig.send("whole", 5).values() == [n for count in range(5) for n in range(count)]


def test_shutdown_lets_an_accepted_request_reach_its_later_steps(rig):
    rig.model("first")
    rig.model("second")
    rig.chain("whole", "first", "second")
    rig.start(exit_timeout_secs=60)
    rig.close("first", 1)
    reader = rig.send("whole", 1)
    stopping = threading.Thread(target=rig.server.__exit__)
    stopping.start()
    wait_until(lambda: rig.on_loop(lambda engine: engine._refusing))
    with pytest.raises(ServingError, match="shutting down"):
        rig.send("second", 2)
    rig.open_all()
    stopping.join()
    assert [response.outputs["OUT"].tolist() for response in reader.responses] == [[[1]]]


def test_a_stalled_reader_holds_up_the_first_of_two_decoupled_steps(rig):
    def once(requests):
        requests[0].send({"OUT": requests[0].inputs["IN"]})
        requests[0].respond()

    rig.model("outer", DECOUPLED, run=(counter := Counter()))
    rig.model("inner", DECOUPLED, run=once)
    rig.chain("whole", "outer", "inner")
    rig.start(stream_window=Window(4))
    reader = rig.send("whole", 100)
    wait_until(lambda: rig.metric("nv_inference_request_success", "inner") >= 4)
    counter.wait_blocked_at(4)
    assert reader.values() == list(range(100))


def test_steps_that_can_only_wait_for_each_other_are_cancelled(rig):
    rig.model("twice", DECOUPLED, run=Counter())
    rig.chain("whole", "twice", "twice")
    rig.start(stream_window=Window(2), stalled_reader_timeout_secs=0.05)
    assert "the rest of the ensemble took no response" in rig.send("whole", 9).error().message


def test_a_slow_later_step_is_not_a_stalled_reader(rig):
    rig.model("source", DECOUPLED, run=Counter())
    rig.model("slow", run=lambda requests: (time.sleep(0.5), echo(requests)))
    rig.chain("whole", "source", "slow")
    rig.start(stream_window=Window(1), stalled_reader_timeout_secs=0.2)
    assert rig.send("whole", 2).values() == [0, 1]


def test_compute_time_is_the_sum_of_the_steps_without_their_waits(rig):
    rig.model("a")
    rig.model("b")
    rig.chain("inner", "a", "b")
    rig.chain("whole", "inner", "a")
    rig.start()
    rig.send("whole", 1).values()
    entries = rig.on_loop(
        lambda engine: [engine.control.statistics(name)[0] for name in ("whole", "a", "b")]
    )
    whole, a, b = (entry["inference_stats"]["compute_infer"]["ns"] for entry in entries)
    assert whole == a + b > 0


@pytest.mark.parametrize("later", [[], [DECOUPLED]])
def test_a_response_that_lacks_a_tensor_skips_its_steps_and_keeps_its_place(rig, later):
    sent = [{"SIDE": 1}] * 5 + [{"OUT": 2}, {"SIDE": 3}, {"OUT": 4, "SIDE": 4}]

    def source(requests):
        for each in sent:
            requests[0].send({name: row(value) for name, value in each.items()})
        requests[0].respond()

    both = *TENSORS, gives("SIDE", "INT32", [-1])
    rig.model("source", DECOUPLED, tensors=both, run=source)
    rig.model("later", *later)
    rig.ensemble(
        "whole",
        step("later", {"IN": "x"}, {"OUT": "OUT"}),
        step("source", {"IN": "IN"}, {"OUT": "x", "SIDE": "SIDE"}),
        tensors=both,
    )
    rig.start(stream_window=Window(2))
    responses = rig.server.stream("whole", {"IN": row(0)})
    assert [{n: t.item() for n, t in each.outputs.items()} for each in responses] == sent
    assert rig.started("later") == [2, 4]


def test_a_failed_step_counts_under_its_own_reason_and_its_ensemble_under_other(rig):
    rig.model("bad", run=lambda requests: requests[0].fail(ServingError("no")))
    rig.chain("whole", "bad")
    rig.start()
    rig.send("whole", 1).error()
    rig.occupy("bad")
    cancelled = rig.send("whole", 2)
    cancelled.cancel()
    cancelled.error()
    for model, reason in ("bad", "BACKEND"), ("whole", "OTHER"):
        assert rig.metric("nv_inference_request_failure", model, reason) == 1
        assert rig.metric("nv_inference_request_failure", model, "CANCELED") == 1


@pytest.mark.parametrize("config", [[], [DECOUPLED]])
def test_a_step_whose_output_nothing_reads_is_run(rig, config):
    rig.model("main", *config)
    rig.model("audit")
    steps = step("main", {"IN": "IN"}, {"OUT": "OUT"}), step("audit", {"IN": "OUT"}, {"OUT": "no"})
    rig.ensemble("whole", *steps)
    rig.start()
    assert (rig.send("whole", 7).values(), rig.started("audit")) == ([7], [7])


def detect(requests):
    count = int(requests[0].inputs["IN"][0, 0])
    requests[0].respond({"OUT": np.arange(count, dtype=np.int32).reshape(-1, 1)})


@pytest.mark.parametrize("count", [4, 9, 150])
@pytest.mark.parametrize("last", ["classify", "inner"])
def test_a_step_runs_in_parts_when_it_gets_too_many_rows(rig, count, last):
    rig.model("detect", run=detect)
    rig.model("classify", instances(3), max_batch=4)
    rig.chain("inner", "classify")
    rig.chain("whole", "detect", last)
    rig.start()
    assert rig.send("whole", count).read().outputs["OUT"].tolist() == [[n] for n in range(count)]
    assert sorted(rig.started("classify")) == list(range(0, count, 1 if last == "inner" else 4))


@pytest.mark.parametrize(
    ("run", "config", "words"),
    [
        (lambda batch: batch[0].fail(ServingError("no")), "", "step 2 (model 'last'): no"),
        (lambda batch: batch[0].respond({"OUT": batch[0].inputs["IN"].T}), "", "cannot be joined"),
        (echo, DECOUPLED, "takes at most 4"),
    ],
)
def test_parts_that_fail_or_do_not_fit_fail_the_request(rig, run, config, words):
    rig.model("detect", run=detect)
    rig.model("last", config, run=run, max_batch=4)
    rig.chain("whole", "detect", "last")
    rig.start()
    assert words in rig.send("whole", 9).error().message


@pytest.mark.parametrize("config", ["", DECOUPLED, "sequence_batching {}"])
def test_warm_up_samples_run_through_the_steps(rig, config):
    sample = """model_warmup { name: "w" batch_size: 1 count: 2
        inputs { key: "IN" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }"""
    rig.model("first")
    rig.model("second", config)
    rig.model("bad", run=lambda requests: requests[0].fail(ServingError("no")))
    for name, last in ("whole", "second"), ("broken", "bad"):
        rig.chain(name, "first", last)
        with (rig.folder / name / "config.pbtxt").open("a") as file:
            file.write(sample)
    rig.start(model_control_mode="explicit", load_model=["whole"])
    assert rig.started("second") == [0, 0]
    assert rig.metric("nv_inference_request_success", "whole") == 0
    with pytest.raises(ServingError, match=r"warm-up sample 'w' failed: .*step 2"):
        rig.server.load_model("broken")
    assert rig.on_loop(lambda engine: engine.runtime.budget.held) == 0
