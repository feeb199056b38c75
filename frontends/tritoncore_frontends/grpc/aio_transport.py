"""The transport on grpcio's public `grpc.aio`: a task for each call, and slower."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias

import grpc

from tritoncore.errors import ServingError
from tritoncore_frontends.grpc.calls import (
    ChannelOptions,
    Metadata,
    Outgoing,
    Router,
    Session,
    Streaming,
    Unary,
    logger,
    reportable,
    status_of,
)

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


class AioTransport(grpc.GenericRpcHandler):
    def __init__(
        self,
        route: Router,
        address: str,
        options: ChannelOptions,
        credentials: grpc.ServerCredentials | None,
    ) -> None:
        self.sessions: set[Session] = set()
        self._route = route
        self._open_calls = 0
        self._server = grpc.aio.server(handlers=[self], options=options)
        try:
            if credentials:
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            self.port = 0

    @property
    def busy(self) -> bool:
        return self._open_calls > 0

    async def start(self) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        await self._server.start()

    async def stop(self, grace_secs: float) -> None:
        await self._server.stop(grace_secs)

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        metadata = details.invocation_metadata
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
        call = _UnaryCall(metadata)
        try:
            method.handle(call, message)
            outcome = await call.outcome
        except asyncio.CancelledError:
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
        self._open_calls += 1
        context.add_done_callback(self._on_done)  # type: ignore[arg-type]

    def _on_done(self, _: object) -> None:
        self._open_calls -= 1


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpc.aio logs a traceback whenever a client leaves just as its reply is being sent."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")


def _status(error: ServingError) -> tuple[grpc.StatusCode, str]:
    status, details = status_of(error)
    return grpc.StatusCode[status.name], details


async def _refuse(error: ServingError, _: object, context: _Context) -> None:
    await context.abort(*_status(error))


class _UnaryCall:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.on_cancel: Callable[[], object] | None = None
        self.outcome: asyncio.Future[bytes | ServingError] = asyncio.Future()

    def reply(self, message: Outgoing) -> None:
        self._end(bytes(message))

    def fail(self, error: ServingError) -> None:
        self._end(error)

    def _end(self, outcome: bytes | ServingError) -> None:
        self.on_cancel = None
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class _StreamCall:
    session: Session

    def __init__(self, metadata: Metadata, context: _Context) -> None:
        self.metadata = metadata
        self.outcome: asyncio.Future[ServingError | None] = asyncio.Future()
        self._context = context
        self._tasks: set[asyncio.Task[Any]] = set()

    def read(self) -> None:
        self._start(self._context.read(), self._on_message)

    def write(self, message: Outgoing, more: bool = False) -> None:
        self._start(self._context.write(bytes(message)), lambda _: self.session.on_written())

    def finish(self, error: ServingError | None = None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(error)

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
