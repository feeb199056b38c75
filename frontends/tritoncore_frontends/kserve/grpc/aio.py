"""The transport on grpcio's public `grpc.aio`: a task for each call, and slower."""

import argparse
import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Any, TypeAlias

import grpc

from tritoncore.errors import ServingError
from tritoncore_frontends.common.listening import address_text
from tritoncore_frontends.http2.calls import (
    Incoming,
    Metadata,
    Outgoing,
    Router,
    Streaming,
    Unary,
    join_repeated,
    reportable,
    status_of,
)
from tritoncore_frontends.kserve.grpc.flags import channel_options

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
_GOODBYE_SECS, _LAST_BYTES_SECS, _FOR_EVER_SECS = 0.2, 5.0, 1e6


class AioTransport(grpc.GenericRpcHandler):
    def __init__(self, route: Router, options: argparse.Namespace) -> None:
        self._route = route
        self._open: set[object] = set()
        self._credentials = _credentials(options)
        self._options = channel_options(options)
        self._servers: list[grpc.aio.Server] = []

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        """grpcio takes no socket, so it is given the addresses that these have proved."""
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self._addresses = [address_text(*each.getsockname()[:2]) for each in listeners]
        for listener in listeners:
            listener.close()
        await self._listen()

    async def send_away(self, secs: float) -> None:
        """grpcio says GOAWAY only when it stops, so a second server takes over the port."""
        self._retiring = asyncio.create_task(self._servers[0].stop(_FOR_EVER_SECS))
        await asyncio.sleep(0)
        with suppress(OSError):
            await self._listen()

    async def stop(self, timeout: float) -> None:
        # grpcio shows no progress, and calls a reply sent while it is still in the kernel.
        grace = _LAST_BYTES_SECS if self._open else _GOODBYE_SECS
        deadline = monotonic_ns() + timeout * 1e9
        while self._open and monotonic_ns() < deadline:
            await asyncio.sleep(0.005)
        await asyncio.gather(*(server.stop(grace) for server in self._servers))

    async def _listen(self) -> None:
        server = grpc.aio.server(handlers=[self], options=self._options)
        try:
            for address in self._addresses:
                if self._credentials:
                    server.add_secure_port(address, self._credentials)
                else:
                    server.add_insecure_port(address)
        except RuntimeError:
            raise OSError("grpcio could not open it") from None
        self._servers.append(server)
        await server.start()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        metadata = join_repeated(
            (name.encode(), value if isinstance(value, bytes) else value.encode())
            for name, value in details.invocation_metadata
        )
        try:
            method = self._route(details.method.encode(), metadata)
        except Exception as error:
            # A streaming handler runs before any message is read.
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, reportable(error)))
        if isinstance(method, Unary):
            return grpc.unary_unary_rpc_method_handler(partial(self._unary, method, metadata))
        return grpc.stream_stream_rpc_method_handler(partial(self._stream, method, metadata))

    async def _unary(
        self, method: Unary, metadata: Metadata, message: bytes, context: _Context
    ) -> bytes:
        self._count(context)
        call = _Call(metadata, context)
        context.add_done_callback(call.close)  # type: ignore[arg-type]
        try:
            method.handle(call, message)
            outcome: bytes | ServingError = await call.outcome
        except Exception as error:
            outcome = reportable(error)
        if isinstance(outcome, ServingError):
            await context.abort(*_status(outcome))
        return outcome

    async def _stream(
        self, method: Streaming, metadata: Metadata, _: object, context: _Context
    ) -> None:
        self._count(context)
        try:
            await method.handle(_Call(metadata, context))
        except Exception as error:
            if context.done() or isinstance(error, grpc.aio.BaseError):
                raise  # The call is closing, which grpcio knows.
            await context.abort(*_status(reportable(error)))

    def _count(self, context: _Context) -> None:
        self._open.add(context)
        context.add_done_callback(self._open.discard)  # type: ignore[arg-type]


def _credentials(options: argparse.Namespace) -> grpc.ServerCredentials | None:
    mutual = options.grpc_use_ssl_mutual
    if not (mutual or options.grpc_use_ssl):
        return None
    pair = Path(options.grpc_server_key).read_bytes(), Path(options.grpc_server_cert).read_bytes()
    roots = Path(options.grpc_root_cert).read_bytes() if mutual else None
    return grpc.ssl_server_credentials([pair], roots, mutual)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpc.aio logs a traceback whenever a client leaves just as its reply is being sent."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")


def _status(error: ServingError) -> tuple[grpc.StatusCode, str]:
    status, details = status_of(error)
    return grpc.StatusCode[status.name], details


async def _refuse(error: ServingError, _: object, context: _Context) -> None:
    await context.abort(*_status(error))


class _Call:
    is_open = True
    on_close: Callable[[], object] | None = None

    def __init__(self, metadata: Metadata, context: _Context) -> None:
        self.metadata = metadata
        secs = context.time_remaining()
        self.deadline_ns = 0 if secs is None else monotonic_ns() + int(secs * 1e9)
        self.outcome: asyncio.Future[Any] = asyncio.Future()
        self._context = context

    def close(self, _: _Context) -> None:
        self.is_open = False
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()

    def reply(self, message: Outgoing) -> None:
        if not self.outcome.done():
            self.outcome.set_result(bytes(message))

    def fail(self, error: ServingError) -> None:
        if not self.outcome.done():
            self.outcome.set_result(error)

    async def read(self) -> Incoming | None:
        message = await self._context.read()
        return message if isinstance(message, bytes) else None

    async def write(self, message: Outgoing) -> None:
        await self._context.write(bytes(message))
