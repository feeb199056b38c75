"""gzip and deflate for single messages. Nothing here is tied to the event loop's thread."""

import zlib

from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.grpc.calls import Incoming, Outgoing

WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
ZLIB_LEVELS = {"none": 0, "low": 1, "medium": 6, "high": 9}


def compress(message: Outgoing, encoding: bytes, level: int) -> bytes:
    return zlib.compress(bytes(message), level, WINDOW_BITS[encoding])


def too_large(size: int | str, limit: int) -> ServingError:
    return ServingError(
        f"the message is larger than max ({size} vs. {limit} bytes; --grpc-max-message-size)",
        Code.TOO_LARGE,
    )


class Inflation:
    """Decompresses in steps, so that its caller can count the bytes, and stop."""

    def __init__(self, message: Incoming, encoding: bytes, limit: int) -> None:
        self.output = bytearray()
        self._rest = memoryview(message)
        self._stream = zlib.decompressobj(WINDOW_BITS[encoding])
        self._limit = limit

    def step(self, size: int) -> bool:
        """Reads and makes at most `size` more bytes. Returns whether the message is whole."""
        stream, given = self._stream, self._rest[:size]
        try:
            made = stream.decompress(given, min(size, self._limit + 1 - len(self.output)))
        except zlib.error as error:
            raise invalid(f"the message cannot be decompressed: {error}") from None
        self.output += made
        self._rest = self._rest[len(given) - len(stream.unconsumed_tail) :]
        if len(self.output) > self._limit:
            raise too_large(f"at least {len(self.output)} decompressed", self._limit)
        if stream.eof and (self._rest or stream.unused_data):
            raise invalid("the message goes on after its compressed data")
        if not (stream.eof or made or given):
            raise invalid("the message's compressed data is cut short")
        return stream.eof
