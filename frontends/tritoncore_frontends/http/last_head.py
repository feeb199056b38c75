"""Spares the parser for a client that sends the same request line and headers over and over.

The memo is the very bytes that were parsed and checked, so a hit skips no check.
"""

from tritoncore_frontends.http.exchange import Exchange

_MAX_TEXT_SIZE = 2048


class LastHead:
    """The request line and headers that one connection sent last."""

    __slots__ = ("_head", "_headers", "_size", "_target")

    def __init__(self) -> None:
        self._size = -1

    def remember(self, data: bytes, exchange: Exchange) -> None:
        """`data` is a read that began with the exchange's request, and held no other."""
        target, headers = exchange.target, exchange.headers
        # A key is only ever compared in constant time.
        if target.restricted or not target.is_inference or b"content-length" not in headers:
            return
        head_size = data.find(b"\r\n\r\n", 0, _MAX_TEXT_SIZE) + 4
        is_whole = head_size > 4 and head_size + len(exchange.body) == len(data)
        if is_whole and data.startswith(b"POST") and exchange.keep_alive:
            self._head, self._size = data[:head_size], len(data)
            self._target, self._headers = target, headers

    def matches(self, data: bytes) -> bool:
        return len(data) == self._size and data.startswith(self._head)

    def fill(self, exchange: Exchange, data: bytes) -> Exchange:
        exchange.method = b"POST"
        exchange.keep_alive = True
        exchange.target = self._target
        exchange.headers = self._headers
        exchange.body = data[len(self._head) :]
        return exchange
