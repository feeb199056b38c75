"""Turns a connection's bytes into whole requests, within the limits.

Every connection reads into its site's one buffer, so nothing here keeps a view of it. The rest of
a large body is read straight into its `Upload`.
"""

from typing import TYPE_CHECKING

import httptools

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.http.exchange import Buffer, Exchange, HttpError
from tritoncore_frontends.http.last_head import MAX_HEAD_SIZE, LastHead
from tritoncore_frontends.http.upload import Upload, content_length, too_large

if TYPE_CHECKING:
    from tritoncore_frontends.http.connection import Connection

_SMALL_BODY = 4096


class Reader:
    """Adds each request to the connection's `waiting` once it is whole."""

    def __init__(self, connection: "Connection") -> None:
        self.incoming: Exchange | None = None
        self.in_head = False
        self.upload: Upload | None = None
        self._connection = connection
        self._site = connection.site
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._last_head: LastHead | None = None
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
            self._accept_if_whole(upload)
        elif self.incoming is None:
            data = self._read_head(count)
        else:
            data = self._site.read_buffer[:count]
        while data:
            data = self._parse(data)
        if self.incoming is not None:
            self._await_rest(self.incoming)

    def stop(self) -> Exchange | None:
        """Gives up the request that was partly read, if there is one."""
        exchange, self.incoming = self.incoming, None
        self.upload = self._parser = None
        self._chunks.clear()
        return exchange

    def _read_head(self, count: int) -> Buffer:
        """For a read that starts with a request. Returns what is left for the parser."""
        memory, buffer, last = self._site.read_memory, self._site.read_buffer, self._last_head
        if last is not None and memory.startswith(last.text, 0, count):
            exchange, start = last.repeat(self._connection), len(last.text)
            end = start + last.body_size
            if count < end:
                self.incoming = exchange
                return self._read_past_parser(exchange, buffer[start:count])
            exchange.body = buffer[start:end].tobytes()
            self._accept(exchange)
            return buffer[end:count] if count > end else b""

        size = memory.find(b"\r\n\r\n", 0, min(count, MAX_HEAD_SIZE)) + 4
        if size < 4 or not memory.startswith(b"POST"):
            return buffer[:count]
        # The head alone, so that it is known to be one, and the parser copies no large body.
        head, data = buffer[:size].tobytes(), buffer[size:count]
        if again := self._parse(head):
            return again + data
        if (begun := self.incoming) is None or self.in_head or self._chunks:
            return data
        body_size = content_length(begun)
        self._last_head = LastHead.of(head, body_size, begun)
        if body_size > max(len(data), _SMALL_BODY):
            return self._read_past_parser(begun, data)
        return data

    def _read_past_parser(self, exchange: Exchange, start: Buffer) -> bytes:
        """A body of known length needs no parsing. `start` is less than all of it."""
        self._begin_upload(exchange).add(start)
        return b""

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
        assert self.incoming is not None
        del self._headers[b"upgrade"]
        self._parser, self._overhead = None, 0
        lines = [b"%b: %b\r\n" % header for header in self._headers.items()]
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (self.incoming.method, self._url, b"".join(lines))

    def _await_rest(self, exchange: Exchange) -> None:
        """The data so far ends within a request."""
        connection, timeout = self._connection, self._site.read_timeout
        if self.in_head:
            self._check_overhead(self._overhead)
            if not connection.read_deadline:
                connection.expect_data_within(timeout)
            return
        connection.expect_data_within(timeout)
        upload = self.upload
        if upload is None:
            if 0 < content_length(exchange) <= _SMALL_BODY and b"expect" not in exchange.headers:
                # Many clients send even the smallest body apart from its headers.
                return
            upload = self._begin_upload(exchange)
        if self._chunks:
            upload.add(b"".join(self._chunks))
            self._chunks.clear()
            self._overhead = 0
        self._check_overhead(self._overhead)

    def _begin_upload(self, exchange: Exchange) -> Upload:
        if exchange.method != b"POST":
            # Routes that need no key must not be able to use up the bytes that may be held.
            raise invalid("only a POST request may have a body")
        upload = self.upload = Upload(exchange, self._site.max_body_size)
        connection = self._connection
        expects = exchange.headers.get(b"expect", b"").strip().lower() == b"100-continue"
        if expects and exchange.is_modern and connection.current is None and not connection.waiting:
            connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return upload

    def _accept_if_whole(self, upload: Upload) -> None:
        if not upload.missing:
            assert self.incoming is not None
            self.incoming.body = upload.body()
            self._accept(self.incoming)
            self._parser = None

    def _check_overhead(self, size: int) -> None:
        if size > self._site.max_header_size:
            raise HttpError(
                "the request's headers are larger than the limit of "
                f"{self._site.max_header_size} bytes (--http-max-header-size)",
                431,
            )

    def _accept(self, exchange: Exchange) -> None:
        self._connection.waiting.append(exchange)
        self._connection.read_deadline = self._overhead = 0
        self.incoming = self.upload = None

    # The parser's events

    def on_message_begin(self) -> None:
        exchange = self.incoming = Exchange(self._connection)
        self._headers = exchange.headers
        self._url = b""
        self.in_head = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        # A chunked body's trailers come after the checks, and must not replace a header.
        if self.in_head:
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        exchange, parser, site = self.incoming, self._parser, self._site
        assert exchange is not None and parser is not None
        self.in_head = False
        self._connection.read_deadline = 0
        if self._overhead > site.max_header_size:
            fields = sum(len(name) + len(value) + 4 for name, value in self._headers.items())
            self._check_overhead(len(self._url) + fields)
            self._overhead = 0
        exchange.method = parser.get_method()
        exchange.is_modern = parser.get_http_version() == "1.1"
        exchange.keep_alive = exchange.is_modern and parser.should_keep_alive()
        site.router.admit(exchange, self._url)

    def on_message_complete(self) -> None:
        exchange, chunks = self.incoming, self._chunks
        assert exchange is not None and self._parser is not None
        if b"upgrade" in exchange.headers and self._parser.should_upgrade():
            return
        if self.upload is not None:
            self.upload.add(b"".join(chunks))
            exchange.body = self.upload.body()
        else:
            exchange.body = b"".join(chunks)
            if len(exchange.body) > self._site.max_body_size:
                raise too_large(self._site.max_body_size)
        chunks.clear()
        self._accept(exchange)
