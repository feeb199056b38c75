"""The REST API as an ASGI app, for a program that embeds the server and has a web server."""

import argparse
from typing import TYPE_CHECKING, Any, NoReturn

from tritoncore.api import AsgiApp
from tritoncore.errors import invalid
from tritoncore_frontends.http.asgi_app import serve_request
from tritoncore_frontends.http.flags import add_request_flags
from tritoncore_frontends.kserve.rest.service import assemble

if TYPE_CHECKING:
    from tritoncore import Server
    from tritoncore_frontends.http.port import Port

__all__ = ["rest_app"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise invalid(message)


def rest_app(server: "Server", *flags: str) -> AsgiApp:
    """It can be made, and mounted, before the server runs.

    `flags` are those of `tritoncore serve` that are about requests, such as
    `--http-max-input-size=1000000`.
    """
    parser = _Parser(allow_abbrev=False, add_help=False)
    add_request_flags(parser, parser)
    options, unknown = parser.parse_known_args(flags)
    if unknown:
        raise invalid(f"{unknown[0].partition('=')[0]} is not a flag that a mounted app can follow")
    port: Port | None = None

    async def app(scope: Any, receive: Any, send: Any) -> None:
        nonlocal port
        if scope["type"] != "http":
            # As ASGI asks, so that a server goes on without lifespan events.
            raise ValueError(f"only HTTP requests are served here, not {scope['type']}")
        if port is None or port.server is not server.api:
            _, port = assemble(server.api, options)
        await serve_request(port, scope, receive, send)

    return app
