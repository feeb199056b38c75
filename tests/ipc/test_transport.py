"""The framing of messages, and the shared memory that large tensors cross in."""

import os
import random
import socket
import sys
from contextlib import closing

import numpy as np
import pytest

from tritoncore.ipc.portable import arena, wire

BYTE = np.dtype(np.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_messages_survive_being_cut_anywhere(seed):
    chance = random.Random(seed)
    messages = [(n, chance.randbytes(chance.choice([0, 5, 3000])), "é") for n in range(60)]
    data = b"".join(wire.frame(messages[start : start + 3]) for start in range(0, 60, 3))
    near, far = socket.socketpair()
    with near, far:
        reader, received = wire.FrameReader(far), []
        while data:
            cut = chance.choice([1, 7, 8, 9, 500, 8000])
            near.sendall(data[:cut])
            data = data[cut:]
            received += reader.read()
        near.close()
        with pytest.raises(EOFError):
            reader.read()
    assert received == messages


@pytest.fixture
def pair():
    descriptor = arena.create_file()
    with (
        closing(arena.Outbound(descriptor)) as sender,
        closing(arena.Inbound(os.dup(descriptor), lambda: None)) as receiver,
    ):
        yield sender, receiver, descriptor


@pytest.mark.parametrize("seed", range(3))
def test_no_block_is_reused_while_a_view_of_it_lives(pair, seed):
    sender, receiver, _ = pair
    chance, kept = random.Random(seed), []
    for number in range(200):
        size = chance.choice([32 << 10, (64 << 10) + 1, 600_000, 3 << 20])
        address = sender.put(np.full(size, number, BYTE))
        kept.append((number, receiver.get(address, (size,), BYTE).reshape(1, -1)[0, ::4001]))
        if chance.random() < 0.7:
            kept.pop(chance.randrange(len(kept)))
        sender.reclaim(receiver.take_released())
        assert all((view == expected).all() for expected, view in kept)


@pytest.mark.skipif(sys.platform != "linux", reason="needs MADV_REMOVE")
def test_a_huge_tensor_fits_and_its_memory_goes_back_to_the_system(pair):
    sender, receiver, descriptor = pair
    size = 70 << 20
    array = receiver.get(sender.put(np.broadcast_to(np.uint8(7), size)), (size,), BYTE)
    assert (array[0], array[-1]) == (7, 7)
    assert os.fstat(descriptor).st_blocks * 512 >= size
    del array
    sender.reclaim(receiver.take_released())
    assert os.fstat(descriptor).st_blocks == 0
