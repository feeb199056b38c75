"""Fuzz the HTTP request decoders: any bytes give a request or a client's error, and nothing else.

python fuzz/http_requests.py -max_total_time=60 [CORPUS_FOLDER]
"""

import argparse
import asyncio
import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import atheris

with atheris.instrument_imports(include=["tritoncore_frontends", "tritoncore.tensors"]):
    from tritoncore.engine import Engine
    from tritoncore.errors import Code, ServingError
    from tritoncore.messages import InferRequest, InferResponse
    from tritoncore.settings import Settings
    from tritoncore.tensors import DTYPES
    from tritoncore_frontends.common.access import Access, Restriction
    from tritoncore_frontends.common.compression import Inflation
    from tritoncore_frontends.common.limits import Limits
    from tritoncore_frontends.http.connection import Connection, Turn
    from tritoncore_frontends.http.content_coding import choose_coding
    from tritoncore_frontends.http.exchange import Endpoint
    from tritoncore_frontends.http.port import Port
    from tritoncore_frontends.kserve.rest import generate
    from tritoncore_frontends.kserve.rest.control import decode_load
    from tritoncore_frontends.kserve.rest.decoding import attach_binary, decode, decode_raw
    from tritoncore_frontends.kserve.rest.encoding import encode

DEPTH = 20
INPUTS = [
    {"name": "a", "datatype": "BYTES", "shape": [-1, 1]},
    {"name": "b", "datatype": "BF16", "shape": [-1, 2, -1]},
    {"name": "c", "datatype": "INT64", "shape": [0]},
]
ODD_VALUES = [
    *(None, True, "", "\ud800", "\0", {}, {"a": []}, [], [[]], [0, 2**59], [1] * 33),
    *(-1, 0, 1, 2, 0.5, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 1e308, float("nan")),
    *DTYPES,
]


def echo(request: InferRequest) -> InferResponse:
    return InferResponse("m", "1", request.id, request.inputs, request.parameters)


def try_infer(data: bytes) -> None:
    text, _, binary = data.partition(b"|")
    request, _, binary_inputs, _ = decode(text, DEPTH, Limits())
    attach_binary(request, binary_inputs, binary)
    for all_binary in (True, False):
        json.loads(bytes(encode(echo(request), {}, all_binary, {})[1][0]))


def try_altered_infer(data: bytes) -> None:
    """Stays valid JSON, which changed bytes rarely do: each pair of bytes replaces one value."""
    text, _, binary = SEEDS[try_infer][len(data) % len(SEEDS[try_infer])].partition(b"|")
    document = json.loads(text)
    places = list(places_in(document))
    for place, value in zip(data[:8:2], data[1:8:2], strict=False):
        container, key = places[place % len(places)]
        container[key] = ODD_VALUES[value % len(ODD_VALUES)]
    try_infer(json.dumps(document).encode() + b"|" + binary)


