"""Just enough of protobuf's wire format to carry large tensors around the library's copies.

A message is a run of fields in any order, so pieces that were serialised apart can be joined.
"""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from tritoncore.errors import invalid

_M = TypeVar("_M", bound=Message)

_SIZED = 2  # The wire type of every field that ModelInferRequest has.
# A message with more fields than this is left to the library, which is faster per field.
_MAX_FIELDS = 4096


def parse(message_type: type[_M], wire: bytes | memoryview) -> _M:
    try:
        return message_type.FromString(bytes(wire))
    except DecodeError:
        raise invalid(f"the request is not a valid {message_type.DESCRIPTOR.name}") from None


def split_field(wire: bytes | memoryview, number: int) -> tuple[bytes, list[memoryview]] | None:
    """The message without one repeated bytes field, and views of that field's values.

    None if the message is damaged or unusual, and so needs the library to judge it.
    """
    view, start = memoryview(wire), 0
    rest: list[memoryview] = []
    values: list[memoryview] = []
    try:
        for _ in range(_MAX_FIELDS):
            if start == len(wire):
                return b"".join(rest), values
            tag = wire[start]
            if tag > 0x7F or tag & 7 != _SIZED:
                return None
            size, body = _read_size(wire, start + 1)
            if tag >> 3 == number:
                values.append(view[body : body + size])
            else:
                rest.append(view[start : body + size])
            start = body + size
    except IndexError:
        pass
    return None


def leading_texts(opening: memoryview) -> tuple[str, str]:
    """Fields 1 and 2, where a message starts with them and they are short. It is only a guess."""
    start, texts = opening[:260].tobytes(), []
    for tag in (1 << 3 | _SIZED, 2 << 3 | _SIZED):
        text = b""
        if len(start) > 1 and start[0] == tag and start[1] < 0x80:
            text, start = start[2 : 2 + start[1]], start[2 + start[1] :]
        texts.append(text.decode(errors="replace"))
    return texts[0], texts[1]


def _read_size(wire: bytes | memoryview, position: int) -> tuple[int, int]:
    size = 0
    for shift in range(0, 35, 7):
        byte = wire[position]
        position += 1
        size |= (byte & 0x7F) << shift
        if byte < 0x80:
            return size, position
    raise IndexError("no size takes more than five bytes")
