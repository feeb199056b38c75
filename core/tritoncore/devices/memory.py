"""Pools of device memory and of page-locked host memory.

Allocating either kind is slow, and freeing it stalls the whole GPU, so blocks are reused. A block
goes back to its pool when its last reference does. That can happen on the event loop or inside the
garbage collector, so going back takes no lock and never calls the driver.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tritoncore.devices.driver import CudaError, bindings, call, on_device, release
from tritoncore.tensors import Array, DType

_DEFAULT_LIMIT = 256 << 20
_SMALLEST = 512
_LARGE = 1 << 20
"""From this size on a request may take a larger block, so varying batches settle on a few."""


class Block:
    """Memory on loan from a pool."""

    __slots__ = ("_pool", "pointer", "reusable", "size")

    def __init__(self, pool: "_Pool", pointer: int, size: int) -> None:
        self._pool = pool
        self.pointer = pointer
        self.size = size
        self.reusable = True
        """False once code that we cannot wait for may have queued work on it."""

    def __del__(self) -> None:
        self._pool.returned.append((self.pointer, self.size, self.reusable))

    def lease(self) -> "Lease | None":
        """None once the pool has leased as much as it may keep idle."""
        return self._pool.lease(self.pointer, self.size)


class Lease:
    """Lets another process keep a block mapped: until this goes, it is reused but never freed."""

    __slots__ = ("_block", "_pool")

    def __init__(self, pool: "_Pool", block: tuple[int, int]) -> None:
        self._pool = pool
        self._block = block

    def __del__(self) -> None:
        self._pool.ended_leases.append(self._block)


class AddressedBytes:
    """Shows memory to NumPy, whose arrays then keep `owner` alive."""

    def __init__(self, pointer: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (pointer, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


class _Pool:
    def __init__(self, *, pinned: bool) -> None:
        self.limit = _DEFAULT_LIMIT
        """Of all that a pinned pool holds, or of what a device's pool keeps idle as it grows."""
        self.returned: deque[tuple[int, int, bool]] = deque()
        self.ended_leases: deque[tuple[int, int]] = deque()
        self._leases: Counter[tuple[int, int]] = Counter()
        self._pinned = pinned
        self._lock = threading.Lock()
        self._idle: dict[int, list[int]] = {}
        self._spent: list[tuple[int, int]] = []
        self._held = 0
        self._in_use = 0
        self._device_id = 0

    def take(self, nbytes: int, device_id: int) -> Block:
        size = _size_class(nbytes)
        with self._lock:
            self._device_id = device_id
            self._collect()
            found = self._find_idle(size)
            if not found and self._spent:
                self._reclaim_spent()
                found = self._find_idle(size)
            pointer, size = found or (self._grow(size), size)
            self._in_use += size
        return Block(self, pointer, size)

    def lease(self, pointer: int, size: int) -> Lease | None:
        block = pointer, size
        with self._lock:
            self._collect()
            leased = sum(each for _, each in self._leases)
            if block not in self._leases and leased + size > self.limit:
                return None
            self._leases[block] += 1
        return Lease(self, block)

    def in_use(self) -> int:
        with self._lock:
            self._collect()
            return self._in_use

    def trim(self) -> None:
        with self._lock:
            self._collect()
            self._free_idle()

    def _collect(self) -> None:
        while self.returned:
            pointer, size, reusable = self.returned.popleft()
            self._in_use -= size
            if reusable:
                self._idle.setdefault(size, []).append(pointer)
            else:
                self._spent.append((pointer, size))
        while self.ended_leases:
            self._leases -= Counter([self.ended_leases.popleft()])

    def _find_idle(self, size: int) -> tuple[int, int] | None:
        if size >= _LARGE:
            fitting = (each for each, idle in self._idle.items() if idle and each >= size)
            size = min(fitting, default=size)
        idle = self._idle.get(size)
        return (idle.pop(), size) if idle else None

    def _reclaim_spent(self) -> None:
        # The wait is refused while some thread captures a graph.
        with suppress(CudaError), on_device(self._device_id):
            call("cuCtxSynchronize")
            while self._spent:
                pointer, size = self._spent.pop()
                self._idle.setdefault(size, []).append(pointer)

    def _grow(self, size: int) -> int:
        # Only a miss evicts, so a steady workload never frees, however large its tensors.
        if self._pinned:
            if self._in_use + size > self.limit:
                raise CudaError("the pool of page-locked memory is used up")
            if self._held + size > self.limit:
                self._free_idle()
        elif size >= _LARGE and self._held - self._in_use > self.limit:
            self._free_idle()
        try:
            return self._allocate(size)
        except CudaError as error:
            if error.name != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
        self._free_idle()
        return self._allocate(size)

    def _allocate(self, size: int) -> int:
        with on_device(self._device_id):
            if self._pinned:
                pointer = call("cuMemHostAlloc", size, bindings().CU_MEMHOSTALLOC_PORTABLE)
            else:
                pointer = call("cuMemAlloc", size)
        self._held += size
        return int(pointer)

    def _free_idle(self) -> None:
        idle = [(pointer, size) for size, pointers in self._idle.items() for pointer in pointers]
        spent, self._idle, self._spent = set(self._spent), {}, []
        for block in (*idle, *spent):
            pointer, size = block
            if block not in self._leases:
                self._held -= size
                release(self._device_id, "cuMemFreeHost" if self._pinned else "cuMemFree", pointer)
            elif block in spent:
                self._spent.append(block)
            else:
                self._idle.setdefault(size, []).append(pointer)


