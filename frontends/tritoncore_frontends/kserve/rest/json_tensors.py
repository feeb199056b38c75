"""A tensor's values as a JSON array. Nothing is coerced: a value fits its datatype or is named."""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from tritoncore.errors import invalid
from tritoncore.tensors import DTYPES, Array, dtype_of, element_count
from tritoncore_frontends.common.offload import VALUE_COST, strings_cost
from tritoncore_frontends.common.parameters import brief

# Python's lists take many times the memory of their text, so large tensors go a piece at a time.
_PIECE_BYTES, _PIECE_VALUES = 1 << 16, 1 << 13
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_PIECE_OF_STRINGS = re.compile(rb"(?:[][\s,]*+%b){1,%d}+" % (_STRING.pattern, _PIECE_VALUES))
_COMMAS = re.compile(rb",,+")
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode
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


def read_tensor(name: str, datatype: str, shape: Sequence[int], data: Any) -> Array:
    """`data` is JSON, parsed or `Raw`. As in Triton, it may be nested in any way."""
    dtype_of(name, datatype)
    count = element_count(name, shape)
    try:
        if type(data) is not msgspec.Raw:
            array = _to_array(name, datatype, data, 0)
        elif len(data) <= _PIECE_BYTES:
            array = _to_array(name, datatype, _decode(data), 0)
        else:
            arrays, start = [], 0
            for values in _parse_in_pieces(bytes(data), datatype == "BYTES"):
                arrays.append(_to_array(name, datatype, values, start))
                start += len(arrays[-1])
            array = np.concatenate(arrays)
    except (ValueError, msgspec.DecodeError) as error:
        raise invalid(f"'data' of input '{name}' cannot be read: {error}") from None
    if len(array) != count:
        raise invalid(
            f"input '{name}' has {len(array)} values in 'data', "
            f"but its shape {list(shape)} takes {count}"
        )
    return array.reshape(shape)


def _parse_in_pieces(text: bytes, has_strings: bool) -> Iterator[Any]:
    """For text that is known to be JSON. Pieces end between values, and leave the nesting out."""
    if has_strings:
        start = 0
        while match := _PIECE_OF_STRINGS.match(text, start):
            yield _decode(b"[%b]" % b",".join(_STRING.findall(match[0])))
            start = match.end()
        if rest := text[start:].lstrip(b"[], \t\r\n"):
            # It is no string, and is given to be named in the refusal.
            yield [json.JSONDecoder().raw_decode(rest.decode())[0]]
        return
    start = 0
    while start < len(text):
        end = text.find(b",", start + _PIECE_BYTES) + 1 or len(text)
        flat = _COMMAS.sub(b",", text[start:end].translate(None, b"[] \t\r\n")).strip(b",")
        yield _decode(b"[%b]" % flat)
        start = end


def _to_array(name: str, datatype: str, values: Any, start: int) -> Array:
    """A flat array. `start` is the position of the first value in its tensor."""
    array = _pack(datatype, values) if type(values) is list else None
    if array is None and (array := _pack(datatype, values := flatten([values]))) is None:
        index = next(at for at, value in enumerate(values) if _pack(datatype, [value]) is None)
        raise invalid(
            f"element {start + index} of input '{name}' is {brief(values[index])}, "
            f"but {datatype} takes {_describe(datatype)}"
        )
    return array


def _pack(datatype: str, values: list[Any]) -> Array | None:
    """None unless every value fits."""
    accepted, code = _FORMS[datatype]
    if not accepted.issuperset(map(type, values)):
        return None
    if not code:
        return np.array([value.encode() for value in values], object)
    try:
        raw = struct.pack(f"<{len(values)}{code}", *values)
    except (struct.error, OverflowError):
        return None
    if datatype != "BF16":
        return np.frombuffer(raw, DTYPES[datatype])
    wide = np.frombuffer(raw, np.float32)
    overflows = np.isfinite(wide) & (np.abs(wide) > np.float64(_BF16_OVERFLOW))
    return None if overflows.any() else wide.astype(DTYPES[datatype])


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


def json_cost(array: Array) -> int:
    return strings_cost(array) if array.dtype.hasobject else array.size * VALUE_COST


def write_values(name: str, array: Array) -> bytes:
    """A flat JSON array. Floats are exact, and those that are not finite are bare words."""
    flat = array.ravel()
    if len(flat) > _PIECE_VALUES:
        starts = range(0, len(flat), _PIECE_VALUES)
        pieces = [write_values(name, flat[at : at + _PIECE_VALUES])[1:-1] for at in starts]
        return b"[%b]" % b",".join(pieces)
    values = flat.tolist()
    if flat.dtype.hasobject:
        try:
            return _encode([item.decode() for item in values])
        except UnicodeDecodeError:
            raise invalid(
                f"output '{name}' holds bytes that are not UTF-8 text, which JSON cannot carry; "
                "ask for it from the infer route with the parameter 'binary_data'"
            ) from None
    text = _encode(values)
    # msgspec writes null for NaN and the infinities.
    return text if text.find(b"n") < 0 else json.dumps(values, separators=(",", ":")).encode()


def _describe(datatype: str) -> str:
    accepted = _FORMS[datatype][0]
    if accepted is _WHOLE:
        bounds = np.iinfo(DTYPES[datatype])
        return f"whole numbers from {bounds.min} to {bounds.max}"
    if accepted is _REAL:
        largest = 3.39e38 if datatype == "BF16" else np.finfo(DTYPES[datatype]).max
        return f"numbers from {-largest:g} to {largest:g}, NaN, Infinity and -Infinity"
    return "true or false" if datatype == "BOOL" else "strings"
