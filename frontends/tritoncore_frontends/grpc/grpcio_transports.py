"""Opens one of the two transports that run on grpcio. Nothing else leads to importing it."""

import argparse
import socket

import grpc

from tritoncore_frontends.grpc import queue_transport
from tritoncore_frontends.grpc.aio_transport import AioTransport
from tritoncore_frontends.grpc.calls import Router, Transport, logger
from tritoncore_frontends.grpc.flags import channel_options
from tritoncore_frontends.grpc.tls import read_pems


def open_transport(route: Router, options: argparse.Namespace, host: str, tls: bool) -> Transport:
    """Raises OSError if the address cannot be used."""
    credentials = None
    if tls:
        certificate, key, roots = read_pems(options)
        credentials = grpc.ssl_server_credentials([(key, certificate)], roots, roots is not None)
    _try_binding(host, options.grpc_port, options.reuse_grpc_port)
    transport: Transport = transport_type(options.grpc_transport)(
        route, f"{host}:{options.grpc_port}", channel_options(options), credentials
    )
    if not transport.port:
        raise OSError("grpcio could not open it")
    return transport


def transport_type(choice: str) -> type[queue_transport.QueueTransport] | type[AioTransport]:
    if choice == "aio":
        return AioTransport
    if misfit := queue_transport.misfit():
        logger.warning(
            "the queue transport does not fit grpcio %s (%s); using the slower grpc.aio",
            grpc.__version__,
            misfit,
        )
        return AioTransport
    return queue_transport.QueueTransport


def _try_binding(host: str, port: int, shared: bool) -> None:
    """grpcio would print the failure in its own words and form, and keep the cause from us."""
    family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        probe.bind(address)
