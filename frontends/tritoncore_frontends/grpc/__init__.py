"""KServe v2 over gRPC, with Triton's extensions.

A request passes through a transport, `service`, `inference` or `infer_stream`, and `decoding`;
its response through `encoding`.
"""

import argparse
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

from tritoncore_frontends.grpc.flags import add_arguments

if TYPE_CHECKING:
    from tritoncore.engine import Engine

__all__ = ["add_arguments", "serve"]


def serve(engine: "Engine", options: argparse.Namespace) -> AbstractAsyncContextManager[str | None]:
    """Listens while the context is open, and yields the address; None if gRPC is turned off."""
    if not options.allow_grpc:
        return nullcontext()
    # Loading the schema takes time and memory that a server without gRPC need not spend.
    from tritoncore_frontends.grpc.listener import listen

    return listen(engine, options)
