"""Just enough of protobuf's wire format to keep large messages from the library.

The library copies what it parses, and holds the GIL throughout. But a message is a run of fields
in any order, so it can be cut between them, and pieces that were serialised apart can be joined.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.http2.calls import Incoming
from tritoncore_frontends.http2.frames import varint
from tritoncore_frontends.kserve.grpc.inference_pb2 import InferTensorContents

_M = TypeVar("_M", bound=Message)

_VARINT, _FIXED_64, _SIZED, _GROUP, _END_OF_GROUP, _FIXED_32 = range(6)
_FIXED_SIZES = {_FIXED_64: 8, _FIXED_32: 4, _GROUP: 0, _END_OF_GROUP: 0}
_PIECE_BYTES, _MAX_SMALL_BYTES = 64 << 10, 256 << 10
# Of InferTensorContents.
_PACKED_INTEGERS, _PACKED = range(1, 6), range(1, 8)


def parse(message_type: type[_M], wire: Incoming) -> _M:
    try:
        return message_type.FromString(bytes(wire))
    except DecodeError:
        raise invalid(f"the request is not a valid {message_type.DESCRIPTOR.name}") from None


def parse_small(message_type: type[_M], wire: Incoming) -> _M:
    """For a message that carries no tensors or files."""
    check_size("the request takes", [wire], _MAX_SMALL_BYTES)
    return parse(message_type, wire)


def check_size(what: str, pieces: Iterable[Incoming], limit: int) -> None:
    if (size := sum(map(len, pieces))) > limit:
        raise ServingError(f"{what} {size} bytes; the limit is {limit}", Code.TOO_LARGE)


def opening(number: int, size: int) -> bytes:
    """What comes before the value of a field that is a message, a string or packed."""
    return varint(number << 3 | _SIZED) + varint(size)


def split(wire: Incoming, numbers: Sequence[int], max_fields: int) -> list[list[memoryview]]:
    """Views of the values of each of those sized fields; and last, of the other fields, whole."""
    view = memoryview(wire)
    found: dict[int, list[memoryview]] = {number: [] for number in numbers}
    rest = []
    for number, start, value, end in _fields(view, max_fields):
        if number in found:
            found[number].append(view[value:end])
        else:
            rest.append(view[start:end])
    return [*found.values(), rest]


def leading_texts(wire: Incoming, max_fields: int = 3) -> list[str]:
    """The last short value of fields 1, 2 and 3, as far as the message can be read."""
    texts = ["", "", ""]
    try:
        for number, _, value, end in _fields(wire, max_fields):
            if 1 <= number <= 3 and end - value <= _PIECE_BYTES:
                texts[number - 1] = str(wire[value:end], "utf-8", "replace")
    except ServingError:
        pass
    return texts


def contents_in_pieces(views: Iterable[memoryview]) -> Iterator[InferTensorContents]:
    """Small messages whose values, one after another, are those of the large ones."""
    for view in views:
        cut = 0
        for number, start, value, end in _fields(view, len(view)):
            if end - value > _PIECE_BYTES and number in _PACKED:
                yield parse(InferTensorContents, view[cut:start])
                yield from _packed_in_pieces(number, view[value:end])
                cut = end
            elif end - cut > _PIECE_BYTES:
                yield parse(InferTensorContents, view[cut:end])
                cut = end
        yield parse(InferTensorContents, view[cut:])


def _packed_in_pieces(number: int, values: memoryview) -> Iterator[InferTensorContents]:
    while values:
        size = min(_PIECE_BYTES, len(values))
        if number in _PACKED_INTEGERS and size < len(values):
            size -= next((back for back in range(10) if values[size - back - 1] < 0x80), 0)
        yield parse(InferTensorContents, opening(number, size) + values[:size])
        values = values[size:]


def _fields(wire: Incoming, max_fields: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, or 0 unless it is sized; its start, its value's start, and its end."""
    start = end = depth = 0
    try:
        while end < len(wire):
            if (max_fields := max_fields - 1) < 0:
                raise invalid("the request lists far too many tensors, parameters or other fields")
            tag, value = _read_varint(wire, end, 5)
            if (kind := tag & 7) == _SIZED:
                size, value = _read_varint(wire, value, 5)
                end = value + size
            elif kind == _VARINT:
                end = _read_varint(wire, value, 10)[1]
            else:
                end = value + _FIXED_SIZES[kind]
                depth += (kind == _GROUP) - (kind == _END_OF_GROUP)
            if end <= len(wire) and not depth:
                yield tag >> 3 if kind == _SIZED else 0, start, value, end
                start = end
    except LookupError:
        pass
    if start != len(wire):
        raise invalid("the request is not a valid protobuf message")


def _read_varint(wire: Incoming, position: int, max_bytes: int) -> tuple[int, int]:
    if (number := wire[position]) < 0x80:
        return number, position + 1
    number &= 0x7F
    for index in range(1, max_bytes):
        byte = wire[position + index]
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise IndexError("the number is too long")
