"""HPACK (RFC 7541), with the static table and the Huffman decoder of the `hpack` package.

That package's own decoder cannot tell whether a block changed the table, and takes several times
as long as all the rest of a small call.
"""

from typing import TypeAlias

from hpack.exceptions import HPACKDecodingError
from hpack.huffman_table import decode_huffman
from hpack.table import HeaderTable

from tritoncore_frontends.grpc.direct.frames import DEFAULT_TABLE_BYTES, Reason, Violation

Field: TypeAlias = tuple[bytes, bytes]

FIELD_OVERHEAD = 32
_FIRST_DYNAMIC = len(HeaderTable.STATIC_TABLE)
_MAX_STRINGS = 16
_MAX_STRING_BYTES = 8192


class FieldDecoder:
    """One connection's decoder. It must see every header block, in order."""

    def __init__(self) -> None:
        self.changed = False
        """Whether the last block changed the table, and so the meaning of other blocks."""
        self._table: list[Field] = list(HeaderTable.STATIC_TABLE)
        self._size = 0
        self._capacity = DEFAULT_TABLE_BYTES
        # Huffman decoding is slow, and a client may spell out the same long token in every call.
        self._strings: dict[bytes, bytes] = {}

    def decode(self, block: bytes) -> list[Field]:
        self.changed = False
        table, position, end = self._table, 0, len(block)
        fields: list[Field] = []
        try:
            while position < end:
                first = block[position]
                if 0x80 < first < 0xFF:
                    fields.append(table[first - 0x81])
                    position += 1
                elif first & 0x80:
                    index, position = _read_integer(block, position, 0x7F)
                    fields.append(self._at(index))
                elif first & 0xE0 == 0x20:
                    self._capacity, position = _read_integer(block, position, 0x1F)
                    if fields or self._capacity > DEFAULT_TABLE_BYTES:
                        raise IndexError
                    self._evict()
                else:
                    field, position = self._read_literal(block, position)
                    fields.append(field)
        except (IndexError, HPACKDecodingError):
            raise Violation("a header block is not valid HPACK", Reason.COMPRESSION_ERROR) from None
        return fields

    def _at(self, index: int) -> Field:
        if not index:
            raise IndexError
        return self._table[index - 1]

    def _read_literal(self, block: bytes, position: int) -> tuple[Field, int]:
        is_indexed = block[position] & 0x40
        index, position = _read_integer(block, position, 0x3F if is_indexed else 0x0F)
        if index:
            name = self._table[index - 1][0]
        else:
            name, position = self._read_string(block, position)
        value, position = self._read_string(block, position)
        field = name, value
        if is_indexed:
            self._table.insert(_FIRST_DYNAMIC, field)
            self._size += len(name) + len(value) + FIELD_OVERHEAD
            self._evict()
        return field, position

    def _read_string(self, block: bytes, position: int) -> tuple[bytes, int]:
        size, start = _read_integer(block, position, 0x7F)
        coded = block[start : start + size]
        if len(coded) < size:
            raise IndexError
        if block[position] < 0x80:
            return coded, start + size
        if (text := self._strings.get(coded)) is None:
            text = decode_huffman(coded)
            if 8 < size <= _MAX_STRING_BYTES:
                if len(self._strings) >= _MAX_STRINGS:
                    self._strings.clear()
                self._strings[coded] = text
        return text, start + size

    def _evict(self) -> None:
        self.changed = True
        while self._size > self._capacity:
            name, value = self._table.pop()
            self._size -= len(name) + len(value) + FIELD_OVERHEAD


def _read_integer(block: bytes, position: int, mask: int) -> tuple[int, int]:
    value = block[position] & mask
    if value < mask:
        return value, position + 1
    for shift in range(0, 35, 7):
        position += 1
        value += (block[position] & 0x7F) << shift
        if block[position] < 0x80:
            return value, position + 1
    raise IndexError


def literal(name: bytes, value: bytes, *, indexed: bool = False) -> bytes:
    """A field spelled out. If `indexed`, the client also adds it to its table."""
    return (b"\x40" if indexed else b"\0") + _string(name) + _string(value)


def _string(text: bytes) -> bytes:
    if len(text) < 0x7F:
        return bytes([len(text)]) + text
    prefix, rest = [0x7F], len(text) - 0x7F
    while rest > 0x7F:
        prefix.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*prefix, rest]) + text
