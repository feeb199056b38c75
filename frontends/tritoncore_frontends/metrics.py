"""The metrics port, which serves Prometheus's text format at /metrics."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from tritoncore.flags import integer

if TYPE_CHECKING:
    from tritoncore.engine import Engine

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Metrics port")
    group.add_argument(
        "--metrics-address",
        metavar="HOST",
        help="The address to serve metrics on (default: that of --http-address).",
    )
    group.add_argument(
        "--metrics-port",
        type=integer(0, 65535),
        default=8002,
        metavar="PORT",
        help="The port to serve metrics on.",
    )


@asynccontextmanager
async def serve(engine: "Engine", options: argparse.Namespace) -> AsyncIterator[str | None]:
    if not engine.settings.allow_metrics:
        yield None
        return
    from starlette.requests import Request
    from starlette.responses import Response

    from tritoncore_frontends.common.access import Access
    from tritoncore_frontends.http.compression import choose_encoding, compress
    from tritoncore_frontends.http.routing import Endpoint, Router
    from tritoncore_frontends.http.site import Site

    def render(accept_encoding: str) -> Response:
        page = engine.metrics.render()
        encoding = choose_encoding(accept_encoding.encode())
        if encoding is None:
            return Response(page, media_type=_CONTENT_TYPE)
        headers = {"Content-Encoding": encoding.decode()}
        return Response(b"".join(compress([page], encoding)), 200, headers, _CONTENT_TYPE)

    async def scrape(request: Request) -> Response:
        accept_encoding = request.headers.get("accept-encoding", "")
        return await asyncio.wrap_future(thread.submit(render, accept_encoding))

    endpoints = [Endpoint("metrics", "GET", path, scrape) for path in ("/metrics", "/metrics/")]
    site = Site(
        engine,
        Router(endpoints, Access(())),
        max_body_size=options.http_max_input_size,
        max_header_size=options.http_max_header_size,
        read_timeout=options.http_header_timeout_secs,
    )
    host = options.metrics_address or options.http_address
    # One thread of its own: scrapes neither wait behind model loads nor gang up on the GIL.
    with ThreadPoolExecutor(1, "metrics") as thread:
        async with site.listen(host, options.metrics_port, "--metrics-port") as address:
            yield address
