"""The metrics port, which serves Prometheus's text format at /metrics."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from tritoncore.api import ServerApi
from tritoncore.flags import integer

_CONTENT_TYPE = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"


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
async def serve(server: ServerApi, options: argparse.Namespace) -> AsyncIterator[str | None]:
    if not server.settings.allow_metrics:
        yield None
        return
    from tritoncore_frontends.common.access import Access
    from tritoncore_frontends.common.offload import BLOCKING, Offload
    from tritoncore_frontends.http.content_coding import respond_compressed
    from tritoncore_frontends.http.exchange import Endpoint, Exchange
    from tritoncore_frontends.http.listener import listen, serve_directly
    from tritoncore_frontends.http.port import Port

    # One thread of its own: scrapes neither wait behind model loads nor gang up on the GIL.
    offload = Offload(1)

    async def scrape(exchange: Exchange) -> None:
        page = await offload.run(BLOCKING, server.control.metrics_page)
        await respond_compressed(exchange, offload, _CONTENT_TYPE, [page])

    endpoints = [
        Endpoint("metrics", ["GET"], path, lambda exchange: exchange.run(scrape(exchange)))
        for path in ("/metrics", "/metrics/")
    ]
    host = options.metrics_address or options.http_address
    sockets, address = listen(host, options.metrics_port, "--metrics-port")
    with closing(offload):
        async with serve_directly(Port(server, endpoints, Access(()), options), sockets):
            yield address