def places_in(node: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places_in(node[key])


def try_generate(data: bytes) -> None:
    generate.encode(echo(generate.decode(data, DEPTH, INPUTS)))


def try_load(data: bytes) -> None:
    decode_load(data, DEPTH)


def try_raw(data: bytes) -> None:
    decode_raw(data, {"inputs": [INPUTS[len(data) % len(INPUTS)]]}, batched=True)


def try_compression(data: bytes) -> None:
    choose_coding(data, [bytes(2000)])
    inflation = Inflation(data, "the body")
    inflation.step(10_000)
    assert len(inflation.output) <= 10_000


class Sink(asyncio.Transport):
    """Takes responses in place of a socket."""

    def write(self, data: bytes) -> None:
        assert not data.startswith(b"HTTP/1.1 500"), data

    def is_closing(self) -> bool:
        return False

    can_write_eof = close = pause_reading = resume_reading = is_closing


async def open_port(repository: str) -> Port:
    def answer(exchange) -> None:
        if b"transfer-encoding" not in exchange.headers:
            assert len(exchange.body) == exchange.content_length
        exchange.respond(200, b"", [exchange.body])

    limits = argparse.Namespace(
        http_max_input_size=200,
        http_max_header_size=300,
        http_header_timeout_secs=0,
        http_allowed_origin=None,
    )
    return Port(
        Engine(Settings(model_repository=[repository])),
        [Endpoint("inference", ["POST"], "/v2/models/{model}/infer", answer)],
        Access([Restriction(("trace",), "key", b"")]),
        limits,
    )


async def feed(data: bytes) -> None:
    """A bar marks where one read ends and the next begins."""
    connection = Connection(port, Turn(), lambda *_: None)
    connection.connection_made(Sink())
    for piece in filter(None, data.split(b"|")):
        while piece:
            room = connection.get_buffer(-1)
            count = min(len(room), len(piece))
            room[:count], piece = piece[:count], piece[count:]
            connection.buffer_updated(count)
            await asyncio.sleep(0)
    connection.connection_lost(None)
    assert port.server.runtime.budget.held == 0


def try_connection(data: bytes) -> None:
    loop.run_until_complete(feed(data))


HEAD = b"POST /v2/models/m/infer HTTP/1.1\r\n"
SEEDS = {
    try_infer: [
        b'{"id":"1","parameters":{"sequence_id":1,"priority":2,"x":"\\ud83d\\ude00"},"inputs":['
        b'{"name":"a","datatype":"%b","shape":[1,2],"data":[[%b]]}],"outputs":[{"name":"a"}]}'
        % pair
        for pair in [
            (b"FP16", b"1e4,NaN"),
            (b"BF16", b"3e38,-Infinity"),
            (b"UINT64", b"0,18446744073709551615"),
            (b"BOOL", b"true,false"),
            (b"BYTES", b'"a","\\""'),
        ]
    ]
    + [
        b'{"inputs":[{"name":"a","datatype":"BYTES","shape":[1],"parameters":'
        b'{"binary_data_size":5}},{"name":"b","datatype":"INT16","shape":[],"parameters":'
        b'{"binary_data_size":2}}]}|\1\0\0\0abc',
        b'{"inputs":[{"name":"a","datatype":"INT8","shape":[0,9],"parameters":'
        b'{"shared_memory_region":"r"}}]}',
    ],
    try_altered_infer: [b"ab"],
    try_generate: [b'{"id":"1","a":"x","b":[[[1],[2]]],"parameters":{"c":[],"d":1.5}}'],
    try_load: [b'{"parameters":{"config":"{}","file:1/m":"YWJj"}}'],
    try_raw: [b"abcdefg"],
    try_compression: [gzip.compress(bytes(9000)), b"gzip;q=0.5, identity"],
    try_connection: [
        HEAD + b"Content-Length: 4\r\nExpect: 100-continue\r\n\r\n|ab|cd" + HEAD + b"\r\n",
        (HEAD + b"Content-Length: 2\r\n\r\nab|") * 3,
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n2\r\na|b\r\n0\r\nA: b\r\n\r\n",
        HEAD + b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\na",
        HEAD + b"Inference-Header-Content-Length: 1\r\nContent-Length: 2\r\n\r\n|ab",
    ],
}
TARGETS = list(SEEDS)


def try_one(data: bytes) -> None:
    """The first byte picks the decoder."""
    try:
        if data:
            TARGETS[data[0] % len(TARGETS)](data[1:])
    except ServingError as error:
        assert error.code in (Code.INVALID_ARGUMENT, Code.TOO_LARGE), error


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as seeds, tempfile.TemporaryDirectory() as empty:
        for index, target in enumerate(TARGETS):
            for number, seed in enumerate(SEEDS[target]):
                Path(seeds, f"{index}-{number}").write_bytes(bytes([index]) + seed)
        loop = asyncio.new_event_loop()
        port = loop.run_until_complete(open_port(empty))
        atheris.Setup([*sys.argv, seeds], try_one)
        atheris.Fuzz()
