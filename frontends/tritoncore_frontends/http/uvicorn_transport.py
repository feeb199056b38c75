"""Serves a port with stock uvicorn, on the server's loop."""

import argparse
import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import uvicorn

from tritoncore_frontends.common.listening import BACKLOG
from tritoncore_frontends.http.asgi_app import serve_request
from tritoncore_frontends.http.port import Port

# Longer than the ten minutes for which cloud balancers keep an idle connection.
_KEEP_ALIVE_SECS = 620


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are the inference server's, which drains its models before its ports.


@asynccontextmanager
async def serve_with_uvicorn(
    port: Port, sockets: list[socket.socket], options: argparse.Namespace
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        partial(serve_request, port),
        interface="asgi3",
        lifespan="off",
        ws="none",
        # Its other parser takes headers of any size.
        http="h11",
        h11_max_incomplete_event_size=port.max_header_size,
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECS,
        timeout_graceful_shutdown=int(port.server.settings.exit_timeout_secs),
        ssl_certfile=options.http_server_cert,
        ssl_keyfile=options.http_server_key,
        ssl_ca_certs=options.http_root_cert,
        ssl_cert_reqs=ssl.CERT_REQUIRED if options.http_use_ssl_mutual else ssl.CERT_NONE,
    )
    config.load()
    server = _Server(config)

    async def send_away(secs: float) -> None:
        port.is_leaving = True
        await asyncio.sleep(secs)
        for connection in list(server.server_state.connections):
            connection.shutdown()

    port.server.before_refusing(send_away)
    serving = asyncio.create_task(server.serve(sockets))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
