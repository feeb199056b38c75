import asyncio
import gc
import random
import threading
import weakref

import pytest

from tests.scheduling.rig import DECOUPLED, echo, instances, row, value_of
from tests.support.repository import parameter
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore import Code, ServingError
from tritoncore.backend import InferRequest
from tritoncore.policies.batcher import DynamicBatcher
from tritoncore.policies.sequences import SequenceBatcher
from tritoncore.scheduling import alarms

STAGED = "tritoncore_staged_batches"


@pytest.mark.parametrize(
    ("config", "settings", "staged"),
    [
        ([], {}, 4),
        ([], {"staged_batches": 1}, 1),
        ([parameter("tritoncore.staged_batches", 7)], {"staged_batches": 1}, 7),
    ],
)
def test_prefetch_report_the_depth_can_be_seen_and_set(rig, config, settings, staged):
    rig.model("m", instances(2), *config)
    rig.start(**settings)
    rig.occupy("m", 100), rig.occupy("m", 101)
    readers = [rig.send("m", n) for n in range(10)]
    wait_until(lambda: rig.metric(STAGED, "m") == staged)
    assert rig.pending("m") == 10
    readers[0].cancel()
    assert readers[0].error().code is Code.CANCELLED
    # One instance stays stuck, and no request is left behind it.
    rig.open("m", 101)
    assert [reader.values() for reader in readers[1:]] == [[n] for n in range(1, 10)]
    assert (rig.pending("m"), rig.metric(STAGED, "m")) == (0, 0)


def test_an_instance_takes_its_next_batch_while_the_loop_is_busy(rig):
    rig.model("m")
    rig.start()
    rig.occupy("m")
    for value in (1, 2, 3):
        rig.send("m", value)

    def hold_the_loop(engine):
        rig.open("m", 0)
        return wait_until(lambda: rig.started("m") == [0, 1, 2, 3])

    assert rig.on_loop(hold_the_loop)


def test_a_burst_is_not_refused_while_an_instance_is_free(rig):
    rig.model("m", instances(2), "dynamic_batching { default_queue_policy { max_queue_size: 1 } }")
    rig.start()
    responses = []
    requests = [InferRequest("m", {"IN": row(n)}) for n in range(3)]
    rig.on_loop(lambda engine: [engine.submit(each, responses.append) for each in requests])
    wait_until(lambda: len(responses) == 3)
    assert sorted(rig.started("m")) == [0, 1, 2]


@pytest.mark.parametrize("timer", [alarms._TimerFd, alarms._LoopTimer])
def test_a_timeout_fires_while_the_instance_is_busy(rig, monkeypatch, timer):
    monkeypatch.setattr(alarms, "_TimerFd", timer)
    rig.model("m")
    rig.start()
    rig.occupy("m")
    for _ in range(2):
        assert "timeout expired" in rig.send("m", 1, timeout_us=2000).error().message
    assert rig.metric("nv_inference_request_failure", "m", "REJECTED") == 2


def test_preserve_ordering_holds_back_a_quicker_response(rig):
    rig.model("m", instances(2), "dynamic_batching { preserve_ordering: true }")
    rig.start()
    slow, quick = rig.occupy("m"), rig.send("m", 1)
    wait_until(lambda: rig.metric("nv_inference_exec_count", "m") == 1)
    assert not quick.ended
    rig.open_all()
    assert (slow.values(), quick.values()) == ([0], [1])


def test_requests_wait_for_an_instance_that_is_down_and_fail_when_it_is_dead(rig):
    rig.model("m")
    rig.start()
    health = rig.contexts["m"][0].health
    health.down("it tripped")
    waiting = rig.send("m", 1)
    assert (rig.server.is_model_ready("m"), rig.pending("m")) == (False, 1)
    health.up()
    assert waiting.values() == [1]
    health.down("it tripped")
    doomed = rig.send("m", 2)
    health.dead("it fell")
    assert "it fell" in doomed.error().message
    with pytest.raises(ServingError, match="it fell"):
        rig.send("m", 3)


def test_a_stuck_thread_fails_its_request_and_then_liveness(rig, caplog):
    rig.model("m")
    rig.start(execute_timeout_secs=0.1)
    assert "stuck in execute" in rig.occupy("m").error().message
    assert not rig.on_loop(lambda engine: engine.live)
    assert "pass_gate" in caplog.text


class Pipelined:
    max_concurrency = 3
    is_pipelined = True

    def __init__(self):
        self.gate, self.batches = asyncio.Event(), []

    async def execute(self, requests):
        self.batches.append(len(requests))
        await self.gate.wait()
        echo(requests)


