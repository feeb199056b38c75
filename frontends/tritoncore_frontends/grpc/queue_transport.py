"""A transport on grpcio's completion queues, which it drives from the event loop.

grpcio's C core does the I/O on its own threads and reports each finished operation as an event,
whose tag is the method that handles it. The loop takes events without blocking for as long as
there are any. Only an empty queue is left to a helper thread, so a burst of any length costs one
wake-up, and the helper does not compete for the GIL while there is work.

New calls arrive on one queue and their operations end on another. A small request's message is
there as soon as its call is, and the end of its reply can wait, so the second queue mostly needs
no helper: a timer sweeps up what is left on it.

This is the only module that touches grpcio's private `cygrpc`; `misfit` checks that it can.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.grpc.calls import (
    ChannelOptions,
    Metadata,
    Outgoing,
    Router,
    Session,
    Status,
    Streaming,
    Unary,
    logger,
    reportable,
    status_of,
)
from tritoncore_frontends.grpc.flags import COMPRESSION_OPTION

try:
    from grpc._cython import cygrpc
except ImportError:
    cygrpc = None

_ACCEPTS_POSTED = 64
# After this many events the loop's other work gets a turn.
_EVENTS_PER_TURN = 256
# Watching a call for cancellation costs an event of its own, which most calls end too soon to
# need. A call is watched from the second sweep that finds it open.
_SWEEP_SECS = 0.005
# The core compresses a message on the thread that sends it, so a larger one is sent off the loop.
_COMPRESS_ON_LOOP_BYTES = 32 << 10


class _Queue:
    """A completion queue. The loop has it, until `hand_over` lends it to the helper thread."""

    def __init__(self, on_empty: Callable[[], None]) -> None:
        self.core = cygrpc.CompletionQueue()
        self._on_empty = on_empty
        self._loop = asyncio.get_running_loop()
        self._ended = self._loop.create_future()
        self._with_loop = True
        self._helpers_turn = threading.Lock()
        self._helpers_turn.acquire()

    def start(self) -> None:
        threading.Thread(target=self._wait_for_events, name="grpc-events", daemon=True).start()
        self.hand_over()

    def hand_over(self) -> None:
        if self._with_loop:
            self._with_loop = False
            self._helpers_turn.release()

    def drain(self) -> None:
        if self._with_loop:
            self._handle(self.core.poll(0))

    async def close(self) -> None:
        self.core.shutdown()
        self._on_empty = self.hand_over
        self.hand_over()
        await self._ended

    def _wait_for_events(self) -> None:
        """The helper thread."""
        while self._helpers_turn.acquire():
            event = self.core.poll()
            if event.completion_type == cygrpc.CompletionType.queue_shutdown:
                self._loop.call_soon_threadsafe(self._ended.set_result, None)
                return
            self._loop.call_soon_threadsafe(self._handle, event)
            # The event holds its call, which the core cannot free until we let go.
            del event

    def _handle(self, event: Any) -> None:
        self._with_loop = False
        poll = self.core.poll
        for _ in range(_EVENTS_PER_TURN):
            if event.tag is None:
                self._with_loop = True
                self._on_empty()
                return
            try:
                event.tag(event)
            except Exception:
                logger.exception("a gRPC event could not be handled")
            event = poll(0)
        self._loop.call_soon(self._handle, event)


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
        self.awaited = 0
        """How many calls wait for an event that cannot be left to the next sweep."""
        compresses = COMPRESSION_OPTION in dict(options)
        self.max_bytes_on_loop = _COMPRESS_ON_LOOP_BYTES if compresses else math.inf
        self._route = route
        self._loop = asyncio.get_running_loop()
        self._arrivals = _Queue(self._after_arrivals)
        self._operations = _Queue(self._after_operations)
        self._server = _new_server(options, self._arrivals.core)
        secure = credentials._credentials if credentials else None  # type: ignore[attr-defined]
        self.port: int = self._server.add_http2_port(address.encode(), secure)
        self._accepting = True
        self._young: set[_UnaryCall] = set()
        self._older: set[_UnaryCall] = set()
        self._sweeper: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return self.open_calls > 0

    async def start(self) -> None:
        self._server.start()
        for _ in range(_ACCEPTS_POSTED):
            self._server.request_call(self._operations.core, self._arrivals.core, self._on_call)
        self._arrivals.start()
        self._operations.start()

    async def stop(self, grace_secs: float) -> None:
        self._accepting = False
        stopped = self._loop.create_future()
        self._server.shutdown(self._arrivals.core, stopped.set_result)
        await asyncio.wait([stopped], timeout=grace_secs)
        self._server.cancel_all_calls()
        await stopped
        await self._arrivals.close()
        # No operation may start on a queue that is shut down, and cancelled calls still start some.
        while self.open_calls or self._sweeper:
            await asyncio.sleep(_SWEEP_SECS)
        await self._operations.close()
        self._server.destroy()

    def _on_call(self, event: Any) -> None:
        if self._accepting:
            self._server.request_call(self._operations.core, self._arrivals.core, self._on_call)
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

    def _after_arrivals(self) -> None:
        self._operations.drain()
        self._arrivals.hand_over()

    def _after_operations(self) -> None:
        if self.awaited or not self._sweeper:
            self._operations.hand_over()

    def start_off_loop(self, call: Any, operations: tuple[Any, ...], tag: object) -> None:
        def on_started(_: object) -> None:
            self.open_calls -= 1

        self.open_calls += 1  # Keeps the queue open, even if the call closes meanwhile.
        started = self._loop.run_in_executor(None, call.start_server_batch, operations, tag)
        started.add_done_callback(on_started)

    def watch_later(self, call: "_UnaryCall") -> set["_UnaryCall"]:
        """Returns the set that the call must leave when it ends."""
        self._young.add(call)
        if self._sweeper is None:
            self._sweeper = self._loop.call_later(_SWEEP_SECS, self._sweep)
        return self._young

    def _sweep(self) -> None:
        for call in self._older:
            call.watch()
        self._older, self._young = self._young, set()
        self._sweeper = self._loop.call_later(_SWEEP_SECS, self._sweep) if self._older else None
        self._operations.drain()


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
        self._transport.awaited += 1
        self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), self._on_message)

    def _on_message(self, event: Any) -> None:
        message = event.batch_operations[0].message()
        self._transport.awaited -= 1
        self._unwatched = self._transport.watch_later(self)
        try:
            if message is None:
                raise invalid("the call ended without a request message")
            self._method.handle(self, message)
        except Exception as error:
            self.fail(reportable(error))

    def reply(self, message: Outgoing) -> None:
        operations = (
            cygrpc.SendInitialMetadataOperation(None, 0),
            cygrpc.SendMessageOperation(bytes(message), 0),
            cygrpc.SendStatusFromServerOperation(None, 0, b"", 0),
        )
        self._end(operations, len(message))

    def fail(self, error: ServingError) -> None:
        self._end((cygrpc.SendInitialMetadataOperation(None, 0), _status_operation(error)), 0)

    def _end(self, operations: tuple[Any, ...], size: int) -> None:
        call, self._call, self.on_cancel = self._call, None, None
        if call is None:
            return
        if self._unwatched:
            self._unwatched.discard(self)
        if size <= self._transport.max_bytes_on_loop:
            call.start_server_batch(operations, self._on_ended)
        else:
            self._transport.start_off_loop(call, operations, self._on_ended)

    def _on_ended(self, _: Any) -> None:
        self._transport.open_calls -= 1

    def watch(self) -> None:
        self._unwatched = None
        self._transport.awaited += 1
        self._call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._on_closed)

    def _on_closed(self, _: Any) -> None:
        self._transport.awaited -= 1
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
        transport.awaited += 1
        # Headers go out alone: beside a buffered message they would wait for it for ever.
        call.start_server_batch((cygrpc.SendInitialMetadataOperation(None, 0),), _ignore)
        call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._on_closed)
        self._session = method.open(self)
        transport.sessions.add(self._session)

    def read(self) -> None:
        self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), self._on_message)

    def write(self, message: Outgoing, more: bool = False) -> None:
        operation = cygrpc.SendMessageOperation(bytes(message), cygrpc.WriteFlag.buffer_hint * more)
        if len(message) <= self._transport.max_bytes_on_loop:
            self._call.start_server_batch((operation,), self._on_written)
        else:
            self._transport.start_off_loop(self._call, (operation,), self._on_written)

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
        self._transport.awaited -= 1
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
    code, details = status_of(error) if error else (Status.OK, "")
    return cygrpc.SendStatusFromServerOperation(None, code.value, details.encode(), 0)


def _new_server(options: ChannelOptions, queue: Any) -> Any:
    server = cygrpc.Server(tuple(options), False)
    server.register_completion_queue(queue)
    return server


def misfit() -> str:
    """Why the installed grpcio cannot carry this transport; empty if it can.

    Takes a server that has no port through its life, and builds each kind of operation.
    """
    try:
        queue = cygrpc.CompletionQueue()
        server = _new_server((), queue)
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
