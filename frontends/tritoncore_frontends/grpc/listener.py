"""Opens the gRPC port on one of the three transports, and closes it in good order."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from tritoncore.errors import Code, ServingError
from tritoncore_frontends.common.access import Access, warn_of_open_uploads
from tritoncore_frontends.grpc.calls import Transport
from tritoncore_frontends.grpc.direct.transport import DirectTransport
from tritoncore_frontends.grpc.service import Service
from tritoncore_frontends.grpc.tls import tls_context
from tritoncore_frontends.grpc.wire import leading_texts

if TYPE_CHECKING:
    from tritoncore.engine import Engine

# By the time the port closes, every request has ended. These only bound the last writes.
_FLUSH_SECS = 1.0
_GOODBYE_SECS = 0.2


@asynccontextmanager
async def listen(engine: "Engine", options: argparse.Namespace) -> AsyncIterator[str]:
    host = options.grpc_address
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    access = Access(options.grpc_restricted_protocol, "triton-grpc-protocol-")
    if not options.grpc_use_ssl_mutual:
        warn_of_open_uploads(engine.settings, access, host, "--grpc-restricted-protocol")

    def memory(opening: memoryview, size: int) -> memoryview:
        # An inference request starts with its model's name and version.
        return engine.request_memory(*leading_texts(opening), size)

    route, tls = Service(engine, options, access).route, tls_context(options)
    transport: Transport
    try:
        if options.grpc_transport in ("auto", "direct"):
            patience = engine.settings.stalled_reader_timeout_secs
            transport = DirectTransport(
                route, options, engine, write_timeout=patience, tls=tls, memory=memory
            )
        else:
            # Importing grpcio takes time and memory.
            from tritoncore_frontends.grpc.grpcio_transports import open_transport

            transport = open_transport(route, options, host, tls is not None)
        await transport.start()
    except OSError as error:
        raise ServingError(
            f"cannot listen for gRPC on {host}:{options.grpc_port}: {error.strerror or error}; "
            "change --grpc-port or --grpc-address",
            Code.UNAVAILABLE,
        ) from None
    try:
        yield f"{host}:{transport.port}"
    finally:
        await _close(transport)


async def _close(transport: Transport) -> None:
    for session in list(transport.sessions):
        session.on_shutdown()
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _FLUSH_SECS
    while transport.busy and loop.time() < deadline:
        await asyncio.sleep(0.005)
    await transport.stop(_GOODBYE_SECS)
