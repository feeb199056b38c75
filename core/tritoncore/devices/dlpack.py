"""DLPack capsules for GPU memory, without a compiled extension.

A capsule needs a deleter written in C. So NumPy makes the capsule, for an array that lies at the
device address and is never read, and the device and type in it are then corrected.
"""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from tritoncore.devices.memory import AddressedBytes
from tritoncore.errors import invalid
from tritoncore.tensors import DTYPES, DType

CUDA = 2
_KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}
_CODES = {dtype: _KINDS[dtype.kind] for dtype in DTYPES.values() if dtype.kind in _KINDS}
_CODES[DTYPES["BF16"]] = 4
_TYPES = {(code, dtype.itemsize * 8, 1): dtype for dtype, code in _CODES.items()}
# A versioned capsule has its version, context, deleter and flags before the tensor.
_VERSIONED_HEADER = 32

_signature = (ctypes.py_object, ctypes.c_char_p)
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_signature)(("PyCapsule_IsValid", ctypes.pythonapi))
_content = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_signature)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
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


class Description(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    dtype: DType
    device_id: int


def make_capsule(described: Description, owner: object, *, versioned: bool) -> Any:
    """The consumer keeps `owner` alive."""
    width = described.dtype.itemsize
    memory: Any = AddressedBytes(described.pointer, math.prod(described.shape) * width, owner)
    carrier: Any = np.asarray(memory).view(f"u{width}").reshape(described.shape)
    if versioned and np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        capsule = carrier.__dlpack__(max_version=(1, 0))
    else:
        capsule = carrier.__dlpack__()
    tensor = _open(capsule)
    tensor.device_type, tensor.device_id = CUDA, described.device_id
    tensor.code = _CODES[described.dtype]
    return capsule


def read_capsule(capsule: Any) -> Description:
    """Leaves the capsule unclaimed, so that dropping it is what frees the memory."""
    tensor = _open(capsule)
    if tensor.device_type != CUDA:
        raise invalid(f"the tensor is on DLPack device type {tensor.device_type}, not on a GPU")
    dtype = _TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise invalid(f"no datatype matches DLPack type {tensor.code} of {tensor.bits} bits")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and math.prod(shape):
        for axis, size in enumerate(shape):
            if size > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise invalid("a tensor on a GPU must be contiguous, in row-major order")
    return Description((tensor.data or 0) + tensor.byte_offset, shape, dtype, tensor.device_id)


def _open(capsule: Any) -> _DLTensor:
    for name, offset in ((b"dltensor", 0), (b"dltensor_versioned", _VERSIONED_HEADER)):
        if _is_named(capsule, name):
            return _DLTensor.from_address(_content(capsule, name) + offset)
    raise invalid("not a DLPack capsule, or one that has been used already")
