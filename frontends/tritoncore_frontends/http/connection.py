"""One client's HTTP/1.1 connection: its socket, the order of its answers, and its deadlines.

uvicorn's own protocol gives each request a scope, an event, a task and a timer, and writes a
response in two pieces. That costs more than a small inference does, so here `reader` only collects
an `Exchange`, and its route decides how to run. Requests on a connection are answered one at a
time and in order, and never from inside a parser callback.

A turn of the loop first reads all its connections, and only then starts their requests. Small
answers are likewise all encoded, and then all written. Going back and forth between the kernel and
the handlers costs a seventh more.
"""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from tritoncore.errors import ServingError
from tritoncore_frontends.http.port import Port
from tritoncore_frontends.http.reader import Reader
from tritoncore_frontends.http.socket_exchange import SocketExchange

_READ_BYTES = 64 << 10
# How long a refused client may fall silent, and go on sending, before its connection is closed.
_LINGER_SECS = 2
_MAX_LINGER_SECS = 30


class Turn:
    """What one listener's connections share."""

    def __init__(self) -> None:
        self.read_buffer = memoryview(bytearray(_READ_BYTES))
        """Each takes its bytes out of it before the next reads."""
        self._loop = asyncio.get_running_loop()
        self._due: list[Connection] = []

    def end_with(self, connection: "Connection") -> None:
        if not self._due:
            self._loop.call_soon(self._end)
        self._due.append(connection)

    def _end(self) -> None:
        due, self._due = self._due, []
        for connection in due:
            connection.catch_up()


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(
        self, port: Port, turn: Turn, on_change: Callable[["Connection", bool], None]
    ) -> None:
        """`on_change` is told when it opens and when it closes."""
        self.port = port
        self.read_buffer = turn.read_buffer
        self.loop = asyncio.get_running_loop()
        self.current: SocketExchange | None = None
        """The request that is being answered."""
        self.waiting: deque[SocketExchange] = deque()
        self.read_deadline = 0.0
        self.writable = asyncio.Event()
        self.writable.set()
        self._on_change = on_change
        self._turn = turn
        self._answer = b""
        """The current request's, to be written at the end of the turn."""
        self._reader = Reader(self)
        self._unread: SocketExchange | None = None
        """An answered request, whose bytes stay held until the client has taken them."""
        self._refused_at = 0.0
        self._read_paused = False
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    # The transport's events

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self._on_change(self, True)
        self.expect_data_within(self.port.read_timeout)

    def get_buffer(self, sizehint: int) -> memoryview:
        upload = self._reader.upload
        return upload.room() if upload is not None and upload.missing else self.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._refused_at:
            if self.loop.time() < self._refused_at + _MAX_LINGER_SECS:
                self.expect_data_within(_LINGER_SECS)
            return
        try:
            self._reader.read(nbytes)
        except ServingError as error:
            self._refuse(error)
        if len(self.waiting) > 1:
            self.catch_up()  # The loop would read on, and this stops it.
        elif self.waiting:
            self._turn.end_with(self)

    def eof_received(self) -> bool:
        """A request that came with the end gets a turn, in which a quick one is answered."""

        def close() -> None:
            self.catch_up()
            self.transport.close()

        self.catch_up()
        self.loop.call_soon(close)
        return not self.transport.get_extra_info("sslcontext")

    def pause_writing(self) -> None:
        self.writable.clear()
        self._watch_reader(-1)

    def resume_writing(self) -> None:
        self.writable.set()
        if self._write_timer is not None:
            self._write_timer.cancel()
        if self._unread is not None:
            self._unread.drop_body()
            self._unread = None
        self._turn.end_with(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.writable.set()
        for timer in (self._read_timer, self._write_timer):
            if timer is not None:
                timer.cancel()
        exchanges = [self.current, self._unread, self._reader.stop(), *self.waiting]
        self.current = self._unread = None
        self.waiting.clear()
        del self._reader  # It points back here.
        for exchange in filter(None, exchanges):
            exchange.disconnect()
        self._on_change(self, False)

    # Answering

    def _refuse(self, error: ServingError) -> None:
        """The refusal is this connection's last answer, since the rest cannot be parsed."""
        exchange = self._reader.stop() or SocketExchange(self, b"", b"", [], "1.1")
        exchange.refusal = error.with_traceback(None)
        exchange.keep_alive = False
        exchange.drop_body()
        self._refused_at = self.loop.time()
        self.read_deadline = 0
        self.waiting.append(exchange)

    def answer_soon(self, response: bytes) -> None:
        self._answer = response
        self._turn.end_with(self)

    def catch_up(self) -> None:
        """Writes the answer that is due, and starts the next request."""
        if self._answer and self.current is not None:
            answer, self._answer = self._answer, b""
            self.write(answer)
            self.finish(self.current)
        waiting = self.waiting
        if waiting and self.current is None and self.writable.is_set():
            exchange = self.current = waiting.popleft()
            exchange.dispatch()
        if bool(waiting) != self._read_paused and not self.transport.is_closing():
            self._read_paused = bool(waiting)
            (self.transport.pause_reading if waiting else self.transport.resume_reading)()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def finish(self, exchange: SocketExchange) -> None:
        """The whole of the current exchange's response is with the transport."""
        self.current = exchange.on_disconnect = None
        exchange.is_open = False
        if exchange.held_bytes:
            if self.writable.is_set():
                exchange.drop_body()
            else:
                self._unread = exchange
        if exchange.keep_alive:
            if self.waiting:
                # The engine may be the caller, and must not be entered again from its own callback.
                self._turn.end_with(self)
        elif exchange.refusal is None:
            self.close()
        else:
            # Closing on a client that is still sending would reset it before it reads why.
            if not self.transport.is_closing() and self.transport.can_write_eof():
                self.transport.write_eof()
            self.expect_data_within(_LINGER_SECS)

    def close_if_idle(self) -> None:
        """One that has yet to bring its first request stays: no client would send that again."""
        if self.current is not None:
            self.current.keep_alive = False
        elif not (self.waiting or self.read_deadline):
            self.close()

    def shutdown(self) -> None:
        if self.current is None:
            self.close()
        else:
            self.current.keep_alive = False

    def close(self) -> None:
        """What has been written is still sent."""
        for exchange in self.waiting:
            exchange.disconnect()
        self.waiting.clear()
        if self.transport.is_closing():
            return
        if self.transport.get_extra_info("sslcontext"):
            # TLS would wait for the client's goodbye, which an idle client never sends.
            with suppress(OSError):
                descriptor = os.dup(self.transport.get_extra_info("socket").fileno())
                with socket.socket(fileno=descriptor) as raw:
                    raw.shutdown(socket.SHUT_RD)
        self.transport.close()

    # Deadlines

    def expect_data_within(self, seconds: float) -> None:
        """Moving the deadline costs no timer: the one that is running looks again when it fires."""
        if not seconds:
            return
        self.read_deadline = self.loop.time() + seconds
        if self._read_timer is not None:
            if self._read_timer.when() <= self.read_deadline:
                return
            self._read_timer.cancel()
        self._read_timer = self.loop.call_later(seconds, self._check_read_deadline)

    def _check_read_deadline(self) -> None:
        self._read_timer = None
        if not self.read_deadline:
            return
        remaining = self.read_deadline - self.loop.time()
        if self._read_paused:
            self.expect_data_within(self.port.read_timeout)
        elif remaining > 0.002:
            self.expect_data_within(remaining)
        elif self._reader.in_head or self._reader.incoming is not None:
            self._refuse(self.port.timed_out("headers" if self._reader.in_head else "body"))
            self.catch_up()
            self.catch_up()  # The first made the refusal, and this writes it.
            self.shutdown()
        elif self.current is None and not self.waiting:
            self.close()

    def _watch_reader(self, unsent_before: int) -> None:
        """Drops a client that reads nothing for too long, and with it the response it holds."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        elif timeout := self.port.write_timeout:
            self._write_timer = self.loop.call_later(timeout, self._watch_reader, unsent)
