"""A tensor's values as a JSON array. Nothing is coerced: a value fits its datatype or is named."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from tritoncore.errors import ServingError, invalid
from tritoncore.tensors import DTYPES, Array, dtype_of, element_count
from tritoncore_frontends.common.parameters import brief

# Up to this many floats, a list is quicker to make than a wider array.
_FEW = 64
_WHOLE = frozenset({int})
_REAL = frozenset({int, float})
# The Python types that each datatype takes, and its `struct` code, which checks the range.
_FORMS: dict[str, tuple[frozenset[type], str]] = {
    "BOOL": (frozenset({bool}), "?"),
    "UINT8": (_WHOLE, "B"),
    "UINT16": (_WHOLE, "H"),
    "UINT32": (_WHOLE, "I"),
    "UINT64": (_WHOLE, "Q"),
    "INT8": (_WHOLE, "b"),
    "INT16": (_WHOLE, "h"),
    "INT32": (_WHOLE, "i"),
    "INT64": (_WHOLE, "q"),
    "FP16": (_REAL, "e"),
    "FP32": (_REAL, "f"),
    "FP64": (_REAL, "d"),
    "BF16": (_REAL, "f"),
    "BYTES": (frozenset({str}), ""),
}
# From here a number rounds to infinity as a BF16.
_BF16_OVERFLOW = 2.0**128 - 2.0**119 - 2.0**103


def read_tensor(name: str, datatype: str, shape: Sequence[int], values: list[Any]) -> Array:
    """As in Triton, the values may be flat or nested in any way, and count in row-major order."""
    dtype_of(name, datatype)
    element_count(name, shape)
    return read_values(name, datatype, shape, values)


def read_values(name: str, datatype: str, shape: Sequence[int], values: list[Any]) -> Array:
    """Like `read_tensor`, for a datatype and a shape that have been checked."""
    dtype, count = DTYPES[datatype], math.prod(shape)
    accepted, code = _FORMS[datatype]
    if not accepted.issuperset(map(type, values)):
        values = flatten(values)
        if not accepted.issuperset(map(type, values)):
            raise _misfit(name, datatype, values)
    if len(values) != count:
        raise invalid(
            f"input '{name}' has {len(values)} values in 'data', "
            f"but its shape {list(shape)} takes {count}"
        )
    if not code:
        return np.array([value.encode() for value in values], object).reshape(shape)
    try:
        raw = struct.pack(f"<{count}{code}", *values)
    except (struct.error, OverflowError):
        raise _misfit(name, datatype, values) from None
    if datatype != "BF16":
        return np.ndarray(shape, dtype, raw)
    wide: Array = np.ndarray(shape, np.float32, raw)
    if (np.isfinite(wide) & (np.abs(wide) > np.float64(_BF16_OVERFLOW))).any():
        raise _misfit(name, datatype, values)
    return wide.astype(dtype)


def flatten(values: list[Any]) -> list[Any]:
    flat: list[Any] = []

    def add(items: list[Any]) -> None:
        if list not in map(type, items):
            flat.extend(items)
            return
        for item in items:
            if type(item) is list:
                add(item)
            else:
                flat.append(item)

    add(values)
    return flat


def write_values(name: str, array: Array) -> bytes:
    """A flat JSON array. Floats are exact, and those that are not finite are bare words."""
    flat = array.ravel()
    kind = array.dtype.kind
    if kind == "O":
        try:
            return orjson.dumps([item.decode() for item in flat.tolist()])
        except UnicodeDecodeError:
            raise invalid(
                f"output '{name}' holds bytes that are not UTF-8 text, which JSON cannot carry; "
                "ask for it from the infer route with the parameter 'binary_data'"
            ) from None
    if kind in "biu":
        return orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    if flat.size <= _FEW and kind == "f":
        text = orjson.dumps(flat.tolist())
    else:
        flat = flat.astype(np.float64)
        text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes null for NaN and the infinities.
    if text.find(b"n") < 0:
        return text
    return json.dumps(flat.tolist(), separators=(",", ":")).encode()


def _misfit(name: str, datatype: str, values: list[Any]) -> ServingError:
    index = next(index for index, value in enumerate(values) if not _fits(datatype, value))
    return invalid(
        f"element {index} of input '{name}' is {brief(values[index])}, "
        f"but {datatype} takes {_describe(datatype)}"
    )


def _fits(datatype: str, value: Any) -> bool:
    accepted, code = _FORMS[datatype]
    if type(value) not in accepted:
        return False
    if not code:
        return True
    try:
        (stored,) = struct.unpack(f"<{code}", struct.pack(f"<{code}", value))
    except (struct.error, OverflowError):
        return False
    return datatype != "BF16" or not _BF16_OVERFLOW < abs(stored) < np.inf


def _describe(datatype: str) -> str:
    accepted = _FORMS[datatype][0]
    if accepted is _WHOLE:
        bounds = np.iinfo(DTYPES[datatype])
        return f"whole numbers from {bounds.min} to {bounds.max}"
    if accepted is _REAL:
        largest = 3.39e38 if datatype == "BF16" else np.finfo(DTYPES[datatype]).max
        return f"numbers from {-largest:g} to {largest:g}, NaN, Infinity and -Infinity"
    return "true or false" if datatype == "BOOL" else "strings"
