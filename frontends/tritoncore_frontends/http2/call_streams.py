"""The service's `UnaryCall` and `StreamCall`, each on one stream."""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.http2.calls import (
    Incoming,
    Outgoing,
    Session,
    Status,
    reportable,
    status_of,
)
from tritoncore_frontends.http2.frames import Reason
from tritoncore_frontends.http2.messages import PREFIX
from tritoncore_frontends.http2.stream import Stream

# A reply that takes longer than this to leave counts toward --max-held-bytes.
_FREE_WAIT_SECS = 1.0
_read_prefix = PREFIX.unpack_from


class UnaryStream(Stream):
    on_cancel: Callable[[], object] | None = None

    def hold_headers(self) -> None:
        super().hold_headers()
        if self._wanted and not self._stall_timer:
            self._watch_upload()

    def on_data(self, data: memoryview, last: int) -> None:
        size = len(data) - 5
        if (
            0 <= size <= self._port.max_small_size
            and self._assembler is None
            and self._length_left is None
            and self._wanted
            and _read_prefix(data) == (0, size)
        ):
            self.client_ended, self._wanted = last, False
            if self._stall_timer:
                self._stall_timer.cancel()
            self._deliver(data[5:].tobytes())
        else:
            super().on_data(data, last)

    def _deliver(self, message: Incoming | None) -> None:
        try:
            if message is None:
                raise invalid("the call ended without a request message")
            self._method.handle(self, message)
        except Exception as error:
            self.fail(reportable(error))
        if self.is_open:
            self._drop_headers()

    def reply(self, message: Outgoing) -> None:
        self.on_cancel = None
        if self.deadline_ns and self.deadline_ns <= monotonic_ns():
            self.expire()
        if not self.is_open:
            return
        sender = self._sender
        if self.client_ended and not self._encoding and sender.try_reply(self, message):
            self._close()
            if sender.due:
                return
            if sender.calls:
                sender.flush_soon()
            else:
                sender.flush()
        else:
            self._send(message)
            if self.is_open:
                loop = self._port.loop
                self._stall_timer = loop.call_later(_FREE_WAIT_SECS, self._watch_reader, -1)

    def fail(self, error: ServingError) -> None:
        self.on_cancel = None
        self.end(*status_of(error))

    def on_sent(self) -> None:
        self.end(Status.OK)

    def _watch_reader(self, unsent_before: int) -> None:
        if self.unsent and self.unsent == unsent_before and self._port.write_timeout:
            self.reset(Reason.CANCEL)
            return
        try:
            self._hold(self.unsent)
        except ServingError:
            self.reset(Reason.ENHANCE_YOUR_CALM)
            return
        wait = (self.unsent and self._port.write_timeout) or _FREE_WAIT_SECS
        self._stall_timer = self._port.loop.call_later(wait, self._watch_reader, self.unsent)

    def _tell_of_cancellation(self) -> None:
        on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel:
            on_cancel()


class BidirectionalStream(Stream):
    _wanted = False
    _session: Session | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._session = self._method.open(self)
        self._port.sessions.add(self._session)

    def read(self) -> None:
        self._wanted = self.is_open
        if self.client_ended or (self._assembler and self._assembler.waiting):
            self._read_soon()

    def _deliver(self, message: Incoming | None) -> None:
        if self._session:
            self._session.on_message(message)

    def write(self, message: Outgoing) -> None:
        if self.is_open:
            self._send(message)

    def on_sent(self) -> None:
        self._sender.notices.append(self._tell_of_write)
        if not self._sender.due:
            self._sender.flush_soon()

    def _tell_of_write(self) -> None:
        try:
            if self._session:
                self._session.on_written()
        except Exception as error:
            self.abort(*status_of(reportable(error)))

    def finish(self, error: ServingError | None = None) -> None:
        self._detach()
        self.end(*(status_of(error) if error else (Status.OK, "")))

    def _tell_of_cancellation(self) -> None:
        if session := self._detach():
            session.on_cancel()

    def _detach(self) -> Session | None:
        session, self._session = self._session, None
        if session:
            self._port.sessions.discard(session)
        return session
