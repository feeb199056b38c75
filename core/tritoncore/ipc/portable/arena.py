"""Shared memory for large tensors: an anonymous, sparse file that carries them one way.

The sender copies a tensor into a free block and sends the block's address. The receiver's array
lies in that block, and once the array and all its views are gone the address is sent back for
reuse. The file has no name, so it ends with the last process that holds it.

The file is mapped in segments that double in size, so a few mappings cover any amount. Blocks
come in powers of two; only the pages that are written take memory.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

_FIRST_SEGMENT = 64 << 20
_SMALLEST_BLOCK = 64 << 10  # A whole number of pages on any machine.
_IDLE_BYTES = 64 << 20
"""Free blocks beyond this give their pages back to the system."""
_PROMPT_BYTES = 8 << 20
"""This much released memory is reported at once; less waits for the next message."""


def create_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tritoncore-tensors")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _segment_bounds(address: int) -> tuple[int, int]:
    """The start and size of the segment that holds an address."""
    size = _FIRST_SEGMENT << (address // _FIRST_SEGMENT + 1).bit_length() - 1
    return size - _FIRST_SEGMENT, size


class _Arena:
    def __init__(self, descriptor: int, writable: bool = True) -> None:
        """Takes over the descriptor."""
        self._access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._descriptor = descriptor
        self._segments: dict[int, mmap.mmap] = {}
        self._lock = threading.RLock()

    def _locate(self, address: int) -> tuple[mmap.mmap, int]:
        start, size = _segment_bounds(address)
        segment = self._segments.get(start)
        if segment is None:
            segment = mmap.mmap(self._descriptor, size, access=self._access, offset=start)
            self._segments[start] = segment
        return segment, address - start

    def close(self) -> None:
        """Arrays that are still in use stay valid: each holds its segment's mapping."""
        self._segments.clear()
        os.close(self._descriptor)
        self._descriptor = -2  # To mmap, -1 would mean fresh anonymous memory.


class Outbound(_Arena):
    """The sender's side. Any thread may use it."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._top = 0
        self._file_size = 0
        self._lent: dict[int, int] = {}
        # Free blocks by size. Warm ones still have their pages; `_idle` has them oldest first.
        self._warm: defaultdict[int, list[int]] = defaultdict(list)
        self._cold: defaultdict[int, list[int]] = defaultdict(list)
        self._idle: dict[int, int] = {}
        self._idle_bytes = 0

    def put(self, array: npt.NDArray[Any]) -> int:
        """Copies the array, in row order, and returns its address."""
        with self._lock:
            address = self.claim(array.nbytes)
            segment, offset = self._locate(address)
        np.ndarray(array.shape, array.dtype, segment, offset)[...] = array
        return address

    def claim(self, nbytes: int) -> int:
        """The address of a block that holds so much."""
        size = max(_SMALLEST_BLOCK, 1 << (nbytes - 1).bit_length())
        with self._lock:
            address = self._take(size)
            self._lent[address] = size
        return address

    def _take(self, size: int) -> int:
        if warm := self._warm[size]:
            address = warm.pop()
            self._idle_bytes -= self._idle.pop(address)
            return address
        if cold := self._cold[size]:
            return cold.pop()
        address = self._top
        while address + size > (end := sum(_segment_bounds(address))):
            address = end
        if end > self._file_size:
            os.ftruncate(self._descriptor, end)
            self._file_size = end
        self._top = address + size
        return address

    def reclaim(self, addresses: Iterable[int]) -> None:
        with self._lock:
            for address in addresses:
                size = self._idle[address] = self._lent.pop(address)
                self._warm[size].append(address)
                self._idle_bytes += size
            while self._idle_bytes > _IDLE_BYTES:
                self._chill(next(iter(self._idle)))

    def _chill(self, address: int) -> None:
        size = self._idle.pop(address)
        self._idle_bytes -= size
        self._warm[size].remove(address)
        self._cold[size].append(address)
        if hasattr(mmap, "MADV_REMOVE"):
            segment, offset = self._locate(address)
            segment.madvise(mmap.MADV_REMOVE, offset, size)


class Inbound(_Arena):
    """The receiver's side.

    `report` asks for `take_released` to be called soon. It runs wherever an array is dropped: on
    any thread, perhaps inside the garbage collector.
    """

    def __init__(self, descriptor: int, report: Callable[[], None], writable: bool = True) -> None:
        super().__init__(descriptor, writable)
        self.released: deque[int] = deque()
        self._released_bytes = 0
        self._report = report
        self._loans: dict[int, weakref.ref[Any]] = {}

    def get(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        """The tensor at an address. It must be got exactly once, or its block is never freed."""
        with self._lock:
            segment, offset = self._locate(address)
        array: npt.NDArray[Any] = np.ndarray(shape, dtype, segment, offset)
        nbytes = array.nbytes
        # Every view of this array has it as its base, so it is the last to go.
        self._loans[address] = weakref.ref(array, lambda _: self._release(address, nbytes))
        return array

    def _release(self, address: int, nbytes: int) -> None:
        self._loans.pop(address, None)
        self.released.append(address)
        before, self._released_bytes = self._released_bytes, self._released_bytes + nbytes
        if before < _PROMPT_BYTES <= self._released_bytes:
            self._report()

    def take_released(self) -> list[int]:
        self._released_bytes = 0
        return [self.released.popleft() for _ in range(len(self.released))]

    def close(self) -> None:
        self._loans.clear()
        self.released.clear()
        super().close()
