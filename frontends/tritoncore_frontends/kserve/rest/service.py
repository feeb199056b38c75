"""Puts the REST API together, and serves it."""

import argparse
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import cast

from tritoncore.api import Route, ServerApi, ServingError
from tritoncore.plugins import Plugins
from tritoncore_frontends.common.access import warn_of_open_uploads
from tritoncore_frontends.common.tls import tls_context
from tritoncore_frontends.http.asgi_routes import run_app
from tritoncore_frontends.http.exchange import Endpoint
from tritoncore_frontends.http.listener import listen, serve_directly
from tritoncore_frontends.http.port import Port
from tritoncore_frontends.kserve.rest.context import Context
from tritoncore_frontends.kserve.rest.control import MODEL_PATHS, Control
from tritoncore_frontends.kserve.rest.generate import generate, generate_stream
from tritoncore_frontends.kserve.rest.inference import allocate_body, infer

_ROUTES = Plugins("tritoncore.routes", "route plugin")


@asynccontextmanager
async def run_service(server: ServerApi, options: argparse.Namespace) -> AsyncIterator[str]:
    tls = tls_context(options, "http")
    context, port = assemble(server, options)
    host = options.http_address
    if not options.http_use_ssl_mutual:
        warn_of_open_uploads(server.settings, context.access, host, "--http-restricted-api")
    sockets, address = listen(host, options.http_port, "--http-port", options.reuse_http_port)
    if options.http_transport == "uvicorn":
        from tritoncore_frontends.http.uvicorn_transport import serve_with_uvicorn

        serving = serve_with_uvicorn(port, sockets, options)
    else:
        serving = serve_directly(port, sockets, tls)
    with closing(context.offload):
        async with serving:
            yield address


def assemble(server: ServerApi, options: argparse.Namespace) -> tuple[Context, Port]:
    added = list(_plugins_endpoints(server))
    context = Context(server, options, [endpoint.api for endpoint in added])
    endpoints = [*_inference_endpoints(context), *Control(context).endpoints(), *added]
    return context, Port(server, endpoints, context.access, options)


def _inference_endpoints(context: Context) -> Iterator[Endpoint]:
    for model in MODEL_PATHS:
        for handler in (infer, generate, generate_stream):
            yield Endpoint(
                "inference",
                ["POST"],
                f"{model}/{handler.__name__}",
                partial(handler, context),
                allocate=partial(allocate_body, context.server) if handler is infer else None,
                on_unread=context.count_refusal,
            )


def _plugins_endpoints(server: ServerApi) -> Iterator[Endpoint]:
    for name in _ROUTES.names():
        make_routes = cast("Callable[[ServerApi], Iterable[Route]]", _ROUTES.load(name))
        try:
            for route in make_routes(server):
                methods = [method.upper() for method in route.methods]
                handler, describe = partial(run_app, route.app), route.describe_error
                yield Endpoint(route.api, methods, route.path, handler, describe_error=describe)
        except Exception as error:
            raise ServingError(
                f"{_ROUTES.describe(name)} failed: {type(error).__name__}: {error}"
            ) from error
