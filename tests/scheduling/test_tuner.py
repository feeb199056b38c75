"""Batching that tunes itself, on a made-up clock."""

from statistics import mean

import pytest

from tests.scheduling.simulation import MS, Simulation
from tests.scheduling.test_batcher import US, Bench
from tests.support.repository import parameter
from tritoncore.policies.policy import NEVER
from tritoncore.policies.tuner import Tuner


def fixed_cost(rows):
    return 20 + 0.4 * rows


def linear(rows):
    return 0.2 + 3 * rows


def knee(rows):
    return 4 + rows + 1.5 * max(rows - 8, 0)


def capacity(model, callers=64):
    """Of the best fixed cap, if callers came back in no time."""
    return max(1000 * rows / model(rows) for rows in range(1, min(callers, 64) + 1))


each_model = pytest.mark.parametrize("model", [fixed_cost, linear, knee])


@each_model
@pytest.mark.parametrize("callers", [8, 24, 200])
@pytest.mark.parametrize("seed", range(2))
def test_waiting_callers_get_nearly_the_best_rate(model, callers, seed):
    found = Simulation.tuned(model, seed=seed).callers(callers, 16)
    assert found.rate > 0.95 * capacity(model, callers) * (0.96 if callers == 8 else 1)


@each_model
def test_arrivals_near_capacity_are_kept_up_with(model):
    found = Simulation.tuned(model).arrivals(0.93 * capacity(model), 20)
    assert found.latencies[-1] < 1500


@each_model
def test_light_load_is_answered_as_quickly_as_without_tuning(model):
    rate = 0.2 * capacity(model)
    tuned, plain = Simulation.tuned(model).arrivals(rate, 20), Simulation(model).arrivals(rate, 20)
    assert mean(tuned.latencies) < 1.05 * mean(plain.latencies)


@each_model
def test_a_change_of_load_is_followed_and_a_lone_caller_never_waits(model):
    simulation = Simulation.tuned(model, noise=0)
    simulation.arrivals(0.3 * capacity(model), 10)
    assert simulation.callers(8, 10).rate > 0.91 * capacity(model, 8)
    assert simulation.callers(1, 2).latencies[-1] == pytest.approx(model(1))


def test_a_model_that_changes_is_learned_again():
    simulation = Simulation.tuned(knee)
    simulation.callers(100, 10)
    simulation.model = fixed_cost
    assert simulation.callers(100, 20).rate > 0.95 * capacity(fixed_cost)


def test_stalls_and_slow_first_runs_cause_no_cap():
    seen = set()

    def erratic(rows):
        is_slow = rows not in seen or simulation.chance.random() < 0.02
        seen.add(rows)
        return fixed_cost(rows) + 200 * is_slow

    simulation = Simulation.tuned(erratic)
    simulation.callers(200, 20)
    assert mean(map(len, simulation.batches[-200:])) > 60


def test_the_first_batches_are_as_large_as_they_can_be():
    simulation = Simulation.tuned(knee)
    simulation.callers(300, 3)
    assert [len(batch) for batch in simulation.batches[1:12]] == [64] * 11


@pytest.mark.parametrize(("target", "cap"), [(60, 16), (1000, NEVER), (5, 8)])
def test_a_target_bounds_the_batch_and_rejects_nothing(target, cap):
    tuner = Tuner(target * MS)
    simulation = Simulation(fixed_cost, tuner=tuner, noise=0)
    simulation.callers(150, 10)
    assert (tuner.cap, simulation.bench.dropped) == (cap, [])


@pytest.mark.parametrize(
    ("waits", "fields"),
    [(True, {}), (False, {"timeout_us": 900}), (False, {"deadline_us": 30_000})],
)
def test_no_wait_makes_a_request_late(waits, fields):
    bench = Bench("default_queue_policy { allow_timeout_override: true }", tuner=Tuner())
    for _ in range(12):
        for _ in range(4):
            bench.add()
        batch = [bench.items[n] for n in bench.take()]
        bench.tick(20_000)
        bench.policy.note_run(batch, 4, 20_000 * US, False, bench.now)
    bench.add(**fields)
    assert (bench.take() == []) is waits


@pytest.mark.parametrize(
    ("config", "is_tuned"),
    [
        ("dynamic_batching {}", True),
        ("", False),
        ("dynamic_batching { max_queue_delay_microseconds: 1 }", False),
        ("dynamic_batching { preferred_batch_size: [2] }", False),
        ("dynamic_batching {} model_transaction_policy { decoupled: true }", False),
        ("dynamic_batching {} " + parameter("tritoncore.tune", "off"), False),
    ],
)
def test_written_settings_win(rig, caplog, config, is_tuned):
    rig.model("m", config, parameter("tritoncore.latency_target_ms", "50"), max_batch=8)
    rig.start()
    assert rig.on_loop(lambda engine: engine.model("m").tuner is not None) is is_tuned
    assert ("latency_target_ms' has no effect" in caplog.text) is not is_tuned
