"""What `max_held_bytes` counts, and whom it refuses."""

import numpy as np
import pytest

from tests.scheduling.rig import DECOUPLED, echo, instances, row, value_of
from tests.support.repository import takes
from tests.support.waiting import wait_until
from tritoncore import Code, ServingError

MB = 1 << 20


def held(rig):
    return rig.on_loop(lambda engine: engine.runtime.budget.held)


def fill(rig, model, make, **fields):
    """Sends until one is refused."""
    readers = []
    with pytest.raises(ServingError, match="max-held-bytes") as caught:
        while len(readers) < 2000:
            readers.append(rig.send(model, make(), **fields))
    assert caught.value.code is Code.UNAVAILABLE
    return readers


def expand(requests):
    for request in requests:
        request.respond({"OUT": np.full((1, MB // 4), value_of(request), np.int32)})


def shrink(requests):
    for request in requests:
        request.respond({"OUT": row(value_of(request))})


def test_backlogs_never_get_another_models_requests_refused(rig):
    for name in "abc":
        rig.model(name)
    rig.start(max_held_bytes=16 * MB)
    waiting = []
    for name in "ab":
        rig.occupy(name)
        waiting += fill(rig, name, lambda: 1, nbytes=MB)
        rig.on_loop(lambda engine: (engine.hold_bytes(MB), engine.release_bytes(MB)))
        assert rig.send("c", 1, nbytes=MB).values() == [1]
    assert held(rig) <= 24 * MB
    rig.open_all()
    assert all(reader.values() == [1] for reader in waiting)
    wait_until(lambda: held(rig) == 0)


@pytest.mark.parametrize(
    ("make", "real_size"),
    [
        (lambda: {"IN": row(1)}, 2400),
        (lambda: {"IN": np.ones((1, 25_000), np.int32)}, 100_000),
        (lambda: {"IN": row(1), "TEXT": np.full((1, 2000), b"ab", object)}, 2000 * 56),
    ],
)
def test_a_request_counts_for_what_it_holds_and_not_for_how_it_was_sent(rig, make, real_size):
    rig.model("m", takes("TEXT", "STRING", [-1]).replace("}", "optional: true }"))
    rig.start(max_held_bytes=MB)
    rig.occupy("m")
    assert MB / 2 < real_size * len(fill(rig, "m", make, nbytes=25)) <= MB


@pytest.mark.parametrize(
    "steps",
    [["expand", "slow"], ["quick", "expand", "slow"], ["inner", "slow"], ["expand", "talk"]],
)
def test_a_step_waits_while_what_it_made_piles_up(rig, steps):
    def expand_in_step(requests):
        rig.on_loop(lambda engine: None)  # A real step takes longer than a turn of the loop.
        peaks.append(held(rig))
        expand(requests)

    peaks = []
    rig.model("quick")
    rig.model("expand", run=expand_in_step)
    rig.model("slow", run=shrink)
    rig.model("talk", DECOUPLED, run=shrink)
    rig.chain("inner", "expand")
    rig.chain("whole", *steps)
    rig.start(max_held_bytes=8 * MB)
    rig.close("expand", 0)
    rig.close(steps[-1], 0)
    readers = [rig.send("whole", value) for value in range(60)]
    wait_until(lambda: rig.pending("expand") == 59)
    rig.open("expand", 0)
    wait_until(lambda: held(rig) > 4 * MB)
    # Those held back are still pending, and are in nobody's way.
    assert rig.send("expand", 99).values() == [99]
    assert rig.pending("expand") > 50
    readers.pop().cancel()
    rig.open_all()
    assert [reader.values() for reader in readers] == [[value] for value in range(59)]
    assert max(peaks) < 12 * MB
    wait_until(lambda: held(rig) == 0)


def test_answers_that_wait_for_their_turn_stop_the_queue(rig):
    def run(requests):
        rig.on_loop(lambda engine: None)
        expand(requests)

    rig.model("m", instances(2), "dynamic_batching { preserve_ordering: true }", run=run)
    rig.start(max_held_bytes=8 * MB)
    rig.close("m", 1)
    readers = [rig.occupy("m"), *(rig.send("m", value) for value in range(1, 40))]
    rig.open("m", 1)
    wait_until(lambda: held(rig) > 4 * MB)
    wait_until(lambda: rig.metric("nv_inference_exec_count", "m") == len(rig.started("m")) - 1)
    assert held(rig) < 8 * MB
    rig.open_all()
    assert [reader.values() for reader in readers] == [[value] for value in range(40)]


def test_the_windows_of_many_streams_share_the_limit(rig):
    requests = []
    rig.model("m", DECOUPLED, run=requests.extend)
    rig.start(max_held_bytes=64 * MB)
    for _ in range(2):
        readers = [rig.send("m", 1) for _ in range(50)]
        wait_until(lambda: len(requests) == 50)
        sizes = [request.window.nbytes for request in requests]
        assert (sizes[0], sum(sizes) < 36 * MB) == (16 * MB, True)
        echo(requests)
        assert all(reader.values() == [1] for reader in readers)
        requests.clear()
