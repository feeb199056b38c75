"""ModelInfer, and the steps that ModelStreamInfer shares with it."""

import argparse
import asyncio
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from tritoncore.api import InferRequest, InferResponse, ServerApi, ServingError
from tritoncore_frontends.common.delivery import Delivery
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.offload import LARGE, Offload, start
from tritoncore_frontends.common.parameters import forward_headers
from tritoncore_frontends.http2.allowance import Allowance
from tritoncore_frontends.http2.calls import (
    Call,
    Incoming,
    Metadata,
    Outgoing,
    UnaryCall,
    reportable,
)
from tritoncore_frontends.kserve.grpc.decoding import Decoded, decode, decoding_cost, identify
from tritoncore_frontends.kserve.grpc.encoding import encode, encoding_cost

FREE_REPLY_BYTES, COUNTED_FROM_BYTES = 64 << 20, 1024
# Each thread that runs Python makes the loop wait longer for the GIL.
_THREADS = 2
_OF_TRANSPORT = frozenset(
    b"te content-type content-length grpc-encoding grpc-accept-encoding grpc-timeout".split()
)


class Inference:
    def __init__(
        self, server: ServerApi, options: argparse.Namespace, secret_headers: Collection[str]
    ) -> None:
        self.server = server
        self.stopping: asyncio.Future[None] = asyncio.Future()
        self.unread = Allowance(server, FREE_REPLY_BYTES)
        """Counts the responses that clients have yet to read."""
        self.offload = Offload(_THREADS)
        self.max_stream_requests: int = options.grpc_max_stream_requests
        self.window = server.settings.stream_window
        if options.grpc_max_response_pool_size:
            self.window = replace(self.window, count=options.grpc_max_response_pool_size)
        self._limits = Limits.from_options(options)
        self._forward_pattern = options.grpc_header_forward_pattern
        self._secret_headers = secret_headers

    def model_infer(self, call: UnaryCall, wire: Incoming) -> None:
        start(self._submit(call, wire))

    async def _submit(self, call: UnaryCall, wire: Incoming) -> None:
        try:
            request, delivery, _ = await self.read(wire, call)
            if call.is_open:
                call.on_close = self.server.submit(
                    request, lambda response: start(self._reply(call, delivery, response))
                ).cancel
        except Exception as error:
            call.fail(reportable(error))

    async def _reply(
        self, call: UnaryCall, delivery: Delivery | None, response: InferResponse
    ) -> None:
        try:
            call.on_close = None
            if response.error:
                call.fail(response.error)
                return
            message = await self.write(response, delivery)
            if (size := len(message)) >= COUNTED_FROM_BYTES and call.is_open:
                self.unread.hold_bytes(size)
                call.on_close = partial(self.unread.release_bytes, size)
            call.reply(message)
        except Exception as error:
            call.fail(reportable(error))

    async def read(self, wire: Incoming, call: Call) -> Decoded:
        """The request to submit. A refusal is counted here, as the server never sees it."""
        metadata = call.metadata
        try:
            if len(wire) <= LARGE:
                decoded = decode(wire, self._limits)
            else:
                decoded = await self._decode_large(wire)
            request, delivery, _ = decoded
            if delivery:
                cost = delivery.bind(self.server, request)
                await self.offload.run(cost, delivery.read_inputs, request)
        except ServingError:
            self.server.count_refusal(*identify(wire)[:2])
            raise
        if self._forward_pattern:
            self._forward(metadata, request)
        if b"traceparent" in metadata:
            request.trace_parent = metadata[b"traceparent"].decode("latin-1")
            request.trace_state = metadata.get(b"tracestate", b"").decode("latin-1")
        request.deadline_ns = call.deadline_ns
        return decoded

    async def write(
        self, response: InferResponse, delivery: Delivery | None, streamed: bool = False
    ) -> Outgoing:
        placed = None
        if delivery:
            cost = delivery.prepare(self.server, response)
            placed = await self.offload.run(cost, delivery.apply, response)
        if (cost := encoding_cost(response, placed)) <= LARGE:
            return encode(response, placed, streamed)
        return await self.offload.run(cost, encode, response, placed, streamed)

    async def _decode_large(self, wire: Incoming) -> Decoded:
        self.server.hold_bytes(len(wire))
        try:
            cost = decoding_cost(wire, self._limits)
            return await self.offload.run(cost, decode, wire, self._limits)
        finally:
            self.server.release_bytes(len(wire))

    def _forward(self, metadata: Metadata, request: InferRequest) -> None:
        texts = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in metadata.items()
            if not (name.startswith(b":") or name.endswith(b"-bin") or name in _OF_TRANSPORT)
        ]
        forward_headers(request, texts, self._forward_pattern, self._secret_headers)
