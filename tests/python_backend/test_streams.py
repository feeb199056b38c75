"""Decoupled models: order, bounds, cancellation, and streams that are never ended."""

import asyncio
import itertools
import threading
import time

import numpy as np
import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import DECOUPLED, refused
from tests.support.waiting import wait_until

COUNT, BYTES = 16, 1 << 20  # The lab's window.


def threaded_firehose():
    def execute(self, requests):
        threading.Thread(target=self.pour, args=requests).start()

    def pour(self, request):
        count, length = kit.given(request)
        sender, buffer = request.get_response_sender(), np.empty(length, np.int64)
        for number in range(count):
            if sender.is_cancelled():
                kit.note("cancelled", request.request_id())
                break
            buffer[:] = number
            sender.send(kit.answer(buffer))
            if request.request_id():
                kit.note(request.request_id())
        sender.send(flags=kit.FINAL)

    return execute, pour, DECOUPLED


@pytest.fixture(scope="module")
def firehose(module_lab):
    return module_lab.load(*threaded_firehose(), keep=True)


def settled(model, topic, at_least):
    """How many notes there are once the model has had every chance to add more."""
    model.wait_for(topic, at_least)
    time.sleep(0.2)
    return len(model.notes(topic))


def test_many_threads_stream_in_order_from_buffers_that_they_overwrite(lab, firehose):
    def read(length):
        return [(y[0], y[-1]) for y in firehose.stream(300, length)]

    for pairs in lab.pool.map(read, [1, 1, 1, 100, 5_000, 5_000, 40_000, 200_000]):
        assert pairs == [(number, number) for number in range(300)]


@pytest.mark.parametrize(("length", "held"), [(1, COUNT), (BYTES // 32, 4)], ids=["count", "bytes"])
def test_a_stalled_reader_holds_back_only_its_own_stream(firehose, length, held):
    topic = f"stalled{length}"
    stalled = firehose.stream(100, length, id=topic)
    assert next(stalled)[0] == 0
    assert settled(firehose, topic, held) <= held + 1
    assert len(list(firehose.stream(100, 1))) == 100
    assert [y[0] for y in stalled] == list(range(1, 100))


def test_a_reader_that_leaves_frees_and_cancels_a_blocked_sender(firehose):
    stream = firehose.stream(10**9, 1, id="left")
    next(stream)
    firehose.wait_for("left", COUNT)
    stream.close()
    assert firehose.wait_for("cancelled") == ["left"]


def test_on_an_event_loop_only_the_byte_limit_blocks(lab):
    async def execute(self, requests):
        count, topic = kit.first(requests[0]), requests[0].request_id()
        sender = requests[0].get_response_sender()
        for number in range(count):
            sender.send(kit.reply(number))
            kit.note(topic)
            await asyncio.sleep(0)
        sender.send(flags=kit.FINAL)

    model = lab.load(execute, DECOUPLED)
    stalled = model.stream(10 * COUNT, id="short")
    next(stalled)
    model.wait_for("short", 10 * COUNT)
    assert len(list(model.stream(3, id="other"))) == 3
    assert [y[0] for y in stalled] == list(range(1, 10 * COUNT))

    stalled = model.stream(3000, id="long")
    next(stalled)
    assert settled(model, "long", 1000) < 1100  # Each response is charged about 1 kB.
    assert [y[0] for y in stalled] == list(range(1, 3000))


def test_the_end_of_a_burst_is_delivered_while_the_model_computes(lab):
    def execute(self, requests):
        sender, response = requests[0].get_response_sender(), kit.reply(0)
        for _ in range(13):
            sender.send(response)
        kit.wait_at("go")
        sender.send(flags=kit.FINAL)

    model = lab.load(execute, DECOUPLED)
    stream = model.stream(0)
    assert len(list(itertools.islice(stream, 13))) == 13
    model.open("go")
    assert list(stream) == []


@pytest.fixture(scope="module")
def careless(module_lab):
    def execute(self, requests):
        way, sender = requests[0].request_id(), requests[0].get_response_sender()
        sender.send(kit.reply(1))
        if way == "cycle":
            cycle = [sender]
            cycle.append(cycle)
        elif way == "raise":
            self.kept = sender
            raise OSError("out of ink")
        elif way == "return":
            return [kit.reply(2)]
        elif way == "twice":
            sender.send(flags=kit.FINAL)
            try:
                sender.send(kit.reply(2))
            except pb.TritonModelException as error:
                kit.note("twice", error.message())
        return None

    return module_lab.load(execute, DECOUPLED, keep=True)


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("drop", "without sending TRITONSERVER_RESPONSE_COMPLETE_FINAL"),
        pytest.param("cycle", "without sending", marks=pytest.mark.slow),
        ("raise", "out of ink"),
        ("return", "must return None"),
    ],
)
def test_a_stream_that_the_model_never_ends_fails(careless, way, words):
    stream = careless.stream(0, id=way)
    assert next(stream).tolist() == [1]
    with refused(words):
        next(stream)


def test_sending_after_the_final_flag_raises_in_the_model(careless):
    assert len(list(careless.stream(0, id="twice"))) == 1
    assert "already sent" in careless.wait_for("twice")[0]


def test_a_rescheduled_request_keeps_its_window_and_can_be_cancelled(lab):
    def execute(self, requests):
        (request,) = requests
        self.turn = 0 if request.flags() & 1 else self.turn + 1
        last = self.turn == kit.first(request) - 1
        request.get_response_sender().send(kit.reply(self.turn), kit.FINAL if last else 0)
        kit.note(request.request_id())
        if not last:
            request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)

    model = lab.load(execute, DECOUPLED, "sequence_batching { iterative_sequence: true }")
    endless = model.stream(10**9, id="endless")
    next(endless)
    assert settled(model, "endless", COUNT) <= COUNT + 1
    endless.close()
    # A queue timeout does not apply to sequences, so it cannot end one between two turns.
    assert [y[0] for y in model.stream(50, id="next", timeout_us=1)] == list(range(50))
    wait_until(lambda: model.pending() == 0)
