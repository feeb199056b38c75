"""The hook by which a backend chooses the memory for its model's large requests."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.repository import gives, takes, write_model
from tritoncore.backend import API_VERSION, ServingError, hookimpl
from tritoncore.engine import Engine
from tritoncore.settings import Settings

SIZE = 100_000


def memory_for(folder, allocate, *names):
    backend = SimpleNamespace(
        API_VERSION=API_VERSION,
        tritoncore_allocator=hookimpl(lambda model: allocate),
        tritoncore_instance=hookimpl(lambda instance: nullcontext(SimpleNamespace(execute=print))),
    )
    write_model(folder, "m", 'backend: "own"', takes("IN", "INT8", [-1]), gives("OUT", "INT8", [1]))

    async def ask():
        engine = Engine(Settings(model_repository=[folder]), {"own": backend})
        await engine.start()
        rooms = [engine.request_memory(name, "", SIZE) for name in names]
        await engine.stop()
        return rooms

    return asyncio.run(ask())


def test_only_requests_for_its_model_get_a_backends_memory(tmp_path):
    own = np.empty(SIZE, np.uint8)
    rooms = memory_for(tmp_path, lambda size: own[:size], "m", "absent")
    assert [(len(room), np.shares_memory(room, own)) for room in rooms] == [
        (SIZE, True),
        (SIZE, False),
    ]


def refuse(size):
    raise ServingError("the pool is empty")


@pytest.mark.parametrize(
    "allocate",
    [
        lambda size: 1 / 0,
        refuse,
        lambda size: None,
        lambda size: np.empty(size - 1, np.uint8),
        lambda size: np.empty(size, np.float32),
        lambda size: np.empty(2 * size, np.uint8)[::2],
        lambda size: np.frombuffer(bytes(size), np.uint8),
    ],
)
def test_a_faulty_allocator_is_logged_and_costs_no_request(tmp_path, caplog, allocate):
    [room] = memory_for(tmp_path, allocate, "m")
    room[:] = bytes(SIZE)
    assert room.contiguous
    assert "The allocator of model 'm' failed" in caplog.text
