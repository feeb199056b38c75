"""Requests that wait for a model to load on demand."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.scheduling.rig import echo
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore import Code, ServingError
from tritoncore.backend import hookimpl

PENDING = "nv_inference_pending_request_count{"


@pytest.fixture
def loading(rig):
    """Starts a server whose model "m" loads until the gate, which this gives, is set."""
    gate = threading.Event()

    @hookimpl
    @contextmanager
    def open_slowly(instance):
        assert gate.wait(TIMEOUT)
        yield SimpleNamespace(execute=echo)

    def start(policy):
        rig.model("m", f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}")
        rig.tritoncore_instance = open_slowly
        rig.start(model_control_mode="explicit", load_on_demand=True)
        return gate

    yield start
    gate.set()


def test_they_are_pending_and_fill_the_queue(rig, loading):
    gate = loading("max_queue_size: 3")
    readers = [rig.send("m", value) for value in range(3)]
    wait_until(lambda: PENDING in rig.server.metrics())
    assert rig.pending("m") == 3
    with pytest.raises(ServingError, match="Exceeds maximum queue size"):
        rig.send("m", 3)
    readers[1].cancel()
    assert (readers.pop(1).error().code, rig.pending("m")) == (Code.CANCELLED, 2)
    gate.set()
    assert [reader.values() for reader in readers] == [[0], [2]]
    assert rig.pending("m") == 0
    assert rig.metric("nv_inference_request_failure", "m") == 2


@pytest.mark.parametrize(
    ("policy", "timeout_us"),
    [("default_timeout_microseconds: 50000", 0), ("allow_timeout_override: true", 50_000)],
)
def test_they_time_out(rig, loading, policy, timeout_us):
    loading(policy)
    assert "Request timeout expired" in rig.send("m", 1, timeout_us=timeout_us).error().message
    assert rig.on_loop(lambda engine: engine.runtime.budget.held) == 0


def test_so_does_a_route_that_needs_the_config_first(rig, loading):
    loading("default_timeout_microseconds: 50000")
    engine = rig.on_loop(lambda engine: engine)
    with pytest.raises(ServingError, match="Request timeout expired"):
        asyncio.run_coroutine_threadsafe(engine.require_model("m"), engine.loop).result(TIMEOUT)
