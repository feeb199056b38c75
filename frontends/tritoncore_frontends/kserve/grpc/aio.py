"""The transport on grpcio's public `grpc.aio`: a task for each call, and slower."""

import argparse
import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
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


class AioTransport(grpc.GenericRpcHandler):
    def __init__(self, route: Router, options: argparse.Namespace) -> None:
        self._route = route
        self._open: set[object] = set()
        self._credentials = _credentials(options)
        self._server = grpc.aio.server(handlers=[self], options=channel_options(options))

    @property
    def busy(self) -> bool:
        return bool(self._open)

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        """grpcio takes no socket, so it is given the addresses that these have proved."""
        for listener in listeners:
            address = address_text(*listener.getsockname()[:2])
            listener.close()
            try:
                if self._credentials:
                    self._server.add_secure_port(address, self._credentials)
                else:
                    self._server.add_insecure_port(address)
            except RuntimeError:
                raise OSError("grpcio could not open it") from None
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        await self._server.start()

    async def stop(self, grace_secs: float) -> None:
        await self._server.stop(grace_secs)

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
        try:
            method.handle(call, message)
            outcome: bytes | ServingError = await call.outcome
        except asyncio.CancelledError:
            call.is_open = False
            on_cancel, call.on_cancel = call.on_cancel, None
            if on_cancel:
                on_cancel()
            raise
        except Exception as error:
            outcome = reportable(error)
        call.on_cancel = None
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
    on_cancel: Callable[[], object] | None = None

    def __init__(self, metadata: Metadata, context: _Context) -> None:
        self.metadata = metadata
        secs = context.time_remaining()
        self.deadline_ns = 0 if secs is None else monotonic_ns() + int(secs * 1e9)
        self.outcome: asyncio.Future[Any] = asyncio.Future()
        self._context = context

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
