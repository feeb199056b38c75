"""Large requests are read straight into the memory that a model's workers share."""

import asyncio
import os
import random
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.python_backend import kit
from tests.python_backend.lab import SIGNATURE, model_files
from tests.support.repository import takes, write_model
from tests.support.waiting import wait_until
from tritoncore.ipc import InputMemory

COUNT = 50_000
FORK = """platform: "ensemble"
input { name: "X" data_type: TYPE_INT64 dims: [-1] }
output [
  { name: "A" data_type: TYPE_INT64 dims: [-1] }, { name: "B" data_type: TYPE_INT64 dims: [-1] }
]
ensemble_scheduling { step [
  { model_name: "m" model_version: -1
    input_map { key: "X" value: "X" } output_map { key: "Y" value: "A" } },
  { model_name: "m" model_version: -1
    input_map { key: "X" value: "X" } output_map { key: "Y" value: "B" } }
] }"""


def initialize(self, args):
    self.kept = []


def execute(self, requests):
    """Answers with its input's place in a page, and the sum of each input that it has kept."""
    if requests[0].request_id() == "die":
        os._exit(1)
    given = kit.given(requests[0])
    given += 1
    self.kept = [*self.kept[-3:], given]
    return [kit.reply(given.ctypes.data % 4096, *(array.sum() for array in self.kept))]


@pytest.fixture(scope="module")
def server(launch_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    extra = takes("ODD", "INT64", [-1], "optional: true")
    files = model_files(initialize, execute)
    write_model(folder, "m", 'backend: "python"', *SIGNATURE, extra, files=files)
    write_model(folder, "fork", FORK)
    return launch_for_module(folder)


@pytest.fixture(params=["http", "grpc"])
def infer(request, server):
    kind = getattr(tritonclient, request.param)

    def infer(value, model="m", before=(), **options):
        arrays = {"ODD": np.array(before)} if before else {}
        arrays["X"] = np.full(COUNT, value)
        inputs = [
            kind.InferInput(name, array.shape, "INT64").set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        return client.infer(model, inputs, **options)

    with kind.InferenceServerClient(getattr(server, request.param)) as client:
        yield infer


def test_an_input_arrives_in_place_and_stays_intact_while_the_model_keeps_it(infer):
    for value in range(12):
        place, *sums = infer(value).as_numpy("Y")
        # A copy would start its block.
        assert place and place % 64 == 0
        if value > 3:
            assert sums == [COUNT * (kept + 1) for kept in range(value - 3, value + 1)]


def test_an_input_behind_another_is_still_aligned(infer):
    place, *sums = infer(6, before=[1]).as_numpy("Y")
    assert (place % 64, sums[-1]) == (0, 7 * COUNT)


def test_steps_that_share_an_input_do_not_see_each_others_writes(infer):
    result = infer(1, "fork")
    assert result.as_numpy("A")[-1] == result.as_numpy("B")[-1] == 2 * COUNT


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dead_workers_and_abandoned_uploads_give_their_blocks_back(server, infer):
    def shared_bytes():
        sizes = {}
        for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "memfd" in str(link.readlink()):
                    sizes[link.stat().st_ino] = link.stat().st_blocks * 512
        return sum(sizes.values())

    def misbehave():
        for value in range(4):
            infer(value)
        with pytest.raises(InferenceServerException, match="exited"):
            infer(0, request_id="die")
        with socket.create_connection(("127.0.0.1", server.ports["http"])) as client:
            head = "POST /v2/models/m/infer HTTP/1.1\r\nInference-Header-Content-Length: 9\r\n"
            client.sendall(f"{head}Content-Length: 400000\r\n\r\n".encode() + bytes(399_000))
            wait_until(lambda: server.metric("tritoncore_held_bytes") == 399_000)
        wait_until(lambda: server.metric("tritoncore_held_bytes") == 0)

    misbehave()
    before = shared_bytes()
    for _ in range(3):
        misbehave()
    assert 0 < shared_bytes() < before + 2 * 8 * COUNT


@pytest.mark.parametrize("seed", range(3))
def test_no_block_is_handed_out_while_a_view_of_it_lives(seed):
    chance, kept = random.Random(seed), []
    with closing(asyncio.new_event_loop()) as loop, closing(InputMemory(loop)) as memory:
        for number in range(200):
            block = memory.allocate(chance.choice([40_000, 600_000, 3 << 20]))
            block[::1000] = number
            start = chance.choice([0, 1000, 8000])
            view = np.ndarray(30_000, np.uint8, block.data[start:])
            expected = None if start % 64 else memory.address_of(block[:1]) + start
            assert memory.address_of(view) == expected
            assert memory.address_of(view[::2]) is memory.address_of(view.copy()) is None
            kept.append((number, view))
            if chance.random() < 0.7:
                kept.pop(chance.randrange(len(kept)))
            assert all((view[::1000] == expected).all() for expected, view in kept)
