"""uvicorn's HTTP/1.1 protocol, made to read whole requests within limits.

uvicorn gives each request a scope, an event, a task and a timer, and writes a response in two
pieces. That costs more than a small inference does, so here the parser's callbacks only collect
an `Exchange`, and its route decides how to run. Requests on a connection are answered one at a
time and in order, and never from inside a parser callback.
"""

import asyncio
import os
import socket
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.http.exchange import Buffer, Exchange, HttpError
from tritoncore_frontends.http.last_head import LastHead
from tritoncore_frontends.http.upload import Upload, content_length, too_large

if TYPE_CHECKING:
    from tritoncore_frontends.http.site import Site

# How long a refused client may fall silent, and go on sending, before its connection is closed.
_LINGER_SECS = 2
_MAX_LINGER_SECS = 30
_SMALL_BODY = 4096
_LARGE_READ = 64 << 10
_HAS_READV = hasattr(os, "readv")


class Connection(HttpToolsProtocol):
    def __init__(self, site: "Site") -> None:
        # The parser looks its callbacks up once, when uvicorn creates it.
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # type: ignore[method-assign,assignment]
        super().__init__(site.config, site.state, {})
        self.site = site
        self.current: Exchange | None = None
        """The request that is being answered."""
        self._waiting: deque[Exchange] = deque()
        self._incoming: Exchange | None = None
        self._in_head = False
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._upload: Upload | None = None
        self._last_head = LastHead()
        self._overhead = 0
        """Bytes received since the last byte of any body."""
        self._refused_at = 0.0
        self._advancing = False
        self._read_deadline = 0.0
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    # The transport's events

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_data_within(self.site.read_timeout)

    def data_received(self, data: bytes) -> None:
        if self._refused_at:
            if self.loop.time() < self._refused_at + _MAX_LINGER_SECS:
                self._expect_data_within(_LINGER_SECS)
            return
        if self._incoming is None and self._last_head.matches(data):
            self._waiting.append(self._last_head.fill(Exchange(self), data))
        else:
            try:
                self._read(data)
            except ServingError as error:
                self._refuse(error)
        self._advance()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(-1)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer is not None:
            self._write_timer.cancel()
        self.loop.call_soon(self._advance)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in (self._read_timer, self._write_timer):
            if timer is not None:
                timer.cancel()
        current = self.current
        for exchange in (current, self._incoming, *self._waiting):
            if exchange is not None:
                exchange.release()
        self.current = self._incoming = self._upload = None
        self._waiting.clear()
        self._chunks.clear()
        if current is not None and current.on_disconnect is not None:
            cancel, current.on_disconnect = current.on_disconnect, None
            cancel()
        self.site.connection_closed()

    # The parser's events

    def on_message_begin(self) -> None:
        exchange = self._incoming = Exchange(self)
        self._headers = exchange.headers
        self._url = b""
        self._in_head = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        # A chunked body's trailers come after the checks, and must not replace a header.
        if self._in_head:
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        exchange, parser, site = self._incoming, self.parser, self.site
        assert exchange is not None
        self._in_head = False
        self._read_deadline = 0
        if self._overhead > site.max_header_size:
            fields = sum(len(name) + len(value) + 4 for name, value in self._headers.items())
            self._check_overhead(len(self._url) + fields)
            self._overhead = 0
        exchange.method = parser.get_method()
        exchange.is_modern = parser.get_http_version() == "1.1"
        exchange.keep_alive = exchange.is_modern and parser.should_keep_alive()
        site.router.admit(exchange, self._url)

    def on_message_complete(self) -> None:
        exchange, chunks = self._incoming, self._chunks
        assert exchange is not None
        if b"upgrade" in exchange.headers and self.parser.should_upgrade():
            return
        if self._upload is not None:
            self._upload.add(b"".join(chunks))
            exchange.body = self._upload.body()
        else:
            exchange.body = b"".join(chunks)
            if len(exchange.body) > self.site.max_body_size:
                raise too_large(self.site.max_body_size)
        chunks.clear()
        self._accept(exchange)

    # Reading

    def _read(self, data: bytes) -> None:
        was_idle = self._incoming is None and not self._waiting
        parsed = 0
        if was_idle and len(data) > _LARGE_READ and (end := data.find(b"\r\n\r\n", 0, 4096)) > 0:
            # The head alone, so that the parser does not copy the body that comes with it.
            self._take(data[: (parsed := end + 4)])
        self._take(memoryview(data)[parsed:])
        upload = self._upload
        if upload is not None and upload.missing and self.scheme == "http" and _HAS_READV:
            if (raw := self.transport.get_extra_info("socket")) is not None:
                upload.read_from(raw.fileno())
                self._accept_if_whole(upload)
        elif was_idle and self._incoming is None and len(self._waiting) == 1:
            self._last_head.remember(data, self._waiting[0])

    def _take(self, data: Buffer) -> None:
        if self._upload is not None and self._upload.missing:
            data = self._read_past_parser(self._upload, data)
        while data:
            data = self._parse(data)
        if self._incoming is not None:
            self._await_rest(self._incoming)

    def _parse(self, data: Buffer) -> bytes:
        """Returns what has to be parsed again."""
        self._overhead += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._head_without_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, ServingError):
                raise error.__context__ from None
            raise invalid(f"the request is not valid HTTP/1.1: {error}") from None
        return b""

    def _head_without_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer an upgrade, at which the parser skips the body."""
        assert self._incoming is not None
        del self._headers[b"upgrade"]
        self._reset_parser()
        lines = [b"%b: %b\r\n" % header for header in self._headers.items()]
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self._incoming.method, self._url, b"".join(lines))

    def _reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self._overhead = 0

    def _await_rest(self, exchange: Exchange) -> None:
        """The data so far ends within a request."""
        if self._in_head:
            self._check_overhead(self._overhead)
            if not self._read_deadline:
                self._expect_data_within(self.site.read_timeout)
            return
        self._expect_data_within(self.site.read_timeout)
        if self._upload is None:
            expects = exchange.headers.get(b"expect", b"").strip().lower() == b"100-continue"
            if 0 < content_length(exchange) <= _SMALL_BODY and not expects:
                # Many clients send even the smallest body apart from its headers.
                return
            if exchange.method != b"POST":
                # Routes that need no key must not be able to use up the bytes that may be held.
                raise invalid("only a POST request may have a body")
            self._upload = Upload(exchange, self.site.max_body_size)
            if expects and exchange.is_modern and self.current is None and not self._waiting:
                self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._chunks:
            self._upload.add(b"".join(self._chunks))
            self._chunks.clear()
            self._overhead = 0
        self._check_overhead(self._overhead)

    def _read_past_parser(self, upload: Upload, data: Buffer) -> Buffer:
        """A body of known length needs no parsing, which would copy it. Returns what follows it."""
        missing = upload.missing
        upload.add(data[:missing])
        self._accept_if_whole(upload)
        return data[missing:]

    def _accept_if_whole(self, upload: Upload) -> None:
        if not upload.missing:
            assert self._incoming is not None
            self._incoming.body = upload.body()
            self._accept(self._incoming)
            self._reset_parser()

    def _check_overhead(self, size: int) -> None:
        if size > self.site.max_header_size:
            raise HttpError(
                f"the request's headers are larger than the limit of {self.site.max_header_size} "
                "bytes (--http-max-header-size)",
                431,
            )

    def _accept(self, exchange: Exchange) -> None:
        self._waiting.append(exchange)
        self._incoming = self._upload = None
        self._overhead = 0
        self._read_deadline = 0

    def _refuse(self, error: ServingError) -> None:
        """The refusal is this connection's last answer, since the rest cannot be parsed."""
        exchange = self._incoming or Exchange(self)
        exchange.refusal = error.with_traceback(None)
        exchange.keep_alive = False
        exchange.drop_body()
        self._chunks.clear()
        self._refused_at = self.loop.time()
        self._accept(exchange)

    # Answering

    def _advance(self) -> None:
        waiting, flow = self._waiting, self.flow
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
        if exchange.refusal is not None:
            # Closing on a client that is still sending would reset it before it reads why.
            if not self.transport.is_closing() and self.transport.can_write_eof():
                self.transport.write_eof()
            self._expect_data_within(_LINGER_SECS)
        elif not exchange.keep_alive:
            self.close()
        elif self._waiting and not self._advancing:
            # The engine may be the caller, and must not be entered again from its own callback.
            self.loop.call_soon(self._advance)

    def shutdown(self) -> None:
        if self.current is None:
            self.close()
        else:
            self.current.keep_alive = False

    def close(self) -> None:
        """What has been written is still sent."""
        for exchange in self._waiting:
            exchange.release()
        self._waiting.clear()
        if self.transport.is_closing():
            return
        if self.scheme == "http":
            self.transport.close()
            return
        # TLS would wait for the client's goodbye, which an idle client never sends.
        with suppress(OSError):
            descriptor = os.dup(self.transport.get_extra_info("socket").fileno())
            with socket.socket(fileno=descriptor) as raw:
                raw.shutdown(socket.SHUT_RD)
        self.transport.close()

    # Deadlines

    def _expect_data_within(self, seconds: float) -> None:
        """Moving the deadline costs no timer: the one that is running looks again when it fires."""
        if not seconds:
            return
        self._read_deadline = self.loop.time() + seconds
        if self._read_timer is not None:
            if self._read_timer.when() <= self._read_deadline:
                return
            self._read_timer.cancel()
        self._read_timer = self.loop.call_later(seconds, self._check_read_deadline)

    def _check_read_deadline(self) -> None:
        self._read_timer = None
        if not self._read_deadline:
            return
        remaining = self._read_deadline - self.loop.time()
        if self.flow.read_paused:
            self._expect_data_within(self.site.read_timeout)
        elif remaining > 0.002:
            self._expect_data_within(remaining)
        elif self._incoming is not None:
            part = "headers" if self._in_head else "body"
            message = (
                f"gave up waiting for the request's {part} after {self.site.read_timeout:g} s "
                "(--http-header-timeout-secs)"
            )
            self._refuse(HttpError(message, 408))
            self._advance()
            self.shutdown()
        elif self.current is None and not self._waiting:
            self.close()

    def _watch_reader(self, unsent_before: int) -> None:
        """Drops a client that reads nothing for too long, and with it the response it holds."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        elif self.site.write_timeout:
            timeout = self.site.write_timeout
            self._write_timer = self.loop.call_later(timeout, self._watch_reader, unsent)
