"""The shared memory that carries large tensors from the server to a Python model's workers, or
to a backend's hosts.

Frontends read large requests straight into it, so their tensors need no copy. A block is
reused once the server holds no array in it, and a link holds one for as long as its child does.
"""

import asyncio
import os
from contextlib import suppress

import numpy as np

from tritoncore.ipc.portable.arena import Inbound, Outbound, create_file
from tritoncore.tensors import Array

_BYTE = np.dtype(np.uint8)
# What some frameworks ask of a tensor that they take by DLPack.
_ALIGNMENT = 64


class InputMemory:
    """For the server's loop only, though its arrays may be dropped anywhere."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.descriptor = create_file()
        self._loop = loop
        self._blocks = Outbound(self.descriptor)
        self._arrays = Inbound(os.dup(self.descriptor), self._reclaim_soon)
        self._origins: dict[int, int] = {}
        """By the `id` of a mapped segment: a pointer into it, less the address that it has."""

    def allocate(self, size: int) -> Array:
        """That many bytes, as they were left."""
        self._reclaim()
        address = self._blocks.claim(size)
        block = self._arrays.get(address, (size,), _BYTE)
        if id(block.base) not in self._origins:
            self._origins[id(block.base)] = _pointer(block) - address
        return block

    def address_of(self, array: Array) -> int | None:
        """None unless a child can use the array where it lies."""
        origin = self._origins.get(id(getattr(array.base, "base", None)))
        if origin is None or not array.flags.c_contiguous:
            return None
        address = _pointer(array) - origin
        return None if address % _ALIGNMENT else address

    def _reclaim(self) -> None:
        if self._arrays.released:
            self._blocks.reclaim(self._arrays.take_released())

    def _reclaim_soon(self) -> None:
        with suppress(RuntimeError):  # An array may outlive the loop.
            self._loop.call_soon_threadsafe(self._reclaim)

    def close(self) -> None:
        """Arrays that are still in use stay valid."""
        self._origins.clear()
        self._arrays.close()
        self._blocks.close()


def _pointer(array: Array) -> int:
    pointer: int = array.__array_interface__["data"][0]
    return pointer
