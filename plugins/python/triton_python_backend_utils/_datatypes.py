"""Triton's datatypes, by their numbers and names in config.pbtxt, and the layout of BYTES."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from ._errors import TritonModelException

Array = npt.NDArray[Any]

TRITON_STRING_TO_NUMPY: dict[str, type[Any]] = {
    "TYPE_BOOL": bool,
    "TYPE_UINT8": np.uint8,
    "TYPE_UINT16": np.uint16,
    "TYPE_UINT32": np.uint32,
    "TYPE_UINT64": np.uint64,
    "TYPE_INT8": np.int8,
    "TYPE_INT16": np.int16,
    "TYPE_INT32": np.int32,
    "TYPE_INT64": np.int64,
    "TYPE_FP16": np.float16,
    "TYPE_FP32": np.float32,
    "TYPE_FP64": np.float64,
    "TYPE_STRING": np.object_,
}
BYTES = 13
BF16 = 14
NAMES = dict(enumerate([*TRITON_STRING_TO_NUMPY, "TYPE_BF16"], start=1))

STORAGE: dict[int, np.dtype[Any]] = dict(
    enumerate(map(np.dtype, TRITON_STRING_TO_NUMPY.values()), 1)
)
NUMBERS = {dtype: number for number, dtype in STORAGE.items()}
# NumPy has no BF16, so its bits are held as integers.
STORAGE[BF16] = np.dtype(np.uint16)

_LENGTH = struct.Struct("<I")


def bfloat16() -> type[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise TritonModelException(
            "NumPy has no BF16 type: use to_dlpack(), or install ml_dtypes in the model's "
            "environment"
        ) from None
    scalar: type[Any] = ml_dtypes.bfloat16
    return scalar


def triton_string_to_numpy(triton_type_string: str) -> type[Any]:
    if triton_type_string == "TYPE_BF16":
        return bfloat16()
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type[Any] | None:
    if data_type == BF16:
        return bfloat16()
    return STORAGE[data_type].type if data_type in STORAGE else None


def numpy_to_triton_type(data_type: npt.DTypeLike) -> int | None:
    dtype = np.dtype(data_type)
    if dtype.kind in "SUT":
        return BYTES
    return BF16 if dtype.name == "bfloat16" else NUMBERS.get(dtype)


def byte_strings(array: Array) -> list[bytes]:
    """The elements in row order. Whatever is not `bytes` is written as its text, in UTF-8."""
    return [item if type(item) is bytes else _as_bytes(item) for item in array.ravel().tolist()]


def _as_bytes(item: object) -> bytes:
    return bytes(item) if isinstance(item, (bytes, bytearray, memoryview)) else str(item).encode()


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    """Each element after its length, in four little-endian bytes."""
    if numpy_to_triton_type(input_tensor.dtype) != BYTES:
        raise TritonModelException(f"an array of {input_tensor.dtype} is not a BYTES tensor")
    return b"".join(_LENGTH.pack(len(item)) + item for item in byte_strings(input_tensor))


def deserialize_bytes_tensor(encoded_tensor: bytes | Array) -> Array:
    """The inverse of `serialize_byte_tensor`, as a flat array."""
    data = bytes(encoded_tensor)
    items: list[bytes] = []
    position = 0
    while position < len(data):
        start = position + _LENGTH.size
        position = start + int.from_bytes(data[position:start], "little")
        if position > len(data):
            raise TritonModelException(f"BYTES element {len(items)} runs past the end of the data")
        items.append(data[start:position])
    return np.array(items, object)
