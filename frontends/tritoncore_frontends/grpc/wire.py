"""Just enough of protobuf's wire format to carry large tensors around the library's copies.

A message is a run of fields in any order, so pieces that were serialised apart can be joined.
"""

from functools import lru_cache

_SIZED = 2  # The wire type of every field that ModelInferRequest has.
# A message with more fields than this is left to the library, which is faster per field.
_MAX_FIELDS = 4096


@lru_cache(1024)
def field_prefix(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a string, bytes or message field numbered below 16."""
    prefix = [number << 3 | _SIZED]
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def split_field(wire: bytes | memoryview, number: int) -> tuple[bytes, list[memoryview]] | None:
    """The message without one repeated bytes field, and views of that field's values.

    None if the message is damaged or unusual, and so needs the library to judge it.
    """
    if (fields := locate_fields(wire)) is None:
        return None
    view = memoryview(wire)
    rest = b"".join([view[start:end] for each, start, _, end in fields if each != number])
    return rest, [view[body:end] for each, _, body, end in fields if each == number]


def locate_fields(wire: bytes | memoryview) -> list[tuple[int, int, int, int]] | None:
    """Each field's number, and where it starts, its value starts, and it ends. None as above."""
    fields: list[tuple[int, int, int, int]] = []
    start = 0
    try:
        for _ in range(_MAX_FIELDS):
            if start == len(wire):
                return fields
            tag = wire[start]
            if tag > 0x7F or tag & 7 != _SIZED:
                return None
            size, body = _read_size(wire, start + 1)
            fields.append((tag >> 3, start, body, body + size))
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
