"""A request body that takes more than one read to arrive."""

import numpy as np

from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.http.exchange import SAFE_METHODS, Exchange

SMALL_BODY = 4096
_READ_BYTES = 2 << 20


def too_large(limit: int, what: str = "the request body") -> ServingError:
    return ServingError(
        f"{what} is larger than the limit of {limit} bytes (--http-max-input-size)", Code.TOO_LARGE
    )


class Upload:
    """Bytes count toward the server's limit as they arrive, not as they are promised."""

    __slots__ = ("_buffer", "_exchange", "_limit", "_size", "missing")

    def __init__(self, exchange: Exchange, limit: int) -> None:
        self._exchange = exchange
        self._limit = limit
        self.missing = self._size = size = exchange.content_length
        """Bytes still to come; 0 throughout for a chunked body."""
        self._buffer: memoryview | bytearray = bytearray()
        self._check(size)
        if size:
            # The loop reads on for as long as reads fill their room. With a byte to spare, the
            # last one does not.
            allocate = exchange.target.endpoint.allocate
            self._buffer = (
                allocate(exchange, size + 1) if allocate else np.empty(size + 1, "B").data
            )

    def add(self, data: Buffer) -> None:
        buffer = self._buffer
        self._exchange.hold(len(data))
        if isinstance(buffer, memoryview):
            start = self._size - self.missing
            buffer[start : start + len(data)] = data
            self.missing -= len(data)
        else:
            self._check(len(buffer) + len(data))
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

    def _check(self, size: int) -> None:
        if size > SMALL_BODY and (method := self._exchange.method) in SAFE_METHODS:
            # Routes that need no key must not be able to use up the bytes that may be held.
            raise invalid(
                f"the body of a {method.decode()} request may be {SMALL_BODY} bytes at most"
            )
        if size > self._limit:
            raise too_large(self._limit)
