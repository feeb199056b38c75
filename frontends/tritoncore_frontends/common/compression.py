"""gzip and deflate. zlib releases the GIL, so large work belongs on a thread."""

import zlib
from collections.abc import Sequence
from typing import TypeAlias

from tritoncore.errors import invalid

Buffer: TypeAlias = bytes | memoryview

FRAMINGS = {b"gzip": 16, b"deflate": 0}
"""What to add to zlib's window size to get each."""
COMPRESSION_COST = 8
"""Of one byte, as `offload` counts."""
_EITHER_FRAMING = 32 + zlib.MAX_WBITS
# zlib copies the input that it has not used at each call, so it is given little at a time.
_INPUT_STEP = 16 << 10


def compress(parts: Sequence[Buffer], encoding: bytes, level: int = 1) -> list[Buffer]:
    # Setting up zlib's full-size tables takes longer than a small inference does.
    window_bits = min(max(sum(map(len, parts)).bit_length(), 9), zlib.MAX_WBITS)
    stream = zlib.compressobj(
        level, wbits=window_bits + FRAMINGS[encoding], memLevel=window_bits - 7
    )
    return [*map(stream.compress, parts), stream.flush()]


class Inflation:
    """Decompresses in steps, so that its caller can count the bytes, and stop at a limit."""

    def __init__(self, data: Buffer, what: str) -> None:
        """`what` names the data in errors."""
        self.output = bytearray()
        self._rest = memoryview(data)
        self._what = what
        self._stream = zlib.decompressobj(_EITHER_FRAMING)

    def step(self, size: int) -> bool:
        """Reads or makes about `size` more bytes, and makes no more. Returns whether it is done."""
        while size > 0:
            stream, given = self._stream, self._rest[:_INPUT_STEP]
            try:
                made = stream.decompress(given, size)
            except zlib.error as error:
                raise invalid(f"{self._what} cannot be decompressed: {error}") from None
            self.output += made
            used = len(given) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
            self._rest = self._rest[used:]
            if stream.eof:
                if not self._rest:
                    return True
                # A gzip file may be several, one after another.
                self._stream = zlib.decompressobj(_EITHER_FRAMING)
            elif not (made or given):
                raise invalid(f"{self._what} cannot be decompressed: it is cut short")
            size -= max(len(made), used)
        return False
