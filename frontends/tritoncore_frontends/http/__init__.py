"""KServe v2 and Triton's extensions over HTTP.

A request's path: `reader` reads it, `routing` admits it, and `inference` takes it through
`decoding`, the engine and `encoding`. Every route that is not inference goes to Starlette.
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from tritoncore_frontends.http.options import add_arguments

if TYPE_CHECKING:
    from tritoncore.engine import Engine

__all__ = ["add_arguments", "serve"]


@asynccontextmanager
async def serve(engine: "Engine", options: argparse.Namespace) -> AsyncIterator[str | None]:
    if not options.allow_http:
        yield None
        return
    from tritoncore_frontends.http.service import run_service

    async with run_service(engine, options) as address:
        yield address
