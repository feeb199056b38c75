"""One client's HTTP/1.1 connection: its socket, the order of its answers, and its deadlines.

uvicorn's own protocol gives each request a scope, an event, a task and a timer, and writes a
response in two pieces. That costs more than a small inference does, so here `reader` only collects
an `Exchange`, and its route decides how to run. Requests on a connection are answered one at a
time and in order, and never from inside a parser callback.
"""

import asyncio
import os
import socket
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from uvicorn.protocols.http.flow_control import FlowControl

from tritoncore.errors import ServingError
from tritoncore_frontends.http.exchange import Exchange, HttpError
from tritoncore_frontends.http.reader import Reader

if TYPE_CHECKING:
    from tritoncore_frontends.http.routine import Routine
    from tritoncore_frontends.http.site import Site

# How long a refused client may fall silent, and go on sending, before its connection is closed.
_LINGER_SECS = 2
_MAX_LINGER_SECS = 30


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport
    flow: FlowControl

    def __init__(self, site: "Site") -> None:
        self.site = site
        self.loop = asyncio.get_running_loop()
        self.current: Exchange | None = None
        """The request that is being answered."""
        self.waiting: deque[Exchange] = deque()
        self.routine: Routine | None = None
        self.read_deadline = 0.0
        self._reader = Reader(self)
        self._refused_at = 0.0
        self._advancing = False
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    @property
    def uses_tls(self) -> bool:
        return self.transport.get_extra_info("sslcontext") is not None

    # The transport's events

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self.flow = FlowControl(self.transport)
        self.site.connections.add(self)
        self.expect_data_within(self.site.read_timeout)

    def get_buffer(self, sizehint: int) -> memoryview:
        upload = self._reader.upload
        return upload.room() if upload is not None and upload.missing else self.site.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._refused_at:
            if self.loop.time() < self._refused_at + _MAX_LINGER_SECS:
                self.expect_data_within(_LINGER_SECS)
            return
        routine = self.routine
        if (
            routine is not None
            and nbytes == routine.size
            and self.current is self._reader.incoming is None
            and not (self.waiting or self.flow.write_paused)
            and routine.run()
        ):
            return
        try:
            self._reader.read(nbytes)
        except ServingError as error:
            self._refuse(error)
        self._advance()

    def pause_writing(self) -> None:
        self.flow.pause_writing()
        self._watch_reader(-1)

    def resume_writing(self) -> None:
        self.flow.resume_writing()
        if self._write_timer is not None:
            self._write_timer.cancel()
        self.loop.call_soon(self._advance)

    def connection_lost(self, exc: Exception | None) -> None:
        self.flow.resume_writing()
        for timer in (self._read_timer, self._write_timer):
            if timer is not None:
                timer.cancel()
        current = self.current
        for exchange in (current, self._reader.stop(), *self.waiting):
            if exchange is not None:
                exchange.release()
        self.current = self.routine = None
        self.waiting.clear()
        del self._reader  # It points back here.
        if current is not None and current.on_disconnect is not None:
            cancel, current.on_disconnect = current.on_disconnect, None
            cancel()
        self.site.forget(self)

    # Answering

    def _refuse(self, error: ServingError) -> None:
        """The refusal is this connection's last answer, since the rest cannot be parsed."""
        exchange = self._reader.stop() or Exchange(self)
        exchange.refusal = error.with_traceback(None)
        exchange.keep_alive = False
        exchange.drop_body()
        self._refused_at = self.loop.time()
        self.read_deadline = 0
        self.waiting.append(exchange)

    def _advance(self) -> None:
        waiting, flow = self.waiting, self.flow
        self._advancing = True
        while waiting and self.current is None and not flow.write_paused:
            exchange = self.current = waiting.popleft()
            try:
                if exchange.refusal is None:
                    exchange.target.handler(exchange)
                else:
                    self.site.router.refuse(exchange, exchange.refusal)
            except Exception as error:
                exchange.refuse(error)
        self._advancing = False
        if waiting:
            flow.pause_reading()
        elif flow.read_paused and not self.transport.is_closing():
            flow.resume_reading()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def finish(self, exchange: Exchange) -> None:
        """The whole of the current exchange's response is with the transport."""
        self.current = exchange.on_disconnect = None
        if exchange.held_bytes:
            exchange.release()
        if exchange.keep_alive:
            if self.waiting and not self._advancing:
                # The engine may be the caller, and must not be entered again from its own callback.
                self.loop.call_soon(self._advance)
        elif exchange.refusal is None:
            self.close()
        else:
            # Closing on a client that is still sending would reset it before it reads why.
            if not self.transport.is_closing() and self.transport.can_write_eof():
                self.transport.write_eof()
            self.expect_data_within(_LINGER_SECS)

    def shutdown(self) -> None:
        if self.current is None:
            self.close()
        else:
            self.current.keep_alive = False

    def close(self) -> None:
        """What has been written is still sent."""
        for exchange in self.waiting:
            exchange.release()
        self.waiting.clear()
        if self.transport.is_closing():
            return
        if self.uses_tls:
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
        if self.flow.read_paused:
            self.expect_data_within(self.site.read_timeout)
        elif remaining > 0.002:
            self.expect_data_within(remaining)
        elif self._reader.incoming is not None:
            part = "headers" if self._reader.in_head else "body"
            message = (
                f"gave up waiting for the request's {part} after {self.site.read_timeout:g} s "
                "(--http-header-timeout-secs)"
            )
            self._refuse(HttpError(message, 408))
            self._advance()
            self.shutdown()
        elif self.current is None and not self.waiting:
            self.close()

    def _watch_reader(self, unsent_before: int) -> None:
        """Drops a client that reads nothing for too long, and with it the response it holds."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        elif self.site.write_timeout:
            timeout = self.site.write_timeout
            self._write_timer = self.loop.call_later(timeout, self._watch_reader, unsent)
