"""Lets any ASGI app answer an exchange."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from tritoncore.api import AsgiApp
from tritoncore_frontends.http.exchange import Exchange

_PIECE_BYTES = 1 << 20
_HEADER_LINE = re.compile(rb"[\w!#$%&'*+.^`|~-]+: [^\0\r\n]*")
# The transport sets these.
_HOP_BY_HOP = (b"connection", b"transfer-encoding", b"date")


def run_app(app: AsgiApp, exchange: Exchange) -> None:
    """As under any ASGI server, a client's leaving is a message, and does not cancel the app."""
    exchange.run_to_end(_Cycle(exchange).run(app))


class _Cycle:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._unreceived: memoryview | None = memoryview(exchange.body)
        self._start: tuple[int, bytes] | None = None
        self._unsent: int | None = None
        """What is left of the Content-Length that the app gave."""
        self._over = asyncio.Event()
        exchange.on_disconnect = self._over.set

    async def run(self, app: AsgiApp) -> None:
        exchange, target = self._exchange, self._exchange.target
        raw_path, _, query = exchange.url.partition(b"?")
        scope = exchange.connection_scope()
        scope |= {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "method": exchange.method.decode(),
            "path": scope["root_path"] + target.path,
            "raw_path": raw_path,
            "path_params": dict(target.params),
            "query_string": query,
            "headers": [(name.lower(), value.strip()) for name, value in exchange.fields],
        }
        try:
            await app(scope, self._receive, self._send)
        finally:
            self._over.set()
        if exchange.is_open:
            raise RuntimeError(f"the route {target.endpoint.path} ended before its response did")

    async def _receive(self) -> dict[str, Any]:
        rest = self._unreceived
        if rest is None:
            await self._over.wait()
            return {"type": "http.disconnect"}
        more = len(rest) > _PIECE_BYTES
        self._unreceived = rest[_PIECE_BYTES:] if more else None
        if more:
            await asyncio.sleep(0)
        return {"type": "http.request", "body": bytes(rest[:_PIECE_BYTES]), "more_body": more}

    async def _send(self, message: Mapping[str, Any]) -> None:
        exchange, kind = self._exchange, message["type"]
        if kind != ("http.response.body" if self._start else "http.response.start"):
            raise RuntimeError(f"a route sent the ASGI message {kind!r} out of turn")
        if self._start is None:
            # Kept back until the body begins, so that a failure can still have its own status.
            self._start = message["status"], self._header_lines(message)
            return
        body, more = message.get("body", b""), message.get("more_body", False)
        if self._unsent is not None and exchange.method != b"HEAD" and self._start[0] != 304:
            self._unsent -= len(body)
            if self._unsent < 0 or (self._unsent and not more):
                raise RuntimeError("a route's response does not match its Content-Length")
        if not exchange.started:
            exchange.begin(*self._start)
        await exchange.send(body)
        if more:
            await asyncio.sleep(0)  # An app that never waits must not keep the loop.
        else:
            exchange.end()
            self._over.set()

    def _header_lines(self, message: Mapping[str, Any]) -> bytes:
        lines, ours = [], [*_HOP_BY_HOP]
        if b"Allow-Origin" in self._exchange.cors_headers:
            ours.append(b"access-control-allow-origin")  # A browser refuses a second one.
        for name, value in message.get("headers", ()):
            line = b"%b: %b" % (name, value)
            if not _HEADER_LINE.fullmatch(line):
                raise RuntimeError(f"a route gave a header that HTTP cannot carry: {name!r:.80}")
            if name.lower() == b"content-length":
                self._unsent = int(value)
            if name.lower() not in ours:
                lines.append(line + b"\r\n")
        return b"".join(lines)
