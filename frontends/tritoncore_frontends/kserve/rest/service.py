"""Puts the REST API together, and serves it."""

import argparse
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, closing
from functools import cache, partial
from typing import Any, cast

from tritoncore.api import Route, ServerApi, ServingError
from tritoncore.plugins import Plugins
from tritoncore_frontends.common.access import warn_of_open_uploads
from tritoncore_frontends.common.offload import BLOCKING
from tritoncore_frontends.common.tls import tls_context
from tritoncore_frontends.http import openapi
from tritoncore_frontends.http.asgi_routes import run_app
from tritoncore_frontends.http.exchange import JSON_TYPE, About, Endpoint, Exchange, as_json
from tritoncore_frontends.http.listener import listen, serve_directly
from tritoncore_frontends.http.port import Port
from tritoncore_frontends.kserve.rest import answers, files
from tritoncore_frontends.kserve.rest.context import Context
from tritoncore_frontends.kserve.rest.control import MODEL_PATHS, Control
from tritoncore_frontends.kserve.rest.decoding import Body
from tritoncore_frontends.kserve.rest.generate import generate, generate_stream
from tritoncore_frontends.kserve.rest.inference import allocate_body, infer
from tritoncore_frontends.status import Page

_ROUTES = Plugins("tritoncore.routes", "route plugin")
_FIELDS = {"application/json": dict[str, Any]}
_ABOUT = {
    "infer": About(
        "Run a model on tensors, or on a file",
        {
            "application/json": Body[list[Any] | None],
            "multipart/form-data": files.FileForm,
            "application/octet-stream": bytes,
        },
        {"application/json": answers.InferAnswer},
    ),
    "generate": About(
        "Run a model on plain fields", _FIELDS, {"application/json": answers.GenerateAnswer}
    ),
    "generate_stream": About("Stream a model's responses", _FIELDS, {"text/event-stream": str}),
}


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
    # After the plugins' routes, which may want `/` for themselves.
    if options.allow_http_page:
        endpoints += Page(server, context.access, context.offload).endpoints()
    endpoints.append(_openapi_endpoint(context, endpoints.copy()))
    return context, Port(server, endpoints, context.access, options)


def _openapi_endpoint(context: Context, endpoints: list[Endpoint]) -> Endpoint:
    @cache
    def text() -> bytes:
        version = context.server.control.server_metadata()["version"]
        return as_json(openapi.document(endpoints, version, bool(context.access.keys)))

    async def answer(exchange: Exchange) -> None:
        exchange.respond(200, JSON_TYPE, [await context.offload.run(BLOCKING, text)])

    return Endpoint("metadata", ["GET"], "/openapi.json", lambda asked: asked.run(answer(asked)))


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
                about=_ABOUT[handler.__name__],
            )


def _plugins_endpoints(server: ServerApi) -> Iterator[Endpoint]:
    for name in _ROUTES.names():
        make_routes = cast("Callable[[ServerApi], Iterable[Route]]", _ROUTES.load(name))
        try:
            for route in make_routes(server):
                methods = [method.upper() for method in route.methods]
                handler, describe = partial(run_app, route.app), route.describe_error
                about = About(
                    route.summary,
                    {route.body_media_type: route.body} if route.body else {},
                    {"application/json": route.answer} if route.answer else {},
                    getattr(route.app, "openapi", None),
                )
                yield Endpoint(
                    route.api, methods, route.path, handler, describe_error=describe, about=about
                )
        except Exception as error:
            raise ServingError(
                f"{_ROUTES.describe(name)} failed: {type(error).__name__}: {error}"
            ) from error
