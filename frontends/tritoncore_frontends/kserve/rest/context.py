"""What the REST routes share."""

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tritoncore.api import InferRequest, ServerApi
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.offload import Offload
from tritoncore_frontends.common.parameters import forward_headers
from tritoncore_frontends.http.content_coding import decompress_body
from tritoncore_frontends.http.exchange import Exchange

Result = TypeVar("Result")

_CONVERSION_GROWTH = 6
"""About how many times its JSON's size a conversion takes, in the server and its child together."""


class Context:
    def __init__(self, server: ServerApi, options: argparse.Namespace, apis: Iterable[str]) -> None:
        self.server = server
        self.access = Access(options.http_restricted_api, apis=apis, keys=options.api_key_file)
        if self.access.keys:
            self.access.keys.report_to(server)
        self.limits = Limits.from_options(options)
        self.max_body_size: int = options.http_max_input_size
        self.max_json_depth: int = options.http_max_json_depth
        self._forwarded: re.Pattern[str] | None = options.http_header_forward_pattern
        width = options.http_thread_count
        affordable = server.settings.max_held_bytes // (_CONVERSION_GROWTH * self.max_body_size)
        self.offload = offload = Offload(width, min(affordable, width) or 1)
        server.add_gauge(
            "tritoncore_json_conversions",
            "Large JSON bodies that are being converted, or wait for that",
            lambda: offload.conversions,
        )

    async def parse(self, read: Callable[..., Result], exchange: Exchange, *rest: Any) -> Result:
        """Calls `read(body, max_json_depth, *rest)`, for a body that is all JSON."""
        await decompress_body(exchange, self.offload, self.max_body_size)
        body = exchange.body
        return await self.offload.convert(len(body), read, body, self.max_json_depth, *rest)

    def address(self, request: InferRequest, exchange: Exchange) -> None:
        """Gives a request what its path and headers say."""
        params, headers = exchange.target.params, exchange.headers
        request.model_name = params["model"]
        request.model_version = params.get("version", "")
        request.nbytes = len(exchange.body)
        if b"traceparent" in headers:
            request.trace_parent = headers[b"traceparent"].decode("latin-1").strip()
            request.trace_state = headers.get(b"tracestate", b"").decode("latin-1").strip()
        if self._forwarded is not None:
            # Triton gives a model the client's spelling. Only lower case can be relied on.
            names = {each for name, _ in exchange.fields for each in (name, name.lower())}
            texts = [
                (n.decode(), headers[n.lower()].strip().decode(errors="replace")) for n in names
            ]
            forward_headers(request, sorted(texts), self._forwarded, self.access.secret_headers)

    def hold_answer(self, exchange: Exchange, size: int) -> None:
        """It counts toward the limit until its client has taken it. One alone always fits."""
        exchange.hold(min(size, self.server.settings.max_held_bytes) - exchange.held_bytes)

    def count_refusal(self, exchange: Exchange) -> None:
        self.server.count_refusal(*model_of(exchange))


def model_of(exchange: Exchange) -> tuple[str, str]:
    """The name and the version in a request's path; empty where it has none."""
    params = exchange.target.params
    return params.get("model", ""), params.get("version", "")
