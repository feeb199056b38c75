"""The few CUDA driver calls that tensors on a GPU need, through ctypes.

A model's environment need not hold `cuda-bindings`. The driver is loaded on first use.
"""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ._datatypes import Array
from ._errors import TritonModelException

_PER_THREAD_STREAM = ctypes.c_void_p(2)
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
    with on_device(device_id):
        call("cuCtxSynchronize")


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


@contextmanager
def _mapped(handle: bytes) -> Iterator[int]:
    """The address of another process's allocation. Needs a current context."""
    address = ctypes.c_uint64()
    lazy_peer_access = 1
    structure = _IpcHandle.from_buffer_copy(handle)
    call("cuIpcOpenMemHandle_v2", ctypes.byref(address), structure, lazy_peer_access)
    try:
        yield address.value
    finally:
        call("cuIpcCloseMemHandle", address)


def _copy_on_device(target: int, source: int, nbytes: int) -> None:
    call("cuCtxSynchronize")
    call(
        "cuMemcpyDtoD_v2", ctypes.c_uint64(target), ctypes.c_uint64(source), ctypes.c_size_t(nbytes)
    )
    call("cuCtxSynchronize")


class Allocation:
    def __init__(self, nbytes: int, device_id: int) -> None:
        self.address = 0
        self.device_id = device_id
        address = ctypes.c_uint64()
        with on_device(device_id):
            call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(max(nbytes, 1)))
        self.address = address.value

    def __del__(self) -> None:
        if self.address:
            with on_device(self.device_id):
                call("cuCtxSynchronize")  # A framework may have queued work that reads it.
                call("cuMemFree_v2", ctypes.c_uint64(self.address))


class DeviceArray:
    """Contiguous values in a GPU's memory, which stays valid while `owner` lives."""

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
            call("cuCtxSynchronize")  # A copy from pageable memory may return before it lands.
        return copy

    def copy(self) -> DeviceArray:
        copy = DeviceArray.empty(self.shape, self.dtype, self.device_id)
        with on_device(self.device_id):
            _copy_on_device(copy.address, self.address, self.nbytes)
        return copy

    def read_ipc(self, handle: bytes, offset: int) -> None:
        with on_device(self.device_id), _mapped(handle) as base:
            _copy_on_device(self.address, base + offset, self.nbytes)

    def write_ipc(self, handle: bytes, offset: int) -> None:
        with on_device(self.device_id), _mapped(handle) as base:
            _copy_on_device(base + offset, self.address, self.nbytes)

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        with on_device(self.device_id):
            call("cuCtxSynchronize")  # A framework may have written through a shared view.
            call(
                "cuMemcpyDtoH_v2",
                ctypes.c_void_p(array.ctypes.data),
                ctypes.c_uint64(self.address),
                ctypes.c_size_t(self.nbytes),
            )
        return array
