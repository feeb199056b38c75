"""A request body that takes more than one read to arrive."""

import os
from contextlib import suppress

import numpy as np

from tritoncore.errors import Code, ServingError
from tritoncore_frontends.http.exchange import Buffer, Exchange

JSON_LENGTH = b"inference-header-content-length"
_ALIGNMENT = 64
_READ_BYTES = 2 << 20


def too_large(limit: int, what: str = "the request body") -> ServingError:
    return ServingError(
        f"{what} is larger than the limit of {limit} bytes (--http-max-input-size)", Code.TOO_LARGE
    )


def content_length(exchange: Exchange) -> int:
    """The parser has checked it. 0 for a chunked body."""
    return int(exchange.headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)


class Upload:
    """Bytes count toward the server's limit as they arrive, not as they are promised."""

    __slots__ = ("_buffer", "_exchange", "_limit", "missing")

    def __init__(self, exchange: Exchange, limit: int) -> None:
        self._exchange = exchange
        self._limit = limit
        self.missing = content_length(exchange)
        """Bytes still to come; 0 throughout for a chunked body."""
        self._buffer: memoryview | bytearray = bytearray()
        if self.missing > limit:
            raise too_large(limit)
        if self.missing:
            self._buffer = _aligned(self.missing, exchange.headers.get(JSON_LENGTH, b"").strip())

    def add(self, data: Buffer) -> None:
        buffer = self._buffer
        self._exchange.hold(len(data))
        if isinstance(buffer, memoryview):
            start = len(buffer) - self.missing
            buffer[start : start + len(data)] = data
            self.missing -= len(data)
        elif len(buffer) + len(data) > self._limit:
            raise too_large(self._limit)
        else:
            buffer.extend(data)

    def read_from(self, descriptor: int) -> None:
        """Takes what has arrived of a body of known length straight from a non-blocking socket.

        That saves the transport's two copies. An error or the end is left for it to find.
        """
        start = len(self._buffer) - self.missing
        with suppress(OSError):
            count = os.readv(descriptor, [self._buffer[start : start + _READ_BYTES]])
            self._exchange.hold(count)
            self.missing -= count

    def body(self) -> memoryview:
        return memoryview(self._buffer)


def _aligned(size: int, json_length: bytes) -> memoryview:
    """Untouched memory, placed so that the tensor behind the JSON needs no copy to be aligned."""
    tensor_start = int(json_length) if json_length.isdigit() and len(json_length) < 20 else 0
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    padding = -(memory.__array_interface__["data"][0] + tensor_start) % _ALIGNMENT
    return memory.data[padding : padding + size]
