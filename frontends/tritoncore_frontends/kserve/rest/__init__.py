"""KServe v2 and Triton's extensions over HTTP, and the routes that plugins add.

An infer request's path: `inference` takes it through `decoding`, the server and `encoding`.
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tritoncore.api import ServerApi
from tritoncore_frontends.http.flags import add_arguments

__all__ = ["add_arguments", "serve"]


@asynccontextmanager
async def serve(server: ServerApi, options: argparse.Namespace) -> AsyncIterator[str | None]:
    if not options.allow_http:
        yield None
        return
    from tritoncore_frontends.kserve.rest.service import run_service

    async with run_service(server, options) as address:
        yield address
