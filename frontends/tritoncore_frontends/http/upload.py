"""A request body that takes more than one read to arrive."""

import numpy as np

from tritoncore.errors import Code, ServingError
from tritoncore_frontends.http.exchange import Buffer, Exchange

JSON_LENGTH = b"inference-header-content-length"
_ALIGNMENT = 64
_SMALL_BYTES = 32 << 10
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

    __slots__ = ("_buffer", "_exchange", "_limit", "_size", "missing")

    def __init__(self, exchange: Exchange, limit: int) -> None:
        self._exchange = exchange
        self._limit = limit
        self.missing = self._size = content_length(exchange)
        """Bytes still to come; 0 throughout for a chunked body."""
        self._buffer: memoryview | bytearray = bytearray()
        if self.missing > limit:
            raise too_large(limit)
        if self.missing:
            # The loop reads on for as long as reads fill their room. With a byte to spare, the
            # last one does not.
            self._buffer = _allocate(exchange, self.missing + 1)

    def add(self, data: Buffer) -> None:
        buffer = self._buffer
        self._exchange.hold(len(data))
        if isinstance(buffer, memoryview):
            start = self._size - self.missing
            buffer[start : start + len(data)] = data
            self.missing -= len(data)
        elif len(buffer) + len(data) > self._limit:
            raise too_large(self._limit)
        else:
            buffer.extend(data)

    def room(self) -> memoryview:
        """Where the next bytes of a body of known length belong."""
        start = self._size - self.missing
        return memoryview(self._buffer)[start : start + _READ_BYTES]

    def advance(self, count: int) -> bytes:
        """So many bytes have been put in `room`. Returns any that came after the body."""
        taken = min(count, self.missing)
        self._exchange.hold(taken)
        self.missing -= taken
        return bytes(self._buffer[-1:]) if count > taken else b""

    def body(self) -> memoryview:
        buffer = self._buffer
        return buffer[:-1] if isinstance(buffer, memoryview) else memoryview(buffer)


def _allocate(exchange: Exchange, size: int) -> memoryview:
    """Placed so that the tensor behind the JSON needs no copy to be aligned."""
    json_length = exchange.headers.get(JSON_LENGTH, b"").strip()
    has_tensors = json_length.isdigit() and len(json_length) < 20
    padding = -int(json_length) % _ALIGNMENT if has_tensors else 0
    if has_tensors and size > _SMALL_BYTES and b"content-encoding" not in exchange.headers:
        engine, target = exchange.connection.site.engine, exchange.target
        memory = engine.request_memory(target.model_name, target.model_version, padding + size)
    else:
        memory = np.empty(padding + size, np.uint8).data
    return memory[padding:]
