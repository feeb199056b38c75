"""The transport on grpcio's public `grpc.aio`: a task for each call, and slower."""

import argparse
import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Any, TypeAlias

import grpc

from tritoncore.errors import ServingError
from tritoncore_frontends.common.listening import address_text
from tritoncore_frontends.http2.calls import (
    Metadata,
    Outgoing,
    Router,
    Session,
    Streaming,
    Unary,
    join_repeated,
    logger,
    reportable,
    status_of,
)
from tritoncore_frontends.kserve.grpc.flags import channel_options

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


class AioTransport(grpc.GenericRpcHandler):
    def __init__(self, route: Router, options: argparse.Namespace) -> None:
        self.sessions: set[Session] = set()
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
        call = _UnaryCall(metadata, context)
        try:
            method.handle(call, message)
            outcome: bytes | ServingError = await call.outcome
        except asyncio.CancelledError:
            call.is_open = False
            if call.on_cancel:
                call.on_cancel()
            raise
        except Exception as error:
            outcome = reportable(error)
        if isinstance(outcome, ServingError):
            await context.abort(*_status(outcome))
        return outcome

    async def _stream(
        self, method: Streaming, metadata: Metadata, _: object, context: _Context
    ) -> None:
        self._count(context)
        call = _StreamCall(metadata, context)
        session = call.session = method.open(call)
        self.sessions.add(session)
        try:
            error = await call.outcome
        except asyncio.CancelledError:
            if call.outcome.cancelled():
                session.on_cancel()
            raise
        finally:
            self.sessions.discard(session)
        if error:
            await context.abort(*_status(error))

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
    def __init__(self, metadata: Metadata, context: _Context) -> None:
        self.metadata = metadata
        secs = context.time_remaining()
        self.deadline_ns = 0 if secs is None else monotonic_ns() + int(secs * 1e9)
        self.outcome: asyncio.Future[Any] = asyncio.Future()
        self._context = context
        self._tasks: set[asyncio.Task[Any]] = set()

    def finish(self, outcome: bytes | ServingError | None = None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class _UnaryCall(_Call):
    is_open = True
    on_cancel: Callable[[], object] | None = None

    def reply(self, message: Outgoing) -> None:
        self.on_cancel = None
        self.finish(bytes(message))

    def fail(self, error: ServingError) -> None:
        self.on_cancel = None
        self.finish(error)


class _StreamCall(_Call):
    session: Session

    def read(self) -> None:
        self._start(self._context.read(), self._on_message)

    def write(self, message: Outgoing) -> None:
        self._start(self._context.write(bytes(message)), lambda _: self.session.on_written())

    def _on_message(self, message: object) -> None:
        self.session.on_message(message if isinstance(message, bytes) else None)

    def _start(self, operation: Coroutine[Any, Any, Any], then: Callable[[Any], None]) -> None:
        def on_done(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if task.cancelled() or (error := task.exception()):
                # The call is closing, and grpcio is about to cancel its handler.
                logger.debug("a gRPC stream's operation failed: %r", task.cancelled() or error)
            elif not self.outcome.done():
                then(task.result())

        task = asyncio.create_task(operation)
        self._tasks.add(task)
        task.add_done_callback(on_done)
