"""Opens the gRPC port on one of the two transports, and closes it in good order."""

import argparse
import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.access import Access, warn_of_open_uploads
from tritoncore_frontends.grpc import queue_transport
from tritoncore_frontends.grpc.aio_transport import AioTransport
from tritoncore_frontends.grpc.calls import Transport, logger
from tritoncore_frontends.grpc.flags import channel_options
from tritoncore_frontends.grpc.service import Service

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

    address = f"{host}:{options.grpc_port}"
    credentials = _credentials(options)
    if problem := _try_binding(host, options.grpc_port, options.reuse_grpc_port):
        raise _cannot_listen(address, problem)
    transport: Transport = _transport_type(options.grpc_transport)(
        Service(engine, options, access).route, address, channel_options(options), credentials
    )
    if not transport.port:
        raise _cannot_listen(address, "grpcio could not open it")
    await transport.start()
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


def _try_binding(host: str, port: int, shared: bool) -> str:
    """Why the address cannot be used, if so. grpcio would print that in its own words and form."""
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if shared:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            probe.bind(address)
    except OSError as error:
        return error.strerror or str(error)
    return ""


def _cannot_listen(address: str, problem: str) -> ServingError:
    return ServingError(
        f"cannot listen for gRPC on {address}: {problem}; change --grpc-port or --grpc-address",
        Code.UNAVAILABLE,
    )


def _transport_type(choice: str) -> type[queue_transport.QueueTransport] | type[AioTransport]:
    if choice == "aio":
        return AioTransport
    if not (misfit := queue_transport.misfit()):
        return queue_transport.QueueTransport
    reason = f"the fast gRPC transport does not fit grpcio {grpc.__version__} ({misfit})"
    if choice == "queue":
        raise ServingError(f"{reason}; use --grpc-transport=aio", Code.UNSUPPORTED)
    logger.warning("%s; using the slower grpc.aio", reason)
    return AioTransport


def _credentials(options: argparse.Namespace) -> grpc.ServerCredentials | None:
    mutual = options.grpc_use_ssl_mutual
    if not (options.grpc_use_ssl or mutual):
        if options.grpc_server_cert or options.grpc_server_key or options.grpc_root_cert:
            logger.warning("gRPC is not encrypted: its certificate flags need --grpc-use-ssl")
        return None
    if options.grpc_root_cert and not mutual:
        logger.warning("--grpc-root-cert has no effect without --grpc-use-ssl-mutual")
    certificate = _read_pem("--grpc-server-cert", options.grpc_server_cert)
    key = _read_pem("--grpc-server-key", options.grpc_server_key)
    roots = _read_pem("--grpc-root-cert", options.grpc_root_cert) if mutual else None

    # grpcio reports a bad certificate only as a port that it could not open.
    probe = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        problem = "--grpc-server-cert and --grpc-server-key are not a certificate and its own key"
        probe.load_cert_chain(options.grpc_server_cert, options.grpc_server_key, password="")
        if mutual:
            problem = "--grpc-root-cert holds no certificate"
            probe.load_verify_locations(options.grpc_root_cert)
    except ssl.SSLError as error:
        raise invalid(f"{problem}, in unencrypted PEM form ({error})") from None
    return grpc.ssl_server_credentials([(key, certificate)], roots, require_client_auth=mutual)


def _read_pem(flag: str, path: str) -> bytes:
    if not path:
        raise invalid(f"gRPC over TLS needs {flag}")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise invalid(f"cannot read {flag} {path!r}: {error.strerror}") from None