def test_only_full_batches_queue_up_in_a_pipeline(rig):
    rig.model("m", "dynamic_batching {}", run=(instance := Pipelined()), max_batch=4)
    rig.start()
    readers = [rig.send("m", 0)]
    wait_until(lambda: instance.batches == [1])
    for number in range(1, 7):
        readers.append(rig.send("m", number))
        assert rig.pending("m") == number % 4
    rig.on_loop(lambda engine: instance.gate.set())
    assert [reader.values() for reader in readers] == [[n] for n in range(7)]
    assert instance.batches == [1, 4, 2]


def test_an_idle_pipeline_is_served_before_one_that_has_room(rig):
    rig.model("m", instances(2), run=(instance := Pipelined()))
    rig.start()
    readers = [rig.send("m", number) for number in range(2)]
    wait_until(lambda: len(instance.batches) == 2)
    assert rig.on_loop(lambda e: [len(each.executions) for each in e.model("m").instances]) == [
        1,
        1,
    ]
    rig.on_loop(lambda engine: instance.gate.set())
    assert [reader.values() for reader in readers] == [[0], [1]]


def test_an_async_instance_overlaps_as_many_batches_as_it_says(rig):
    class Overlapping:
        max_concurrency = 3
        gate = asyncio.Event()
        running = 0

        async def execute(self, requests):
            self.running += 1
            await self.gate.wait()
            echo(requests)

    rig.model("m", run=(instance := Overlapping()))
    rig.start()
    for _ in range(2):
        instance.running = 0
        readers = [rig.send("m", n) for n in range(5)]
        wait_until(lambda: instance.running == 3)
        assert rig.pending("m") == 2
        rig.on_loop(lambda engine: instance.gate.set())
        assert [reader.values() for reader in readers] == [[n] for n in range(5)]
        instance.gate.clear()


def test_shutdown_ends_requests_that_never_finish(rig):
    rig.model("m", DECOUPLED, run=lambda requests: None)
    rig.start(exit_timeout_secs=0.2)
    reader = rig.send("m", 1)
    rig.stop()
    assert [response.error.code for response in reader.responses] == [Code.UNAVAILABLE]


@pytest.mark.parametrize("seed", range(8))
def test_every_request_ends_once_and_the_gauge_is_exact_through_random_events(rig, seed):
    chance = random.Random(seed)
    permits = threading.Semaphore(0)

    def run(requests):
        assert permits.acquire(timeout=TIMEOUT)
        for request in requests:
            if value_of(request) % 7 == 0:
                request.fail(ServingError("unlucky"))
        echo(requests)

    policy = "default_queue_policy { max_queue_size: 6 allow_timeout_override: true }"
    batching = f"dynamic_batching {{ priority_levels: 2 default_priority_level: 2 {policy} }}"
    rig.model("m", instances(2), batching, max_batch=3, run=run)
    rig.start()
    readers, refused = {}, 0

    def gauge_is_exact():
        started = rig.started("m")
        waiting = [n for n, reader in readers.items() if n not in started and not reader.ended]
        return rig.pending("m") == len(waiting)

    for number in range(120):
        event = chance.random()
        if event < 0.55:
            fields = {"priority": chance.randint(0, 2), "timeout_us": chance.choice([0, 0, 500])}
            try:
                readers[number] = rig.send("m", number, **fields)
            except ServingError:
                refused += 1
        elif event < 0.7 and readers:
            chance.choice(list(readers.values())[-8:]).cancel()
        elif event < 0.8:
            health = chance.choice(rig.contexts["m"]).health
            health.down("crashed") if chance.random() < 0.5 else health.up()
        else:
            permits.release()
        wait_until(gauge_is_exact, timeout=10)

    permits.release(len(readers))
    rig.contexts["m"][0].health.up()
    wait_until(lambda: all(reader.ended for reader in readers.values()))
    assert [len(reader.responses) for reader in readers.values()] == [1] * len(readers)
    assert len(set(rig.started("m"))) == len(rig.started("m"))
    counts = [rig.metric(f"nv_inference_request_{each}", "m") for each in ("success", "failure")]
    good = sum(reader.responses[0].error is None for reader in readers.values())
    assert counts == [good, len(readers) - good + refused]
    assert rig.pending("m") == 0


@pytest.mark.parametrize("raised", [asyncio.CancelledError, SystemExit])
def test_an_async_instance_outlives_whatever_it_raises(rig, raised):
    class Raising:
        async def execute(self, requests):
            if value_of(requests[0]) == 0:
                raise raised
            echo(requests)

    rig.model("m", run=Raising())
    rig.start()
    assert raised.__name__ in rig.send("m", 0).error().message
    assert rig.send("m", 1).values() == [1]


def refuse(requests):
    raise ServingError("no")


def give_nonsense(requests):
    requests[0].respond({"OUT": "text"})


def copy(requests):
    requests[0].respond({"OUT": requests[0].inputs["IN"].copy()})


