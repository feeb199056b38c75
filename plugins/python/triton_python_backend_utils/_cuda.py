"""The few CUDA driver calls that tensors on a GPU need, through ctypes.

A model's environment need not hold `cuda-bindings`. The driver is loaded on first use.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ._datatypes import Array
from ._errors import TritonModelException

_PER_THREAD_STREAM = ctypes.c_void_p(2)
_LAZY_PEER_ACCESS = 1
_OUT_OF_MEMORY = 2
_MOST_WAITING = 64
# The errors after which only a new process gets a working context.
_STICKY = (214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721)


class _DriverError(TritonModelException):
    status = 0


@cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise TritonModelException(f"a tensor on a GPU needs the NVIDIA driver: {error}") from None
    _check(driver, "cuInit", driver.cuInit(0))
    return driver


def _check(driver: ctypes.CDLL, function: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        error = _DriverError(f"{function} failed: {(name.value or b'').decode() or status}")
        error.status = status
        raise error


def call(function: str, *arguments: Any) -> None:
    driver = _driver()
    _check(driver, function, getattr(driver, function)(*arguments))


@cache
def _primary_context(device_id: int) -> ctypes.c_void_p:
    """The one that frameworks use too. It is kept for the life of the process."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(device), device_id)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextmanager
def on_device(device_id: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", _primary_context(device_id))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def synchronize(device_id: int) -> None:
    """Waits for every stream: a bare capsule does not say which one writes to it."""
    pool(device_id).synchronize()


def sticky_error() -> str:
    """What has ruined a context that some library here uses; empty if nothing has."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return ""
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return ""
    try:
        for device_id in range(count.value):
            driver.cuDevicePrimaryCtxGetState(device_id, *map(ctypes.byref, (flags, is_active)))
            if is_active.value:
                with on_device(device_id):
                    call("cuStreamSynchronize", _PER_THREAD_STREAM)
    except _DriverError as error:
        return str(error) if error.status in _STICKY else ""
    return ""


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


_mappings: dict[bytes, int] = {}
_mapping = threading.Lock()


@contextmanager
def _mapped(handle: bytes, stays_valid: bool) -> Iterator[int]:
    """The address of the server's allocation. Needs a current context."""
    with _mapping:
        if (address := _mappings.get(handle)) is None:
            opened, structure = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
            call("cuIpcOpenMemHandle_v2", ctypes.byref(opened), structure, _LAZY_PEER_ACCESS)
            address = opened.value
            if stays_valid:
                _mappings[handle] = address
    try:
        yield address
    finally:
        if handle not in _mappings:
            call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def _copy_on_device(target: int, source: int, nbytes: int) -> None:
    addresses = map(ctypes.c_uint64, (target, source))
    call("cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(nbytes), _PER_THREAD_STREAM)
    call("cuStreamSynchronize", _PER_THREAD_STREAM)


class _Pool:
    """Blocks are pairs of a size and an address."""

    def __init__(self, device_id: int) -> None:
        self.limit = 256 << 20
        """Of what it keeps idle as it grows."""
        self.returned: deque[tuple[int, int]] = deque()
        """A framework may have queued work that reads these, so they are idle only after a wait."""
        self._device_id = device_id
        self._idle: list[tuple[int, int]] = []
        self._lock = threading.RLock()

    def synchronize(self) -> None:
        with self._lock:
            settled = [self.returned.popleft() for _ in range(len(self.returned))]
        with on_device(self._device_id):
            call("cuCtxSynchronize")
        with self._lock:
            self._idle += settled

    def take(self, nbytes: int) -> tuple[int, int]:
        size = max(512, 1 << (nbytes - 1).bit_length())
        with self._lock:
            # Most models soon wait anyway, so a few more blocks spare a wait for each tensor.
            waiting = [each for each, _ in self.returned.copy()]
            is_many = len(waiting) >= _MOST_WAITING or sum(waiting) > self.limit // 4
            if is_many and not self._fitting(size):
                self.synchronize()
            if fitting := self._fitting(size):
                self._idle.remove(block := min(fitting))
                return block
            self.trim(self.limit)
            try:
                return size, self._allocate(size)
            except _DriverError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
            self.synchronize()
            self.trim(0)
            return nbytes, self._allocate(nbytes)

    def trim(self, most_idle: int) -> None:
        with self._lock, on_device(self._device_id):
            while sum(size for size, _ in self._idle) > most_idle:
                call("cuMemFree_v2", ctypes.c_uint64(self._idle.pop(0)[1]))

    def _allocate(self, size: int) -> int:
        address = ctypes.c_uint64()
        with on_device(self._device_id):
            call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address.value

    def _fitting(self, size: int) -> list[tuple[int, int]]:
        return [block for block in self._idle if size <= block[0] <= 8 * size]


pool = cache(_Pool)


class Allocation:
    def __init__(self, nbytes: int, device_id: int) -> None:
        self._pool = pool(device_id)
        self.size = 0
        self.size, self.address = self._pool.take(max(nbytes, 1))

    def __del__(self) -> None:
        if self.size:
            self._pool.returned.append((self.size, self.address))


class DeviceArray:
    """Contiguous values in a GPU's memory, which stays valid while `owner` lives.

    A framework may have queued a write through a shared view, so every read waits for all streams.
    """

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        device_id: int,
        owner: object,
    ) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.device_id = device_id
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._owner = owner

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: np.dtype[Any], device_id: int) -> DeviceArray:
        memory = Allocation(math.prod(shape) * dtype.itemsize, device_id)
        return DeviceArray(memory.address, shape, dtype, device_id, memory)

    @staticmethod
    def from_host(array: Array, device_id: int) -> DeviceArray:
        source = np.ascontiguousarray(array)
        copy = DeviceArray.empty(array.shape, array.dtype, device_id)
        with on_device(device_id):
            call(
                "cuMemcpyHtoD_v2",
                ctypes.c_uint64(copy.address),
                ctypes.c_void_p(source.ctypes.data),
                ctypes.c_size_t(array.nbytes),
            )
        synchronize(device_id)  # A copy from pageable memory may return before it lands.
        return copy

    def copy(self) -> DeviceArray:
        synchronize(self.device_id)
        copy = DeviceArray.empty(self.shape, self.dtype, self.device_id)
        with on_device(self.device_id):
            _copy_on_device(copy.address, self.address, self.nbytes)
        return copy

    def read_ipc(self, handle: bytes, offset: int, stays_valid: bool) -> None:
        with on_device(self.device_id), _mapped(handle, stays_valid) as base:
            _copy_on_device(self.address, base + offset, self.nbytes)

    def write_ipc(self, handle: bytes, offset: int, stays_valid: bool) -> None:
        synchronize(self.device_id)
        with on_device(self.device_id), _mapped(handle, stays_valid) as base:
            _copy_on_device(base + offset, self.address, self.nbytes)

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        synchronize(self.device_id)
        with on_device(self.device_id):
            call(
                "cuMemcpyDtoH_v2",
                ctypes.c_void_p(array.ctypes.data),
                ctypes.c_uint64(self.address),
                ctypes.c_size_t(self.nbytes),
            )
        return array
