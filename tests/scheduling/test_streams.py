import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.scheduling.rig import DECOUPLED, Reader, row, value_of
from tests.support.waiting import wait_until
from tritoncore import Code
from tritoncore.backend import Window


class Counter:
    """Sends as many numbered responses as the request's value."""

    def __init__(self, width=1):
        self.sent = 0
        self.width = width

    def __call__(self, requests):
        for request in requests:
            self.count(request)

    def count(self, request):
        self.request = request
        for number in range(value_of(request)):
            request.send({"OUT": np.full((1, self.width), number, np.int32)})
            self.sent += 1
        request.respond()

    def wait_blocked_at(self, sent):
        wait_until(lambda: self.sent >= sent and self.request.stream._blocked)
        assert self.sent == sent


@pytest.mark.parametrize(
    ("window", "held"), [(Window(1), 1), (Window(5), 5), (Window(64, 1000), 3), (Window(64, 1), 1)]
)
def test_response_memory_report_send_waits_for_a_slow_reader(rig, window, held):
    rig.model("m", DECOUPLED, run=(counter := Counter(width=100)))
    rig.model("bystander")
    rig.start()
    reader = rig.send("m", 50, window=window)
    counter.wait_blocked_at(held)
    assert rig.send("bystander", 1).values() == [1]
    reader.read()
    counter.wait_blocked_at(held + 1)
    assert reader.values() == list(range(1, 50))


def test_a_stalled_reader_does_not_hold_up_the_models_other_threads(rig):
    def run(requests):
        threading.Thread(target=Counter().count, args=(requests[0],)).start()

    rig.model("m", DECOUPLED, run=run)
    rig.start()
    stalled = rig.send("m", 200)
    assert rig.send("m", 200).values() == list(range(200))
    assert stalled.values() == list(range(200))


def test_a_reader_that_stays_stalled_is_cancelled_and_frees_the_instance(rig):
    rig.model("m", DECOUPLED, run=Counter())
    rig.start(stalled_reader_timeout_secs=0.1)
    stalled = rig.send("m", 1000)
    wait_until(lambda: stalled.ended)
    error = stalled.error()
    assert (error.code, "--stalled-reader-timeout-secs" in error.message) == (Code.CANCELLED, True)
    assert rig.send("m", 0).values() == []


def test_an_async_backend_waits_for_room_without_blocking_the_loop(rig):
    class Speaker:
        sent = 0

        async def execute(self, requests):
            for number in range(10):
                await requests[0].send_async({"OUT": row(number)})
                self.sent += 1
            requests[0].respond()

    rig.model("m", DECOUPLED, run=(speaker := Speaker()))
    rig.start()
    reader = rig.send("m", 0, window=Window(2))
    wait_until(lambda: len(reader.responses) == 2)
    assert rig.on_loop(lambda engine: speaker.sent) == 2
    assert reader.values() == list(range(10))


def test_the_clients_pace_reaches_the_first_step_of_an_ensemble(rig):
    rig.model("source", DECOUPLED, run=(counter := Counter()))
    rig.model("after")
    rig.chain("whole", "source", "after")
    rig.start(stream_window=Window(4))
    reader = rig.send("whole", 30)
    wait_until(lambda: len(reader.responses) == 4)
    counter.wait_blocked_at(4)
    assert reader.values() == list(range(30))


def test_preserve_ordering_does_not_block_a_model_that_interleaves_its_streams(rig):
    def run(requests):
        for number in range(20):
            for request in requests:
                request.send({"OUT": row(number)})
        for request in requests:
            request.respond()

    batching = "dynamic_batching { preserve_ordering: true max_queue_delay_microseconds: 60000000 }"
    rig.model("m", DECOUPLED, batching, max_batch=2, run=run)
    rig.start(stream_window=Window(4))
    readers = rig.send("m", 0), rig.send("m", 0)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(Reader.values, readers)) == [list(range(20))] * 2
