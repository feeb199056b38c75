"""DLPack capsules, read and written through ctypes.

NumPy's own support is not enough: it knows neither BF16 nor GPUs, and differs between versions.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from . import _cuda
from ._cuda import DeviceArray
from ._datatypes import BF16, BYTES, STORAGE, Array
from ._errors import TritonModelException

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_LEGACY_DEFAULT_STREAM = 1
# A capsule keeps the pointer to its name, so these must outlive it.
_FRESH, _USED = b"dltensor", b"used_dltensor"
_FRESH_VERSIONED, _USED_VERSIONED = b"dltensor_versioned", b"used_dltensor_versioned"

_KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}
_FORMATS = {
    number: (4 if number == BF16 else _KINDS[dtype.kind], dtype.itemsize * 8)
    for number, dtype in STORAGE.items()
    if number != BYTES
}
_NUMBERS = {form: number for number, form in _FORMATS.items()}


_TENSOR_FIELDS = (
    ("data", ctypes.c_void_p),
    ("device_type", ctypes.c_int32),
    ("device_id", ctypes.c_int32),
    ("ndim", ctypes.c_int32),
    ("code", ctypes.c_uint8),
    ("bits", ctypes.c_uint8),
    ("lanes", ctypes.c_uint16),
    ("shape", ctypes.POINTER(ctypes.c_int64)),
    ("strides", ctypes.POINTER(ctypes.c_int64)),
    ("byte_offset", ctypes.c_uint64),
)
_OWNER_FIELDS = (
    ("manager", ctypes.c_void_p),
    ("deleter", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)),
)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (*_TENSOR_FIELDS, *_OWNER_FIELDS)


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        *_OWNER_FIELDS,
        ("flags", ctypes.c_uint64),
        *_TENSOR_FIELDS,
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_valid = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
_rename = _capsule_function("PyCapsule_SetName", ctypes.c_int)


class _Loan:
    """Returns the producer's memory once nothing refers to it."""

    def __init__(self, managed: ctypes.Structure) -> None:
        self._deleter = managed.deleter
        self._address = ctypes.addressof(managed)

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._address)


class _Memory:
    """Shows NumPy the memory at an address, and keeps its owner alive."""

    def __init__(self, owner: object, address: int, **layout: Any) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, False), **layout}


def consume(source: Any) -> tuple[int, Array | DeviceArray]:
    """The datatype's number and the data, which shares the source's memory."""
    if isinstance(source, np.ndarray):
        from ._tensor import Tensor

        tensor = Tensor("array", source)
        return tensor._type, tensor._data
    capsule = _capsule_of(source)
    managed: ctypes.Structure
    if _is_valid(capsule, _FRESH):
        managed, used = _ManagedTensor.from_address(_pointer(capsule, _FRESH)), _USED
    else:
        managed = _VersionedTensor.from_address(_pointer(capsule, _FRESH_VERSIONED))
        used = _USED_VERSIONED
        if managed.major != 1:
            raise TritonModelException(f"DLPack version {managed.major} is not supported")
    number = _NUMBERS.get((managed.code, managed.bits))
    if number is None or managed.lanes != 1:
        raise TritonModelException(
            f"the DLPack type (code {managed.code}, {managed.bits} bits, {managed.lanes} lanes) "
            "has no Triton datatype"
        )
    if managed.device_type not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise TritonModelException(f"DLPack device type {managed.device_type} is not supported")
    _rename(capsule, used)
    loan = _Loan(managed)
    dtype = STORAGE[number]
    shape = tuple(managed.shape[: managed.ndim])
    address = (managed.data or 0) + managed.byte_offset
    if 0 in shape:
        return number, np.empty(shape, dtype)
    strides = None
    if managed.strides:
        strides = tuple(step * dtype.itemsize for step in managed.strides[: managed.ndim])
    array = np.asarray(_Memory(loan, address, shape=shape, typestr=dtype.str, strides=strides))
    if managed.device_type in (_CPU, _CUDA_HOST):
        return number, array
    if not array.flags.c_contiguous:
        raise TritonModelException("a DLPack tensor on a GPU must be contiguous, in row order")
    _cuda.synchronize(managed.device_id)
    return number, DeviceArray(address, shape, dtype, managed.device_id, loan)


def _capsule_of(source: Any) -> Any:
    if hasattr(source, "__dlpack__"):
        device_type, device_id = source.__dlpack_device__()
        if device_type in (_CUDA, _CUDA_MANAGED):
            with _cuda.on_device(device_id):  # torch exports only from the current GPU.
                source = source.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)
        else:
            source = source.__dlpack__()
    if not (_is_valid(source, _FRESH) or _is_valid(source, _FRESH_VERSIONED)):
        raise TritonModelException(
            "from_dlpack needs an object with __dlpack__ or a DLPack capsule that has not been "
            f"used, not {type(source).__name__}"
        )
    return source


def export(number: int, data: Array | DeviceArray) -> Any:
    """NumPy makes the capsule, so that its deleter is C code; the type and device are patched."""
    carrier = np.dtype(f"u{data.dtype.itemsize}")
    if isinstance(data, np.ndarray):
        shareable = data.flags.c_contiguous and data.flags.writeable
        array = (data if shareable else data.copy()).view(carrier)
    else:
        array = np.asarray(_Memory(data, data.address, shape=data.shape, typestr=carrier.str))
    capsule = array.__dlpack__()
    managed = _ManagedTensor.from_address(_pointer(capsule, _FRESH))
    managed.code = _FORMATS[number][0]
    if isinstance(data, DeviceArray):
        managed.device_type, managed.device_id = _CUDA, data.device_id
    return capsule
