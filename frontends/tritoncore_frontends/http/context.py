"""What the routes of one HTTP frontend share."""

import argparse
import asyncio
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tritoncore.errors import ServingError
from tritoncore.messages import InferRequest, InferResponse
from tritoncore.tensors import size_in_bytes
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.parameters import forward_headers
from tritoncore_frontends.http.compression import (
    choose_encoding,
    compress,
    decompress,
    is_compressed,
)
from tritoncore_frontends.http.decoding import Layout
from tritoncore_frontends.http.exchange import Buffer, Exchange
from tritoncore_frontends.http.old_offload import Offload

if TYPE_CHECKING:
    from tritoncore.engine import Engine
    from tritoncore.scheduling import ServedModel

Result = TypeVar("Result")

# Each of these is a few milliseconds of work, which is as much as the loop does at a stretch.
LARGE_JSON_BYTES = 256 << 10
LARGE_JSON_VALUES = 32 << 10
LARGE_COMPRESSION_BYTES = 32 << 10
LARGE_COPY_BYTES = 4 << 20


class Context:
    def __init__(self, engine: "Engine", options: argparse.Namespace) -> None:
        self.engine = engine
        self.access = Access(options.http_restricted_api)
        self.limits = Limits.from_options(options)
        self.shared_memory = engine.shared_memory
        self.offload = Offload(options.http_thread_count)
        self.max_body_size: int = options.http_max_input_size
        self.max_json_depth: int = options.http_max_json_depth
        self.layouts: dict[bytes, Layout] = {}
        self._forwarded: re.Pattern[str] | None = options.http_header_forward_pattern

    async def plain_body(self, exchange: Exchange) -> Buffer:
        """The request's body, decompressed if need be."""
        if is_compressed(exchange.headers):
            body = await self.offload.in_thread(decompress, exchange.body, self.max_body_size)
            exchange.drop_body()
            if exchange.connection.current is exchange:
                exchange.hold(len(body))
            exchange.body = body
        return exchange.body

    async def parse(self, function: Callable[..., Result], text: Buffer, *rest: Any) -> Result:
        """Calls `function(bytes(text), max_json_depth, *rest)`, in a process for a large text."""
        if len(text) <= LARGE_JSON_BYTES:
            return function(bytes(text), self.max_json_depth, *rest)
        # An array is pickled without a copy.
        array = np.frombuffer(text, np.uint8)
        arguments = (self.max_json_depth, *rest)
        return await self.offload.in_process(_parse_array, function, array, arguments)

    async def model(self, exchange: Exchange) -> "ServedModel":
        """For the routes that need the model's config before they can submit a request."""
        name, version = exchange.target.model_name, exchange.target.model_version
        try:
            return self.engine.model(name, version)
        except ServingError:
            loading = self.engine.repository.load_on_demand(name)
            if loading is None:
                raise
        # Other requests may be waiting for the same load.
        await asyncio.shield(loading)
        return self.engine.model(name, version)

    def address(self, request: InferRequest, exchange: Exchange) -> None:
        """Gives a request what its path and headers say."""
        target, headers = exchange.target, exchange.headers
        request.model_name = target.model_name
        request.model_version = target.model_version
        if b"traceparent" in headers:
            request.trace_parent = headers[b"traceparent"].decode("latin-1").strip()
        if self._forwarded is not None:
            texts = [(n.decode(), v.strip().decode(errors="replace")) for n, v in headers.items()]
            forward_headers(request, texts, self._forwarded, self.access.secret_headers)

    def count_refusal(self, exchange: Exchange) -> None:
        self.engine.count_refusal(exchange.target.model_name, exchange.target.model_version)

    def respond(self, exchange: Exchange, headers: bytes, parts: list[Buffer]) -> None:
        """Sends a 200 response, compressed if the client asks for that."""
        accepted = exchange.headers.get(b"accept-encoding")
        encoding = accepted and choose_encoding(accepted)
        if not encoding:
            exchange.respond(200, headers, parts)
            return
        headers += b"Content-Encoding: %b\r\n" % encoding
        if sum(map(len, parts)) <= LARGE_COMPRESSION_BYTES:
            exchange.respond(200, headers, compress(parts, encoding))
            return

        async def compress_and_respond() -> None:
            exchange.respond(200, headers, await self.offload.in_thread(compress, parts, encoding))

        exchange.connection.site.spawn(exchange, compress_and_respond())


def is_large_as_json(response: InferResponse) -> bool:
    return sum(map(json_weight, response.outputs.values())) > LARGE_JSON_VALUES


def json_weight(tensor: Any) -> int:
    """The work of writing a host tensor as JSON, counted in numbers."""
    if tensor.dtype.hasobject and tensor.size <= LARGE_JSON_VALUES:
        return tensor.size + size_in_bytes(tensor) // 64  # type: ignore[no-any-return]
    return tensor.size  # type: ignore[no-any-return]


def _parse_array(function: Callable[..., Result], array: Any, rest: tuple[Any, ...]) -> Result:
    return function(array.tobytes(), *rest)