@pytest.mark.parametrize("run", [copy, refuse, give_nonsense])
@pytest.mark.parametrize("config", [[], [DECOUPLED], ["sequence_batching {}"]])
@pytest.mark.parametrize("target", ["m", "whole"])
def test_inputs_are_freed_at_the_end_without_the_garbage_collector(rig, run, config, target):
    rig.model("m", *config, run=run)
    rig.chain("whole", "m")
    rig.start()
    gc.disable()
    try:
        inputs = {"IN": row(1)}
        watched = weakref.ref(inputs["IN"])
        reader = rig.send(target, inputs, sequence_id=1, sequence_start=True)
        while not reader.read().final:
            pass
        reader.call = inputs = None
        wait_until(lambda: watched() is None, timeout=5)
    finally:
        gc.enable()


def test_requests_that_shutdown_gives_up_on_may_be_retried(rig):
    rig.model("m")
    rig.start(exit_timeout_secs=0.2)
    readers = rig.occupy("m"), rig.send("m", 1)
    rig.server.__exit__()
    assert [reader.error().code for reader in readers] == [Code.UNAVAILABLE] * 2


@pytest.mark.parametrize(
    ("policy", "method", "config", "fields"),
    [
        (DynamicBatcher, "end_round", "", {}),
        (
            SequenceBatcher,
            "finish",
            "sequence_batching {}",
            {"sequence_id": 1, "sequence_start": True},
        ),
    ],
)
def test_a_fault_in_a_scheduler_fails_liveness(rig, monkeypatch, policy, method, config, fields):
    rig.model("m", config)
    rig.start()
    with monkeypatch.context() as patch:
        patch.setattr(policy, method, lambda *_: 1 / 0)
        assert rig.send("m", 1, **fields).values() == [1]
        wait_until(lambda: not rig.on_loop(lambda engine: engine.live))
        wait_until(lambda: rig.metric("nv_inference_exec_count", "m") == 1)


@pytest.mark.parametrize(
    ("policy", "batches"),
    [("", [[1, 3], [2]]), ("default_queue_policy { timeout_action: DELAY }", [[1], [2], [3]])],
)
def test_preserve_ordering_holds_across_shapes(rig, policy, batches):
    rig.model("m", f"dynamic_batching {{ preserve_ordering: true {policy} }}", max_batch=4)
    rig.start()
    rig.occupy("m")
    ended = []
    for inputs in row(1), row(2, 2), row(3):
        request = InferRequest("m", {"IN": inputs})
        rig.on_loop(lambda engine, request=request: engine.submit(request, ended.append))
    rig.open_all()
    wait_until(lambda: len(ended) == 3)
    assert [response.outputs["OUT"][0, 0] for response in ended] == [1, 2, 3]
    assert rig.batches["m"][1:] == batches


@pytest.mark.parametrize("how", ["raises", "fails all", "fails one"])
def test_a_failed_batch_can_be_run_again_singly(rig, how):
    def run(requests):
        if 2 not in map(value_of, requests):
            echo(requests)
            return
        if how == "raises":
            raise ServingError("bad")
        for request in requests:
            if how == "fails all" or value_of(request) == 2:
                request.fail(ServingError("bad"))
            else:
                echo([request])

    retries = parameter("tritoncore.retry_singly", "true")
    rig.model("m", "dynamic_batching {}", retries, max_batch=3, run=run)
    rig.start()
    rig.occupy("m")
    readers = [rig.send("m", value) for value in range(1, 5)]
    rig.open_all()
    assert readers.pop(1).error().message == "bad"
    assert [reader.values() for reader in readers] == [[1], [3], [4]]
    again = [] if how == "fails one" else [[1], [2], [3]]
    assert rig.batches["m"] == [[0], [1, 2, 3], *again, [4]]
    assert (rig.pending("m"), rig.metric("nv_inference_request_failure", "m")) == (0, 1)


def test_a_batch_that_runs_on_after_its_callers_left_is_reported(rig, caplog, monkeypatch):
    monkeypatch.setattr("tritoncore.scheduling.instance.LONG_AFTER_SECS", 0.01)
    rig.model("m")
    rig.start(model_control_mode="explicit", load_model=["m"])

    def is_ready():
        return rig.on_loop(lambda engine: engine.is_model_ready("m"))

    for value in 1, 2:
        rig.close("m", value)
        reader = rig.send("m", value)
        wait_until(lambda: value in rig.started("m"))  # noqa: B023
        reader.cancel()
        wait_until(lambda: caplog.text.count("long after its callers left, at:") == value)  # noqa: B023
        assert ("pass_gate" in caplog.text, is_ready()) == (True, False)
        if value == 1:
            rig.open("m", 1)
            wait_until(is_ready)
    rig.server.load_model("m")
    assert rig.send("m", 3).values() == [3]
