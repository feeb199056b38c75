"""The default transport: grpcio's completion queue, driven directly from the event loop.

grpcio's C core does the I/O on its own threads and reports each finished operation as an event.
The loop takes events without blocking for as long as there are any. Only when the queue is
empty does a helper thread block on it, so a burst of any length costs one wake-up, and the helper
never competes for the GIL while there is work. An event's tag is the method that handles it.

This is the only module that touches grpcio's private `cygrpc`; `misfit` checks that it can.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.grpc.calls import (
    ChannelOptions,
    Metadata,
    Router,
    Session,
    Streaming,
    Unary,
    logger,
    reportable,
    status_of,
)

try:
    from grpc._cython import cygrpc
except ImportError:
    cygrpc = None

_ACCEPTS_POSTED = 64
# After this many events the loop's other work gets a turn.
_EVENTS_PER_TURN = 256
# Watching a call for cancellation costs an event of its own, which most calls end too soon to
# need. A call is watched once it has lasted between one and two of these periods.
_WATCH_AFTER_SECS = 0.005


class QueueTransport:
    def __init__(
        self,
        route: Router,
        address: str,
        options: ChannelOptions,
        credentials: grpc.ServerCredentials | None,
    ) -> None:
        self.sessions: set[Session] = set()
        self.open_calls = 0
        self._route = route
        self._loop = asyncio.get_running_loop()
        self._queue, self._server = _new_server(options)
        secure = credentials._credentials if credentials else None  # type: ignore[attr-defined]
        self.port: int = self._server.add_http2_port(address.encode(), secure)
        self._accepting = True
        self._stopped = self._loop.create_future()
        self._ended = self._loop.create_future()
        # Held while the loop has the queue; released to send the helper thread to wait on it.
        self._turn = threading.Lock()
        self._young: set[_UnaryCall] = set()
        self._older: set[_UnaryCall] = set()
        self._sweeper: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return self.open_calls > 0

    async def start(self) -> None:
        self._server.start()
        for _ in range(_ACCEPTS_POSTED):
            self._server.request_call(self._queue, self._queue, self._on_call)
        threading.Thread(target=self._wait_for_events, name="grpc-events", daemon=True).start()

    async def stop(self, grace_secs: float) -> None:
        self._accepting = False
        self._server.shutdown(self._queue, lambda _: self._stopped.set_result(None))
        await asyncio.wait([self._stopped], timeout=grace_secs)
        self._server.cancel_all_calls()
        await self._stopped
        # No operation may start on a queue that is shut down, and cancelled calls still start some.
        while self.open_calls:
            await asyncio.sleep(_WATCH_AFTER_SECS)
        self._queue.shutdown()
        await self._ended
        self._server.destroy()

    def _wait_for_events(self) -> None:
        """The helper thread."""
        while self._turn.acquire():
            event = self._queue.poll()
            if event.completion_type == cygrpc.CompletionType.queue_shutdown:
                self._loop.call_soon_threadsafe(self._ended.set_result, None)
                return
            self._loop.call_soon_threadsafe(self._drain, event)
            # The event holds its call, which the core cannot free until we let go.
            del event

    def _drain(self, event: Any) -> None:
        poll = self._queue.poll
        for _ in range(_EVENTS_PER_TURN):
            try:
                event.tag(event)
            except Exception:
                logger.exception("a gRPC event could not be handled")
            event = poll(0)
            if event.tag is None:
                self._turn.release()
                return
        self._loop.call_soon(self._drain, event)

    def _on_call(self, event: Any) -> None:
        if self._accepting:
            self._server.request_call(self._queue, self._queue, self._on_call)
        if not event.success:
            return
        self.open_calls += 1
        metadata = event.invocation_metadata
        try:
            method = self._route(event.call_details.method, metadata)
        except Exception as error:
            _UnaryCall(self, event.call, metadata).fail(reportable(error))
            return
        if isinstance(method, Unary):
            _UnaryCall(self, event.call, metadata).serve(method)
        else:
            _StreamCall(self, event.call, metadata, method)

    def watch_later(self, call: "_UnaryCall") -> set["_UnaryCall"]:
        """Returns the set that the call must leave when it ends."""
        self._young.add(call)
        if self._sweeper is None:
            self._sweeper = self._loop.call_later(_WATCH_AFTER_SECS, self._sweep)
        return self._young

    def _sweep(self) -> None:
        for call in self._older:
            call.watch()
        self._older, self._young = self._young, set()
        self._sweeper = (
            self._loop.call_later(_WATCH_AFTER_SECS, self._sweep) if self._older else None
        )


class _UnaryCall:
    """Three events in all: the call, its message, and the end of its one batch of replies."""

    __slots__ = ("_call", "_method", "_transport", "_unwatched", "metadata", "on_cancel")

    def __init__(self, transport: QueueTransport, call: Any, metadata: Metadata) -> None:
        self.metadata = metadata
        self.on_cancel: Callable[[], object] | None = None
        self._transport = transport
        self._call = call
        self._unwatched: set[_UnaryCall] | None = None

    def serve(self, method: Unary) -> None:
        self._method = method
        self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), self._on_message)

    def _on_message(self, event: Any) -> None:
        message = event.batch_operations[0].message()
        self._unwatched = self._transport.watch_later(self)
        try:
            if message is None:
                raise invalid("the call ended without a request message")
            self._method.handle(self, message)
        except Exception as error:
            self.fail(reportable(error))

    def reply(self, message: bytes) -> None:
        self._end(
            cygrpc.SendInitialMetadataOperation(None, 0),
            cygrpc.SendMessageOperation(message, 0),
            cygrpc.SendStatusFromServerOperation(None, 0, b"", 0),
        )

    def fail(self, error: ServingError) -> None:
        self._end(cygrpc.SendInitialMetadataOperation(None, 0), _status_operation(error))

    def _end(self, *operations: Any) -> None:
        call, self._call, self.on_cancel = self._call, None, None
        if call is not None:
            if self._unwatched:
                self._unwatched.discard(self)
            call.start_server_batch(operations, self._on_ended)

    def _on_ended(self, _: Any) -> None:
        self._transport.open_calls -= 1

    def watch(self) -> None:
        self._unwatched = None
        self._call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._on_closed)

    def _on_closed(self, _: Any) -> None:
        if self._call is not None:  # It closed before we ended it.
            on_cancel, self._call, self.on_cancel = self.on_cancel, None, None
            self._transport.open_calls -= 1
            if on_cancel:
                on_cancel()


class _StreamCall:
    def __init__(
        self, transport: QueueTransport, call: Any, metadata: Metadata, method: Streaming
    ) -> None:
        self.metadata = metadata
        self._transport = transport
        self._call = call
        self._session: Session | None = None
        # Headers go out alone: beside a buffered message they would wait for it for ever.
        call.start_server_batch((cygrpc.SendInitialMetadataOperation(None, 0),), _ignore)
        call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._on_closed)
        self._session = method.open(self)
        transport.sessions.add(self._session)

    def read(self) -> None:
        self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), self._on_message)

    def write(self, message: bytes, more: bool = False) -> None:
        operation = cygrpc.SendMessageOperation(message, cygrpc.WriteFlag.buffer_hint * more)
        self._call.start_server_batch((operation,), self._on_written)

    def finish(self, error: ServingError | None = None) -> None:
        self._detach()
        self._call.start_server_batch((_status_operation(error),), _ignore)

    def _on_message(self, event: Any) -> None:
        # A failed read or write means that the call is closing, and `_on_closed` follows.
        if self._session and event.success:
            self._session.on_message(event.batch_operations[0].message())

    def _on_written(self, event: Any) -> None:
        if self._session and event.success:
            self._session.on_written()

    def _on_closed(self, _: Any) -> None:
        self._transport.open_calls -= 1
        if session := self._detach():
            session.on_cancel()

    def _detach(self) -> Session | None:
        session, self._session = self._session, None
        if session:
            self._transport.sessions.discard(session)
        return session


def _ignore(_: Any) -> None:
    pass


def _status_operation(error: ServingError | None) -> Any:
    code, details = status_of(error) if error else (grpc.StatusCode.OK, "")
    return cygrpc.SendStatusFromServerOperation(None, code.value[0], details.encode(), 0)


def _new_server(options: ChannelOptions) -> tuple[Any, Any]:
    queue = cygrpc.CompletionQueue()
    server = cygrpc.Server(tuple(options), False)
    server.register_completion_queue(queue)
    return queue, server


def misfit() -> str:
    """Why the installed grpcio cannot carry this transport; empty if it can.

    Takes a server that has no port through its life, and builds each kind of operation.
    """
    try:
        queue, server = _new_server(())
        server.start()
        server.request_call(queue, queue, "call")
        idle = queue.poll(0)
        server.shutdown(queue, "shutdown")
        server.cancel_all_calls()
        deadline = time.time() + 5
        events = {event.tag: event for event in (queue.poll(deadline), queue.poll(deadline))}
        call = events["call"]
        uses = (
            events["shutdown"],
            call.call.start_server_batch,
            call.call_details,
            call.invocation_metadata,
            cygrpc.BatchOperationEvent.batch_operations,
            cygrpc.CallDetails.method,
            cygrpc.ReceiveMessageOperation(0).message(),
            cygrpc.ReceiveCloseOnServerOperation(0),
            cygrpc.SendInitialMetadataOperation(None, 0),
            cygrpc.SendMessageOperation(b"", cygrpc.WriteFlag.buffer_hint),
            _status_operation(None),
            grpc.insecure_server_credentials()._credentials,  # type: ignore[attr-defined]
        )
        queue.shutdown()
        ended = queue.poll(deadline).completion_type == cygrpc.CompletionType.queue_shutdown
        server.destroy()
        if uses and ended and idle.tag is None and not call.success:
            return ""
        return "its completion queue behaves differently"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
