"""Spares the parser for a client that sends the same request line and headers over and over.

The memo is the very bytes that were parsed and checked, so a hit skips no check.
"""

from typing import TYPE_CHECKING

from tritoncore_frontends.http.exchange import Exchange

if TYPE_CHECKING:
    from tritoncore_frontends.http.connection import Connection

MAX_HEAD_SIZE = 2048


class LastHead:
    """The request line and headers of the last POST on one connection."""

    __slots__ = ("_headers", "_target", "body_size", "text")

    def __init__(self, text: bytes, body_size: int, exchange: Exchange) -> None:
        self.text = text
        self.body_size = body_size
        self._target = exchange.target
        self._headers = exchange.headers

    @classmethod
    def of(cls, text: bytes, body_size: int, exchange: Exchange) -> "LastHead | None":
        """`text` is all that the parser has seen of the exchange's request."""
        target = exchange.target
        # A key is only ever compared in constant time.
        if target.is_inference and not target.restricted and body_size and exchange.keep_alive:
            return cls(text, body_size, exchange)
        return None

    def repeat(self, connection: "Connection") -> Exchange:
        exchange = Exchange(connection)
        exchange.method = b"POST"
        exchange.keep_alive = True
        exchange.target = self._target
        exchange.headers = self._headers
        exchange.repeated_head = self.text
        return exchange
