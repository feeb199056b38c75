"""Random requests, cancellations, reloads and lost instances, over every kind of scheduler."""

import random
import time
from contextlib import suppress

import numpy as np
import pytest

from tests.scheduling.rig import DECOUPLED, echo, instances, value_of
from tests.scheduling.test_streams import Counter
from tests.support.repository import parameter
from tests.support.waiting import wait_until
from tritoncore import ServingError
from tritoncore.backend import InferRequest, Window

SHAPES = (1, 1), (1, 4500), (1, 5000), (11, 1)
PADDED = parameter("tritoncore.pad", "IN=0"), parameter("tritoncore.cut_back", "OUT")


def fails_on_nine(requests):
    if 9 in map(value_of, requests):
        raise ServingError("nine")
    echo(requests)


@pytest.mark.parametrize("seed", range(6))
def test_every_request_ends_once_and_nothing_stays_held(rig, seed):
    chance = random.Random(seed)
    limited = 'rate_limiter { resources { name: "r" count: 1 } }'
    configs = {
        "batched": ["dynamic_batching { preserve_ordering: true }"],
        "split": ["dynamic_batching {}", parameter("tritoncore.split_requests", "true"), *PADDED],
        "fragile": ["dynamic_batching {}", parameter("tritoncore.retry_singly", "true")],
        "cached": ["response_cache { enable: true }"],
        "stateful": ["sequence_batching { max_sequence_idle_microseconds: 20000 }"],
        "stream": [DECOUPLED, parameter("tritoncore.max_unfinished_requests", 2)],
        "swapped": [parameter("tritoncore.unload_before_reload", "true")],
    }

    def write(name):
        group = instances(chance.randint(1, 3), "" if name == "stream" else limited)
        edition = parameter("edition", chance.randint(1, 2))
        run = {"stream": Counter(), "fragile": fails_on_nine}.get(name, echo)
        rig.model(name, *configs[name], group, edition, max_batch=3, run=run)

    for name in configs:
        write(name)
    rig.chain("plain", "batched", "swapped", "stateful")
    rig.chain("streaming", "cached", "stream", "swapped")
    rig.chain("retrying", "fragile", "cached", "fragile")
    rig.chain("nested", "streaming", "batched")
    rig.start(
        model_control_mode="explicit",
        load_model=["*"],
        rate_limit="execution_count",
        response_cache_bytes=10_000,
        max_held_bytes=chance.choice([100_000, 0]),
    )
    calls = []

    def send(engine):
        finals = []

        def on_response(response):
            finals.append(True) if response.final else call.mark_read()

        request = InferRequest(
            chance.choice([*configs, "plain", "streaming", "retrying", "nested"]),
            {
                "IN": np.full(
                    chance.choice([(1, 1), (1, 4500), (1, 5000), (11, 1)]),
                    chance.randint(0, 9),
                    np.int32,
                )
            },
            timeout_us=chance.choice([0, 0, 200]),
            deadline_ns=chance.choice([0, time.monotonic_ns() + 10**6]),
            sequence_id=chance.randint(0, 4),
            sequence_start=chance.random() < 0.6,
            sequence_end=chance.random() < 0.4,
            nbytes=1,
        )
        with suppress(ServingError):
            call = engine.submit(request, on_response, window=Window(2))
            calls.append((call, finals))

    loads = []
    for _ in range(150):
        rig.on_loop(lambda engine: [send(engine) for _ in range(chance.randint(1, 9))])
        if calls:
            rig.on_loop(lambda engine: chance.choice(calls[-9:])[0].cancel())
        name, event = chance.choice(list(configs)), chance.random()
        if event < 0.2 and all(load.done() for load in loads):
            write(name)
            loads.append(rig.on_loop(lambda e, name=name: e.loop.create_task(e.load_model(name))))
        elif event > 0.9:
            health = chance.choice(rig.contexts[name][-3:]).health
            health.down("lost")
            health.up()

    wait_until(lambda: all(finals for _, finals in calls) and all(load.done() for load in loads))
    runtime = rig.on_loop(lambda engine: engine.runtime)
    wait_until(lambda: not any(runtime.limiter._in_use.values()))
    assert [load.exception() for load in loads] == [None] * len(loads)
    assert all(len(finals) == 1 for _, finals in calls)
    assert (runtime.budget.held, runtime.fatal_reason) == (0, "")
    assert [rig.pending(name) for name in configs] == [0] * len(configs)
