"""gzip and deflate bodies. zlib releases the GIL, so large ones belong on a thread."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

from tritoncore.errors import invalid
from tritoncore_frontends.common.parameters import brief
from tritoncore_frontends.http.exchange import Buffer, HttpError
from tritoncore_frontends.http.upload import too_large

# What to add to zlib's window size to get each framing.
_FRAMINGS = {b"gzip": 16, b"deflate": 0}
_EITHER_FRAMING = 32 + zlib.MAX_WBITS
_OFFER = re.compile(rb"\s*([\w*-]+)\s*(?:;\s*q\s*=\s*([01](?:\.\d*)?))?\s*")
_INPUT_STEP = 16 << 10
_OUTPUT_STEP = 1 << 20


def is_compressed(headers: dict[bytes, bytes]) -> bool:
    encoding = headers.get(b"content-encoding", b"").strip().lower()
    if encoding in (b"", b"identity"):
        return False
    if encoding not in _FRAMINGS:
        raise HttpError(
            f"the Content-Encoding {brief(encoding.decode('latin-1'))} is not supported; "
            "use gzip or deflate",
            415,
            b"Accept-Encoding: gzip, deflate\r\n",
        )
    return True


def decompress(body: Buffer, limit: int) -> memoryview:
    """Stops as soon as the result passes the limit."""
    result = bytearray()
    stream = zlib.decompressobj(_EITHER_FRAMING)
    for start in range(0, len(body), _INPUT_STEP):
        pending = body[start : start + _INPUT_STEP]
        while pending:
            if stream.eof:
                # A gzip file may be several, one after another.
                stream = zlib.decompressobj(_EITHER_FRAMING)
            try:
                result += stream.decompress(pending, _OUTPUT_STEP)
            except zlib.error as error:
                raise invalid(f"the request body cannot be decompressed: {error}") from None
            if len(result) > limit:
                raise too_large(limit, "the request body, once decompressed,")
            pending = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof:
        raise invalid("the request body cannot be decompressed: it ends too soon")
    return memoryview(result)


@lru_cache(maxsize=32)
def choose_encoding(accept_encoding: bytes) -> bytes | None:
    """The client's favourite among those that the server has; None to send the body as it is."""
    best, best_weight = None, 0.0
    for offer in accept_encoding.lower().split(b",", 16):
        match = _OFFER.fullmatch(offer[:64])
        if match and (match[1] in _FRAMINGS or match[1] == b"identity"):
            weight = float(match[2] or 1)
            if weight > best_weight:
                best, best_weight = match[1], weight
    return None if best == b"identity" else best


def compress(parts: Sequence[Buffer], encoding: bytes) -> list[Buffer]:
    # Setting up zlib's full-size tables takes longer than a small inference does.
    window_bits = min(max(sum(map(len, parts)).bit_length(), 9), zlib.MAX_WBITS)
    stream = zlib.compressobj(
        zlib.Z_BEST_SPEED, wbits=window_bits + _FRAMINGS[encoding], memLevel=window_bits - 7
    )
    return [*map(stream.compress, parts), stream.flush()]
