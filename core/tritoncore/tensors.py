"""Tensors, the protocol's datatypes, and their raw layout.

A tensor in host memory is a plain NumPy array, so NumPy's own reference counting keeps a buffer
alive until its last reader drops it. BYTES tensors are object arrays of `bytes`.
"""

import math
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tritoncore.errors import ServingError, invalid

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
DATATYPES: dict[DType, str] = {dtype: name for name, dtype in DTYPES.items()}
# config.pbtxt numbers its types from 1, in the order above.
CONFIG_DTYPES: dict[int, DType] = dict(enumerate(DTYPES.values(), start=1))

# NumPy 1.x allows no more.
MAX_RANK = 32
_MAX_BYTES = 2**63 - 1
_LENGTH = struct.Struct("<I")
BYTES_ELEMENT_OVERHEAD = 56
"""What a BYTES element takes in memory beyond its content: an object, and a pointer to it."""
# BYTES elements that take under a millisecond. After so many, a thread offers the loop the GIL.
_SLICE = 2048


class DeviceTensor(ABC):
    """A contiguous tensor in a GPU's memory. It holds its buffer for as long as it lives."""

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: DType
    device_id: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def reshape(self, shape: Sequence[int], /) -> "DeviceTensor":
        """The same buffer under another shape."""

    @abstractmethod
    def to_host(self) -> Array:
        """Waits until the values are ready, and copies them."""

    @abstractmethod
    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any: ...

    @abstractmethod
    def __dlpack_device__(self) -> tuple[int, int]: ...


Tensor: TypeAlias = Array | DeviceTensor


def on_host(tensor: Tensor) -> Array:
    return tensor if isinstance(tensor, np.ndarray) else tensor.to_host()


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    """For BYTES, empty strings."""
    return np.full(shape, b"", dtype) if dtype.hasobject else np.zeros(shape, dtype)


def size_in_bytes(tensor: Tensor) -> int:
    if isinstance(tensor, np.ndarray) and tensor.dtype.hasobject:
        return sum(map(len, tensor.flat)) + _LENGTH.size * tensor.size
    return tensor.nbytes


def sample_of(array: Array) -> Array:
    """Its elements, or if they are too many for the loop to look at, a few thousand of them."""
    # An odd step, so as not to keep to one column.
    return array.flat[:: array.size // (4 * _SLICE) | 1]


def size_in_memory(tensor: Tensor) -> int:
    """For many BYTES elements, an estimate."""
    if isinstance(tensor, np.ndarray) and tensor.dtype.hasobject and tensor.size:
        sample = sample_of(tensor)
        content = sum(map(len, sample)) * tensor.size // sample.size
        return content + BYTES_ELEMENT_OVERHEAD * tensor.size
    return tensor.nbytes


def dtype_of(name: str, datatype: str) -> DType:
    """The dtype for the datatype that a client declared for the input `name`."""
    try:
        return DTYPES[datatype]
    except (KeyError, TypeError):
        raise invalid(
            f"input '{name}' has the unknown datatype {datatype!r:.80}; "
            f"use one of {', '.join(DTYPES)}"
        ) from None


def element_count(name: str, shape: Sequence[int]) -> int:
    """Checks a shape that a client declared, before anything is allocated for it."""
    if len(shape) > MAX_RANK:
        raise invalid(f"input '{name}' has {len(shape)} dimensions; the limit is {MAX_RANK}")
    count = extent = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise invalid(
                f"input '{name}' has {size!r:.80} in its shape; "
                "each dimension must be a whole number, 0 or more"
            )
        count *= size
        # NumPy refuses an overflowing shape even when another dimension is 0.
        extent *= size or 1
    if extent * 8 > _MAX_BYTES:
        raise invalid(f"input '{name}' has the shape {list(shape)}, whose size overflows")
    return count


def from_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> Array:
    """Reads the protocol's raw layout. The array shares `raw`, unless it is BYTES or unaligned."""
    dtype = dtype_of(name, datatype)
    count = element_count(name, shape)
    if dtype.hasobject:
        return _unpack_bytes(name, count, raw).reshape(shape)
    if len(raw) != count * dtype.itemsize:
        raise invalid(
            f"input '{name}' has {len(raw)} bytes of data, but {datatype} with the shape "
            f"{list(shape)} takes {count * dtype.itemsize}"
        )
    return view_raw(shape, dtype, raw)


def view_raw(shape: Sequence[int], dtype: DType, raw: bytes | memoryview) -> Array:
    """For numbers whose shape is known to be sound, and to take just those bytes."""
    array: Array = np.ndarray(shape, dtype, raw)
    # Compiled kernels may assume alignment, which data behind a JSON header lacks.
    # A `bytes` object always has it, and asking is slow.
    return array if type(raw) is bytes or array.flags.aligned else array.copy()


def to_raw(array: Array) -> bytes | memoryview:
    """The protocol's raw layout, as flat bytes. A large contiguous array is not copied."""
    if array.dtype.hasobject:
        return _pack_bytes(array)
    if array.nbytes < 16384 or not array.flags.c_contiguous:
        return array.tobytes()
    return array.reshape(-1).view(np.uint8).data


def _pack_bytes(array: Array) -> bytes:
    slices: list[bytes] = []
    for first in range(0, array.size, _SLICE):
        if first:
            time.sleep(0)
        items = array.flat[first : first + _SLICE].tolist()
        parts = items * 2
        try:
            parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, items)), items
            slices.append(b"".join(parts))
        except TypeError:
            raise ServingError("a BYTES tensor has an element that is not bytes") from None
    return b"".join(slices)


def _unpack_bytes(name: str, count: int, raw: bytes | memoryview) -> Array:
    end = len(raw)
    if count * _LENGTH.size > end:
        raise invalid(
            f"input '{name}' has {end} bytes of data, too few for {count} BYTES elements, "
            "each of which starts with a 4-byte length"
        )
    data = bytes(raw)
    array = np.empty(count, object)
    position = 0
    for index in range(count):
        if index and not index % _SLICE:
            time.sleep(0)
        start = position + _LENGTH.size
        if start > end:
            raise invalid(f"input '{name}' holds {index} BYTES elements; its shape needs {count}")
        position = start + _LENGTH.unpack_from(data, position)[0]
        if position > end:
            raise invalid(f"element {index} of input '{name}' runs past the end of its data")
        array[index] = data[start:position]
    if position != end:
        raise invalid(f"input '{name}' has {end - position} bytes left after {count} elements")
    return array
