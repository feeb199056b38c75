"""gzip and deflate bodies: which a request has, and which its response should get."""

import re
from collections.abc import Sequence

from tritoncore_frontends.common.compression import (
    COMPRESSION_COST,
    FRAMINGS,
    Buffer,
    Inflation,
    compress,
)
from tritoncore_frontends.common.offload import BLOCKING, Offload
from tritoncore_frontends.common.parameters import brief
from tritoncore_frontends.http.exchange import Exchange, HttpError
from tritoncore_frontends.http.upload import too_large

_OFFER = re.compile(rb"\s*(?:x-)?(gzip|deflate|identity)\s*(?:;\s*q\s*=\s*([01](?:\.\d*)?))?\s*")
_FIRST_STEP, _STEP = 32 << 10, 4 << 20
_ONE_PACKET = 1400
_SAMPLE_BYTES = 4096


async def decompress_body(exchange: Exchange, offload: Offload, limit: int) -> None:
    """Replaces the body with what its Content-Encoding stands for. It stops at the limit."""
    coding = exchange.headers.get(b"content-encoding", b"").strip().lower()
    if coding in (b"", b"identity"):
        return
    if coding.removeprefix(b"x-") not in FRAMINGS:
        raise HttpError(
            f"the Content-Encoding {brief(coding.decode('latin-1'))} is not supported; "
            "use gzip or deflate",
            415,
            b"Accept-Encoding: gzip, deflate\r\n",
        )
    inflation = Inflation(exchange.body, "the request body")
    exchange.drop_body()
    done = inflation.step(_FIRST_STEP)
    while len(inflation.output) <= limit:
        exchange.hold(len(inflation.output) - exchange.held_bytes)
        if done:
            exchange.body = memoryview(inflation.output)
            return
        done = await offload.run(BLOCKING, inflation.step, _STEP)
    raise too_large(limit, "the request body, once decompressed,")


async def respond_compressed(
    exchange: Exchange, offload: Offload, headers: bytes, parts: Sequence[Buffer]
) -> None:
    """Sends a 200 response, compressed if the client allows that and it is worth while."""
    accepted = exchange.headers.get(b"accept-encoding")
    if accepted and (coding := choose_coding(accepted, parts)):
        headers += b"Content-Encoding: %b\r\n" % coding
        parts = await offload.run(sum(map(len, parts)) * COMPRESSION_COST, compress, parts, coding)
    exchange.respond(200, headers, parts)


def choose_coding(accept_encoding: bytes, parts: Sequence[Buffer]) -> bytes | None:
    """A client that names one coding wants it. One that lists several is only being polite."""
    if b"," in accept_encoding and not _shrinks_well(parts):
        return None
    best, best_weight = None, 0.0
    for offer in accept_encoding.lower().split(b",", 16):
        if (match := _OFFER.fullmatch(offer[:64])) and (
            weight := float(match[2] or 1)
        ) > best_weight:
            best, best_weight = match[1], weight
    return None if best == b"identity" else best


def _shrinks_well(parts: Sequence[Buffer]) -> bool:
    largest = max(parts, key=len)
    if len(largest) < _ONE_PACKET:
        return False
    start = max(len(largest) - _SAMPLE_BYTES, 0) // 2
    sample = largest[start : start + _SAMPLE_BYTES]
    return sum(map(len, compress([sample], b"deflate"))) < 0.6 * len(sample)
