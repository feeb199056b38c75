"""Turns a connection's bytes into whole requests, within the limits.

Every connection reads into its listener's one buffer, so nothing here keeps a view of it. The rest
of a large body is read straight into its `Upload`.
"""

from typing import TYPE_CHECKING

import httptools

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.http.exchange import Fields, HttpError
from tritoncore_frontends.http.socket_exchange import SocketExchange
from tritoncore_frontends.http.upload import SMALL_BODY, Upload, too_large

if TYPE_CHECKING:
    from tritoncore_frontends.http.connection import Connection


class Reader:
    """Adds each request to the connection's `waiting` once it is whole."""

    def __init__(self, connection: "Connection") -> None:
        self.in_head = False
        self.incoming: SocketExchange | None = None
        """The request whose body is on its way."""
        self.upload: Upload | None = None
        self._connection = connection
        self._port = connection.port
        self._url = b""
        self._fields: Fields = []
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._parser: httptools.HttpRequestParser | None = None
        """Made when it is needed, and dropped when the rest of a request has gone past it."""
        self._overhead = 0
        """Bytes received since the last byte of any body."""

    def read(self, count: int) -> None:
        """Takes the bytes that have just been put where `Connection.get_buffer` said."""
        upload = self.upload
        data: Buffer
        if upload is not None and upload.missing:
            data = upload.advance(count)
            if not upload.missing:
                self._accept(upload.body())
                self._parser = None
        else:
            data = self._connection.read_buffer[:count]
        while data:
            data = self._parse(data)
        if self.incoming is not None:
            self._await_body(self.incoming)
        elif self.in_head:
            self._port.check_header_size(self._overhead)
            if not self._connection.read_deadline:
                self._connection.expect_data_within(self._port.read_timeout)

    def stop(self) -> SocketExchange | None:
        """Gives up the request that was partly read, if its head was."""
        exchange, self.incoming = self.incoming, None
        self.in_head = False
        self.upload = self._parser = None
        self._chunks.clear()
        return exchange

    def _parse(self, data: Buffer) -> bytes:
        """Returns what has to be parsed again."""
        if self._parser is None:
            self._parser = httptools.HttpRequestParser(self)
            self._parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._head_without_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, ServingError):
                raise error.__context__ from None
            raise invalid(f"the request is not valid HTTP/1.1: {error}") from None
        return b""

    def _head_without_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer an upgrade, at which the parser skips the body."""
        exchange = self.stop()
        if exchange is None:
            raise invalid("CONNECT is not supported")
        self._overhead = 0
        start = b"%b %b HTTP/%b" % (exchange.method, exchange.url, exchange.version.encode())
        lines = [b"%b: %b" % each for each in exchange.fields if each[0].lower() != b"upgrade"]
        return b"\r\n".join([start, *lines, b"\r\n"])

    def _await_body(self, exchange: SocketExchange) -> None:
        connection, upload = self._connection, self.upload
        connection.expect_data_within(self._port.read_timeout)
        if upload is None:
            expectation = exchange.headers.get(b"expect", b"")
            if not expectation and 0 < exchange.content_length <= SMALL_BODY:
                return  # Many clients send even the smallest body apart from its headers.
            upload = self.upload = Upload(exchange, self._port.max_body_size)
            is_next = connection.current is None and not connection.waiting
            wants_leave = expectation.strip().lower() == b"100-continue"
            if wants_leave and is_next and exchange.version == "1.1":
                connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._chunks:
            upload.add(b"".join(self._chunks))
            self._chunks.clear()
            self._overhead = 0
        self._port.check_header_size(self._overhead)

    def _accept(self, body: Buffer) -> None:
        exchange, connection = self.incoming, self._connection
        assert exchange is not None
        exchange.body = body
        connection.waiting.append(exchange)
        connection.read_deadline = self._overhead = 0
        self.incoming = self.upload = None

    # The parser's events

    def on_url(self, url: bytes) -> None:
        if self.in_head:
            self._url += url
        else:
            self.in_head, self._url, self._fields = True, url, []

    def on_header(self, name: bytes, value: bytes) -> None:
        # A chunked body's trailers come after the checks, and must not count as headers.
        if self.in_head:
            self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser, port, fields = self._parser, self._port, self._fields
        assert parser is not None
        self.in_head = False
        exchange = self.incoming = SocketExchange(
            self._connection, parser.get_method(), self._url, fields, parser.get_http_version()
        )
        exchange.keep_alive = parser.should_keep_alive()
        if self._overhead > port.max_header_size:
            port.check_header_size(len(self._url) + sum(len(n) + len(v) + 4 for n, v in fields))
            self._overhead = 0
        coding = exchange.headers.get(b"transfer-encoding")
        if coding is not None and coding.strip().lower() != b"chunked":
            raise HttpError("the only Transfer-Encoding that is supported is chunked", 501)
        try:
            port.router.admit(exchange)
        except ServingError as error:
            if coding or exchange.content_length or exchange.method == b"CONNECT":
                raise
            # There is nothing to skip, so the connection can go on.
            exchange.refusal = error.with_traceback(None)

    def on_message_complete(self) -> None:
        assert self.incoming is not None and self._parser is not None
        if b"upgrade" in self.incoming.headers and self._parser.should_upgrade():
            return
        body: Buffer = b"".join(self._chunks)
        self._chunks.clear()
        if self.upload is not None:
            self.upload.add(body)
            body = self.upload.body()
        elif len(body) > self._port.max_body_size:
            raise too_large(self._port.max_body_size)
        self._accept(body)
