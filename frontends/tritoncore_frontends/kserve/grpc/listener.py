"""Opens the gRPC port on either transport, and closes it in good order."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tritoncore.api import Code, ServerApi, ServingError
from tritoncore_frontends.common.access import Access, warn_of_one_sided_keys, warn_of_open_uploads
from tritoncore_frontends.common.listening import address_text, listening_sockets
from tritoncore_frontends.common.tls import tls_context
from tritoncore_frontends.http2.calls import Router, Transport
from tritoncore_frontends.http2.port import Port
from tritoncore_frontends.http2.transport import DirectTransport
from tritoncore_frontends.kserve.grpc.inference import Inference
from tritoncore_frontends.kserve.grpc.service import Service
from tritoncore_frontends.kserve.grpc.wire import leading_texts


@asynccontextmanager
async def listen(server: ServerApi, options: argparse.Namespace) -> AsyncIterator[str]:
    host, port = options.grpc_address, options.grpc_port
    access = Access(
        options.grpc_restricted_protocol, "triton-grpc-protocol-", keys=options.api_key_file
    )
    if access.keys:
        access.keys.report_to(server)
    if options.allow_http:
        warn_of_one_sided_keys(options.http_restricted_api, options.grpc_restricted_protocol)
    if not options.grpc_use_ssl_mutual:
        warn_of_open_uploads(server.settings, access, host, "--grpc-restricted-protocol")
    inference = Inference(server, options, access.secret_headers)
    service = Service(server, inference, access)
    transport = _transport(
        server, service.route_with_keys if access.keys else service.route, options
    )
    try:
        listeners = listening_sockets(host, port, options.reuse_grpc_port)
        port = listeners[0].getsockname()[1]
        await transport.start(listeners)
    except OSError as error:
        raise ServingError(
            f"cannot listen for gRPC on {address_text(host, port)}: {error.strerror or error}; "
            "change --grpc-port or --grpc-address",
            Code.UNAVAILABLE,
        ) from None
    server.before_refusing(transport.send_away)
    try:
        yield address_text(host, port)
    finally:
        inference.stopping.set_result(None)
        await transport.stop(server.settings.exit_timeout_secs)
        inference.offload.close()


def _transport(server: ServerApi, route: Router, options: argparse.Namespace) -> Transport:
    tls = tls_context(options, "grpc")
    if options.grpc_transport in ("aio", "queue"):
        # Importing grpcio takes time and memory.
        from tritoncore_frontends.kserve.grpc.aio import AioTransport

        return AioTransport(route, options)

    def memory(opening: memoryview, size: int) -> memoryview:
        # An inference request starts with its model's name and version.
        model, version, _ = leading_texts(opening)
        return server.request_memory(model, version, size)

    patience = server.settings.stalled_reader_timeout_secs
    return DirectTransport(Port(route, options, server, patience, memory=memory), tls)
