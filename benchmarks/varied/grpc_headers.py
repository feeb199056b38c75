"""The header blocks of one gRPC connection's calls, as two kinds of client encode them.

A connection can send such a list again from its start: a fresh encoder refers only to entries
that it has added itself, and those are the newest in the server's table too.
"""

import base64
import random
from collections.abc import Iterator, Sequence
from functools import cache

import hpack

from benchmarks.varied.pool import Request

TOKENS, TOKEN_BYTES = 100, 1000
_PATH = (":path", "/inference.GRPCInferenceService/ModelInfer")
_FIXED = [
    (":authority", "localhost"),
    (":method", "POST"),
    (":scheme", "http"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
    ("grpc-accept-encoding", "identity, deflate, gzip"),
    ("user-agent", "tritoncore-benchmarks"),
]


def like_grpcio(requests: Sequence[Request]) -> Iterator[bytes]:
    """No Huffman coding. Fixed fields are indexed, and metadata is spelled out, unindexed."""
    encoder = hpack.Encoder()
    first, later = (encoder.encode([_PATH, *_FIXED], huffman=False) for _ in range(2))
    for number, request in enumerate(requests):
        texts = b"traceparent", request.traceparent.encode()
        metadata = b"\0" + b"".join(bytes([len(text)]) + text for text in texts)
        yield (later if number else first) + metadata


def like_nghttp2(requests: Sequence[Request]) -> Iterator[bytes]:
    """Huffman coding, and a bearer token. All is indexed but the path and the token."""
    choices, encoder = random.Random(0), hpack.Encoder()
    # hpack takes about a millisecond to code a token.
    encoder.huffman_coder.encode = cache(encoder.huffman_coder.encode)
    tokens = [
        base64.urlsafe_b64encode(choices.randbytes(TOKEN_BYTES * 3 // 4)) for _ in range(TOKENS)
    ]
    for request in requests:
        token = hpack.NeverIndexedHeaderTuple("authorization", b"Bearer " + choices.choice(tokens))
        path = hpack.NeverIndexedHeaderTuple(*_PATH)
        yield encoder.encode([path, *_FIXED, token, ("traceparent", request.traceparent)])
