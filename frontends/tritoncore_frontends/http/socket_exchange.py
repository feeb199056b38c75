"""An exchange on one of our own connections, and how its answer is written in HTTP/1.1."""

import time
from collections.abc import Sequence
from email.utils import formatdate
from functools import lru_cache
from http.client import responses
from typing import TYPE_CHECKING, Any

from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.http.exchange import Exchange, Fields

if TYPE_CHECKING:
    from tritoncore_frontends.http.connection import Connection

# Below this size, copying the parts together is cheaper than a vectored write.
_JOIN_BELOW = 16 << 10
_NO_BODY = (204, 304)


class SocketExchange(Exchange):
    _is_chunked = False
    _has_body = True

    def __init__(
        self, connection: "Connection", method: bytes, url: bytes, fields: Fields, version: str
    ) -> None:
        Exchange.__init__(self, connection.port.server, method, url, fields)
        self._connection = connection
        self.version = version
        self.keep_alive = False

    def respond(self, status: int, headers: bytes, parts: Sequence[Buffer]) -> None:
        if not self.is_open:
            return
        opening, size = self._opening(status), sum(map(len, parts))
        head = b"%b%b%bContent-Length: %d\r\n\r\n" % (opening, self.cors_headers, headers, size)
        connection = self._connection
        if self.method == b"HEAD":
            parts, size = (), 0
        if size < _JOIN_BELOW:
            self.is_open, self.on_disconnect = False, None
            connection.answer_soon(b"".join([head, *parts]))
            return
        if not connection.transport.is_closing():
            connection.transport.writelines([head, *parts])
        connection.finish(self)

    def begin(self, status: int, headers: bytes) -> None:
        self.started = True
        self._has_body = self.method != b"HEAD" and status not in _NO_BODY
        if self._has_body and b"\ncontent-length:" not in b"\n" + headers.lower():
            if self.version == "1.1":
                self._is_chunked = True
                headers += b"Transfer-Encoding: chunked\r\n"
            else:
                self.keep_alive = False
        if self.is_open:
            self._connection.write(
                b"%b%b%b\r\n" % (self._opening(status), self.cors_headers, headers)
            )

    async def send(self, data: bytes) -> None:
        if self.is_open and self._has_body and data:
            self._connection.write(
                b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data
            )
            await self._connection.writable.wait()

    def end(self) -> None:
        if self.is_open:
            if self._is_chunked:
                self._connection.write(b"0\r\n\r\n")
            self._connection.finish(self)

    def abort(self) -> None:
        if self.is_open:
            self._connection.transport.abort()

    def connection_scope(self) -> dict[str, Any]:
        about = self._connection.transport.get_extra_info
        client, server = about("peername"), about("sockname")
        return {
            "http_version": self.version,
            "scheme": "https" if about("sslcontext") else "http",
            "client": client and client[:2],
            "server": server and server[:2],
            "root_path": "",
        }

    def _opening(self, status: int) -> bytes:
        lines = _status_and_date(status, int(time.time()))
        if not self.keep_alive or self._connection.port.is_leaving:
            self.keep_alive = False
            return lines + b"Connection: close\r\n"
        return lines if self.version == "1.1" else lines + b"Connection: keep-alive\r\n"


@lru_cache(16)
def _status_and_date(status: int, now: int) -> bytes:
    date = formatdate(now, usegmt=True)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\nDate: {date}\r\n".encode()
