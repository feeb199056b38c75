"""More requests than a model can answer, from callers who give up."""

import random
import time
from bisect import insort

import pytest

from tests.scheduling.test_batcher import US, Bench
from tests.support.waiting import wait_until
from tritoncore import Code

SECOND = 1_000_000


def simulate(bench, arrivals, run_us, later_us=0):
    """One instance, on a made-up clock. Gives the numbers of the requests answered in time.

    An arrival is a time, a patience, whether the server is told that, and a shape.
    """
    events = [(at, "arrive", index) for index, (at, *_) in enumerate(arrivals)]
    pending, running, in_time = set(), [], []
    while events:
        at, kind, number = events.pop(0)
        bench.now = at * US
        if kind == "arrive":
            _, patience, is_told, key = arrivals[number]
            bench.add(key=key, deadline_us=patience * is_told)
            bench.items[number].later_steps_ns = later_us * US
            pending.add(number)
            insort(events, (at + patience, "leave", number))
        elif kind == "leave" and number in pending and number not in bench.dropped:
            bench.policy.remove(bench.items[number], bench.now)
        elif kind == "finish":
            batch = [bench.items[n] for n in running]
            bench.policy.note_run(batch, len(batch), run_us * US, False, bench.now)
            # The answer takes a few milliseconds to reach its caller.
            in_time += [n for n in running if at + later_us + 5000 < sum(arrivals[n][:2])]
            running = []
        if not running and (running := bench.take()):
            pending.difference_update(running)
            insort(events, (at + run_us, "finish", 0))
    return in_time


def poisson(chance, per_second, seconds):
    return sorted(chance.randrange(seconds * SECOND) for _ in range(int(per_second * seconds)))


@pytest.mark.parametrize("load", [1.2, 3, 10])
@pytest.mark.parametrize("is_told", [True, False])
@pytest.mark.parametrize(
    ("batching", "rows", "run_us", "shapes", "later_us"),
    [
        ("", 1, 50_000, 1, 0),
        ("", 4, 300_000, 1, 0),
        ("", 1, 50_000, 30, 0),
        ("", 1, 50_000, 1, 400_000),
        ("preserve_ordering: true", 1, 50_000, 1, 0),
    ],
)
def test_most_of_capacity_is_answered_in_time(
    load, is_told, batching, rows, run_us, shapes, later_us
):
    chance = random.Random(0)
    capacity = rows * SECOND / run_us
    times = poisson(chance, load * capacity, 30)
    arrivals = [(at, SECOND, is_told, chance.randrange(shapes)) for at in times]
    in_time = simulate(Bench(batching, max_rows=rows), arrivals, run_us, later_us)
    assert sum(times[n] >= 10 * SECOND for n in in_time) >= 0.9 * capacity * 20


@pytest.mark.parametrize("is_told", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_below_capacity_order_is_kept_though_some_callers_leave(seed, is_told):
    chance = random.Random(seed)
    times = [0] * 40 + poisson(chance, 95, 10)
    impatient = {n for n in range(len(times)) if chance.random() < 0.02}
    arrivals = [
        (at, chance.randrange(1, SECOND // 2), False, None)
        if n in impatient
        else (at, SECOND, is_told, None)
        for n, at in enumerate(times)
    ]
    in_time = simulate(Bench(max_rows=1), arrivals, 10_000)
    assert in_time == sorted(in_time)
    assert set(in_time) | impatient == set(range(len(times)))


def test_a_patient_caller_is_served_while_the_overload_lasts():
    times = poisson(random.Random(0), 60, 20)
    arrivals = [(at, SECOND * (1 if n % 50 else 4), False, None) for n, at in enumerate(times)]
    assert set(range(0, len(times), 50)) <= set(simulate(Bench(max_rows=1), arrivals, 50_000))


def test_a_burst_that_just_fits_its_deadlines_is_left_alone():
    assert simulate(Bench(max_rows=1), [(0, SECOND, True, None)] * 19, 52_000) == list(range(19))


@pytest.mark.parametrize("entry", ["m", "whole"])
def test_a_request_too_late_for_its_deadline_gives_way_to_one_that_is_not(rig, entry):
    rig.model("m")
    rig.chain("whole", "m")
    rig.start()
    rig.occupy("m")
    late = rig.send(entry, 1, deadline_ns=time.monotonic_ns())
    timely = rig.send(entry, 2, deadline_ns=time.monotonic_ns() + 600 * 10**9)
    rig.open_all()
    assert timely.values() == [2]
    error = late.error()
    assert (error.code, "model 'm' is overloaded" in error.message) == (Code.UNAVAILABLE, True)
    assert rig.metric("nv_inference_request_failure", "m", "REJECTED") == 1
    # With nobody else waiting, it loses nothing to try.
    assert rig.send(entry, 3, deadline_ns=time.monotonic_ns()).values() == [3]
    wait_until(lambda: rig.pending("m") == 0)
