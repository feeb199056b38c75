"""Memos for clients that send one form of request over and over, with only the tensors changed.

Each is keyed by the very bytes that were parsed and checked, so a hit skips no check: it gives
the answer that the same bytes got before.
"""

from tritoncore.messages import InferRequest
from tritoncore_frontends.http.decoding import Decoded, decode_json
from tritoncore_frontends.http.exchange import Exchange
from tritoncore_frontends.limits import Limits

_MAX_TEXT_SIZE = 2048
_MAX_ENTRIES = 256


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


class KnownLayouts:
    """The JSON that came before binary tensors, when it held no more than their layout."""

    def __init__(self, max_depth: int, limits: Limits) -> None:
        self._max_depth = max_depth
        self._limits = limits
        self._known: dict[bytes, Decoded] = {}

    def decode(self, text: bytes) -> Decoded:
        known = self._known.get(text)
        if known is None:
            known = decode_json(text, self._max_depth, self._limits)
            request = known.request
            if request.id or request.inputs or len(text) > _MAX_TEXT_SIZE:
                return known
            if request != InferRequest("", {}, outputs=request.outputs):
                return known
            if len(self._known) >= _MAX_ENTRIES:
                self._known.clear()
            self._known[text] = known
        # The engine takes the request over. The rest is only read.
        return Decoded(
            InferRequest("", {}, outputs=known.request.outputs),
            known.binary_inputs,
            known.shared_inputs,
            known.output_parameters,
            known.binary_output,
        )
