"""One request, read in full, and the means to answer it. For the server's loop only."""

import json
import logging
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeAlias

from tritoncore.errors import Code, ServingError, as_serving_error

if TYPE_CHECKING:
    from tritoncore_frontends.http.connection import Connection
    from tritoncore_frontends.http.routing import Target

logger = logging.getLogger("tritoncore.http")

Buffer: TypeAlias = bytes | memoryview

JSON_TYPE = b"Content-Type: application/json\r\n"
_CLOSE = b"Connection: close\r\n"
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
# Triton answers 400 for every other code.
_STATUSES = {
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.TOO_LARGE: 413,
    Code.INTERNAL: 500,
    Code.UNSUPPORTED: 501,
    Code.UNAVAILABLE: 503,
}
# Below this size, copying the parts together is cheaper than a vectored write.
_JOIN_BELOW = 16 << 10


class HttpError(ServingError):
    """A refusal with a status that no `Code` stands for."""

    def __init__(self, message: str, status: int, headers: bytes = b"") -> None:
        super().__init__(message, Code.INVALID_ARGUMENT)
        self.status = status
        self.headers = headers


def status_of(error: ServingError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUSES.get(error.code, 400)


def error_body(error: ServingError) -> bytes:
    # Unlike orjson, this takes any text, even the lone surrogates of an undecodable file name.
    return json.dumps({"error": error.message}, separators=(",", ":")).encode()


def response_head(status: int, headers: bytes, size: int) -> bytes:
    """`headers` are whole lines."""
    return b"%b%bContent-Length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, size)


class Exchange:
    """Answer it once: by `respond`, by `refuse`, or by a stream from `begin` to `end`.

    Answers to a client that has left are dropped.
    """

    __slots__ = (
        "body",
        "connection",
        "headers",
        "held_bytes",
        "is_modern",
        "keep_alive",
        "method",
        "on_disconnect",
        "refusal",
        "repeated_head",
        "started",
        "target",
    )

    target: "Target"

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self.method = b""
        self.headers: dict[bytes, bytes] = {}
        """By lower-case name."""
        self.body: Buffer = b""
        self.held_bytes = 0
        self.is_modern = True
        """HTTP/1.1, as opposed to 1.0."""
        self.keep_alive = False
        self.refusal: ServingError | None = None
        self.on_disconnect: Callable[[], object] | None = None
        self.started = False
        self.repeated_head = b""
        """The request line and headers, if they were those of the request before."""

    def hold(self, count: int) -> None:
        """Counts bytes toward the server's limit until `release`, or the exchange's end."""
        self.connection.site.engine.hold_bytes(count)
        self.held_bytes += count

    def drop_body(self) -> None:
        self.body = b""
        if self.held_bytes:
            self.release()

    def release(self) -> None:
        if self.held_bytes:
            self.connection.site.engine.release_bytes(self.held_bytes)
            self.held_bytes = 0

    def respond(self, status: int, headers: bytes, parts: Sequence[Buffer]) -> None:
        """`headers` are whole lines."""
        if self.connection.current is self:
            size = sum(map(len, parts))
            head = response_head(status, headers if self.keep_alive else headers + _CLOSE, size)
            self.respond_with([head] if self.method == b"HEAD" else [head, *parts], size)

    def respond_with(self, parts: list[Buffer], size: int) -> None:
        """Sends a whole response, head and all. The transport keeps large `parts` until then."""
        connection = self.connection
        transport = connection.transport
        if not transport.is_closing():
            if size < _JOIN_BELOW:
                transport.write(b"".join(parts))
            else:
                transport.writelines(parts)
        connection.finish(self)

    def refuse(self, error: BaseException) -> None:
        if not isinstance(error, ServingError):
            logger.error("an HTTP request failed unexpectedly", exc_info=error)
            error = as_serving_error(error)
        if self.started:
            self.connection.transport.abort()
            return
        headers = error.headers if isinstance(error, HttpError) else b""
        self.respond(status_of(error), JSON_TYPE + headers, (error_body(error),))

    def begin(self, headers: bytes) -> None:
        """Starts a 200 response whose length is not known yet."""
        self.started = True
        if self.is_modern:
            headers += b"Transfer-Encoding: chunked\r\n"
        if not self.keep_alive:
            headers += _CLOSE
        self.connection.write(b"%b%b\r\n" % (_STATUS_LINES[200], headers))

    async def send(self, data: bytes) -> None:
        """Returns once the client has read enough to make room for more."""
        self.connection.write(b"%x\r\n%b\r\n" % (len(data), data) if self.is_modern else data)
        await self.connection.flow.drain()

    def end(self) -> None:
        if self.connection.current is self:
            if self.is_modern:
                self.connection.write(b"0\r\n\r\n")
            self.connection.finish(self)