_pinned_pool = _Pool(pinned=True)
_device_pools: dict[int, _Pool] = {}


def _device_pool(device_id: int) -> _Pool:
    return _device_pools.get(device_id) or _device_pools.setdefault(device_id, _Pool(pinned=False))


def limit_pools(pinned_bytes: int, idle_bytes_by_gpu: Sequence[Sequence[int]]) -> None:
    """For this process."""
    _pinned_pool.limit = pinned_bytes
    for device_id, limit in idle_bytes_by_gpu:
        _device_pool(device_id).limit = limit


def pool_limits() -> dict[str, Any]:
    """For a child process."""
    idle_bytes = [(device_id, pool.limit) for device_id, pool in tuple(_device_pools.items())]
    return {"pinned_bytes": _pinned_pool.limit, "idle_bytes": idle_bytes}


def device_block(nbytes: int, device_id: int) -> Block:
    return _device_pool(device_id).take(nbytes, device_id)


def pinned_empty(shape: Sequence[int], dtype: DType, device_id: int) -> Array:
    """An uninitialised host array for quick copies to and from a GPU.

    It is page-locked while the pool lasts, and ordinary memory beyond that, so a slow reader of
    outputs can neither lock the machine's memory nor fail other requests.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    with suppress(CudaError):
        block = _pinned_pool.take(nbytes, device_id)
        memory: Any = AddressedBytes(block.pointer, nbytes, block)
        return np.asarray(memory).view(dtype).reshape(shape)
    return np.empty(shape, dtype)


def is_pinned(array: Array) -> bool:
    """Whether it is a view of what `pinned_empty` has page-locked."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, AddressedBytes) and isinstance(base.owner, Block)


def pinned_limit() -> int:
    return _pinned_pool.limit


def pinned_bytes_in_use() -> int:
    return _pinned_pool.in_use()


def release_idle_memory() -> None:
    """Gives the driver back every pooled block that no tensor holds. Call it after an unload."""
    for pool in (_pinned_pool, *_device_pools.values()):
        pool.trim()


def _size_class(nbytes: int) -> int:
    """Four classes to each doubling, so that at most a fifth of a large block is wasted."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 3, 0))
    return max(1, -(-nbytes // step)) * step
