"""One HTTP/2 stream: what unary and streaming calls share, from their headers to their status.

A stream's window is given back only for bytes that its handler has asked for, so a handler that
stops reading stops the client. Defaults are class attributes, which a small call never sets.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tritoncore.errors import invalid
from tritoncore_frontends.grpc.calls import (
    Incoming,
    Outgoing,
    Status,
    reportable,
    status_of,
)
from tritoncore_frontends.grpc.direct import frames
from tritoncore_frontends.grpc.direct.compression import Inflation, compress
from tritoncore_frontends.grpc.direct.frames import STREAM_WINDOW, Reason
from tritoncore_frontends.grpc.direct.heads import Head
from tritoncore_frontends.grpc.direct.messages import SMALL_BYTES, Assembler
from tritoncore_frontends.grpc.direct.sender import Outlet

if TYPE_CHECKING:
    from tritoncore_frontends.grpc.direct.connection import Connection

_INFLATE_STEP_BYTES = 4 << 20
_COMPRESS_FROM_BYTES = 128
# After this many of one stream's messages the loop's other work gets a turn.
_MESSAGES_PER_TURN = 256


class Stream(Outlet):
    is_open = True
    client_ended = 0
    deadline: asyncio.TimerHandle | None = None
    uncredited = 0
    """Bytes received for which the client's window has not been given back."""
    _wanted = True
    """Whether the handler waits for a message, and none is being decompressed."""
    _will_read = False
    """Whether `_read` is under way or due, and so will find what has been put by."""
    _assembler: Assembler | None = None
    _stall_timer: asyncio.TimerHandle | None = None
    _held = 0
    _has_headers = False
    _encoding = b""

    def __init__(self, connection: "Connection", stream_id: int, head: Head) -> None:
        self.id = stream_id
        self.metadata = head.metadata
        self._connection = connection
        self._head = head

    def _deliver(self, message: Incoming | None) -> None:
        raise NotImplementedError

    def _tell_of_cancellation(self) -> None:
        raise NotImplementedError

    # Receiving.

    def room(self) -> memoryview | None:
        return self._assembler.room() if self._assembler else None

    def on_data(self, data: memoryview, last: int) -> None:
        self.client_ended = last
        self.uncredited += len(data)
        if self.uncredited > STREAM_WINDOW:
            self.reset(Reason.FLOW_CONTROL_ERROR)
        else:
            self._read(data)

    def _read(self, data: memoryview | None = None) -> None:
        """Delivers the messages that are wanted: first those put by, then those in `data`."""
        site = self._connection.site
        assembler = self._assembler = self._assembler or Assembler(
            site.budget, site.memory, site.max_size
        )
        was_due, self._will_read = self._will_read, True
        quota = 0 if was_due else _MESSAGES_PER_TURN
        try:
            while quota and self._wanted and (assembler.waiting or data):
                quota -= 1
                if assembler.waiting or not data:
                    message = assembler.take_waiting()
                else:
                    message, data = assembler.take(data)
                if message is not None:
                    self._on_message(message, assembler.compressed)
            self._will_read = was_due
            if not self.is_open:
                return
            if data:
                assembler.put_by(data)
            if self._wanted and assembler.waiting:
                self._read_soon()
            elif self._wanted and self.client_ended:
                if assembler.is_partway:
                    raise invalid("the call ended in the middle of a message")
                self._wanted = False
                self._deliver(None)
        except Exception as error:
            self.abort(*status_of(reportable(error)))
        if self.is_open and not self.client_ended:
            if (taken := self.uncredited - assembler.waiting) >= STREAM_WINDOW // 2:
                self.uncredited -= taken
                self._connection.sender.send(frames.window_update(self.id, taken))
            if assembler.is_partway and not self._stall_timer:
                self._watch_upload(assembler, -1)

    def _read_soon(self) -> None:
        if not self._will_read:
            self._will_read = True
            self._connection.site.loop.call_soon(self._read_on)

    def _read_on(self) -> None:
        self._will_read = False
        self._read()

    def _on_message(self, message: Incoming, compressed: int) -> None:
        self._wanted = False
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
        if not compressed:
            self._deliver(message)
            return
        if not self._head.encoding:
            raise invalid("the message is compressed, but the call names no grpc-encoding")
        inflation = Inflation(message, self._head.encoding, self._connection.site.max_size)
        if inflation.step(SMALL_BYTES):
            self._deliver(bytes(inflation.output))
        else:
            self._inflate(inflation, len(message), False)

    def _inflate(self, inflation: Inflation, compressed_size: int, is_whole: bool) -> None:
        if is_whole:
            self._hold(0)
            self._deliver(memoryview(inflation.output).toreadonly())
        else:
            self._hold(compressed_size + len(inflation.output))
            step = partial(inflation.step, _INFLATE_STEP_BYTES)
            self._off_loop(step, partial(self._inflate, inflation, compressed_size))

    def _watch_upload(self, assembler: Assembler, filled_before: int) -> None:
        site = self._connection.site
        if assembler.filled == filled_before:
            details = f"no more of the message came for {site.read_timeout:g} s"
            self.abort(Status.DEADLINE_EXCEEDED, details)
        else:
            self._stall_timer = site.loop.call_later(
                site.read_timeout, self._watch_upload, assembler, assembler.filled
            )

    # Sending.

    def _send_headers(self) -> None:
        self._has_headers = True
        if self._connection.site.compression_level:
            self._encoding = self._head.accepted_encoding
        self._connection.sender.send_headers(self.id, self._encoding)

    def _send(self, message: Outgoing, compressed: bool = False) -> None:
        if compressed or not self._encoding or len(message) < _COMPRESS_FROM_BYTES:
            self._connection.sender.send_message(self, message, compressed)
            return
        work = partial(compress, message, self._encoding, self._connection.site.compression_level)
        if len(message) <= SMALL_BYTES:
            self._send(work(), compressed=True)
        else:
            self._off_loop(work, partial(self._send, compressed=True))

    # Ending.

    def end(self, status: Status, details: str = "") -> None:
        if not self.is_open:
            return
        sender = self._connection.sender
        if self.unsent:  # A status cannot follow half a message.
            sender.send(frames.reset(self.id, Reason.CANCEL))
        else:
            sender.send_status(self.id, status, details, 0 if self._has_headers else 200)
            if not self.client_ended:
                sender.send(frames.reset(self.id, Reason.NO_ERROR))
        self._close()

    def abort(self, status: Status, details: str) -> None:
        """Ends the call over its handler's head."""
        self.end(status, details)
        self._tell_of_cancellation()

    def expire(self) -> None:
        self.abort(Status.DEADLINE_EXCEEDED, "Deadline Exceeded")

    def reset(self, reason: Reason) -> None:
        self._connection.sender.send(frames.reset(self.id, reason))
        self.cancel()

    def cancel(self) -> None:
        """Ends the call without a word to the client."""
        if self.is_open:
            self._close()
            self._tell_of_cancellation()

    def _close(self) -> None:
        self.is_open = self._wanted = False
        del self._connection.calls[self.id]
        if self.deadline:
            self.deadline.cancel()
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._assembler:
            self._assembler.clear()
        if self._held:
            self._hold(0)
        if self.unsent:
            self._connection.sender.drop(self)

    def _hold(self, total: int) -> None:
        budget = self._connection.site.budget
        budget.release_bytes(self._held)
        self._held = 0
        if total:
            budget.hold_bytes(total)
            self._held = total

    def _off_loop(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def on_done(outcome: asyncio.Future[Any]) -> None:
            if outcome.cancelled():
                return
            try:
                result = outcome.result()
                if self.is_open:
                    then(result)
            except Exception as error:
                self.abort(*status_of(reportable(error)))

        self._connection.site.loop.run_in_executor(None, work).add_done_callback(on_done)
