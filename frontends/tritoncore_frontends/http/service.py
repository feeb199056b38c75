"""Puts the HTTP frontend together."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TYPE_CHECKING

from tritoncore_frontends.common.access import warn_of_open_uploads
from tritoncore_frontends.http.context import Context
from tritoncore_frontends.http.control import MODEL_PATHS, Control
from tritoncore_frontends.http.generate import generate, generate_stream
from tritoncore_frontends.http.inference import infer
from tritoncore_frontends.http.routing import Endpoint, Router
from tritoncore_frontends.http.site import Site
from tritoncore_frontends.http.tls import tls_context

if TYPE_CHECKING:
    from tritoncore.engine import Engine


@asynccontextmanager
async def run_service(engine: "Engine", options: argparse.Namespace) -> AsyncIterator[str]:
    tls = tls_context(options)
    context = Context(engine, options)
    endpoints = [
        Endpoint("inference", "POST", f"{model}/{handler.__name__}", partial(handler, context))
        for handler in (infer, generate, generate_stream)
        for model in MODEL_PATHS
    ]
    endpoints += Control(context).endpoints()
    origins = options.http_allowed_origin or ()
    site = Site(
        engine,
        Router(endpoints, context.access, origins, engine.count_refusal),
        max_body_size=options.http_max_input_size,
        max_header_size=options.http_max_header_size,
        read_timeout=options.http_header_timeout_secs,
    )
    host, port = options.http_address, options.http_port
    if not options.http_use_ssl_mutual:
        warn_of_open_uploads(engine.settings, context.access, host, "--http-restricted-api")
    listening = site.listen(host, port, "--http-port", tls=tls, reuse_port=options.reuse_http_port)
    with closing(context.offload):
        async with listening as address:
            yield address
