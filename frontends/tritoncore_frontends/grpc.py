"""The gRPC frontend's entry point. The service is in `kserve.grpc`, and HTTP/2 in `http2`."""

import argparse
from contextlib import AbstractAsyncContextManager, nullcontext

from tritoncore.api import ServerApi
from tritoncore_frontends.kserve.grpc.flags import add_arguments

__all__ = ["add_arguments", "serve"]


def serve(
    engine: ServerApi, options: argparse.Namespace
) -> AbstractAsyncContextManager[str | None]:
    """Listens while the context is open, and yields the address; None if gRPC is turned off."""
    if not options.allow_grpc:
        return nullcontext()
    # Loading the schema takes time and memory that a server without gRPC need not spend.
    from tritoncore_frontends.kserve.grpc.listener import listen

    return listen(engine, options)
