"""The gRPC port's certificate flags, checked so that a mistake names its flag."""

import argparse
import ssl
from pathlib import Path

from tritoncore.errors import invalid
from tritoncore_frontends.grpc.calls import logger


def tls_context(options: argparse.Namespace) -> ssl.SSLContext | None:
    mutual = options.grpc_use_ssl_mutual
    if not (options.grpc_use_ssl or mutual):
        if options.grpc_server_cert or options.grpc_server_key or options.grpc_root_cert:
            logger.warning("gRPC is not encrypted: its certificate flags need --grpc-use-ssl")
        return None
    if options.grpc_root_cert and not mutual:
        logger.warning("--grpc-root-cert has no effect without --grpc-use-ssl-mutual")
    read_pems(options)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # HTTP/2 forbids older versions, other ciphers, and renegotiation.
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["h2"])
    try:
        problem = "--grpc-server-cert and --grpc-server-key are not a certificate and its own key"
        context.load_cert_chain(options.grpc_server_cert, options.grpc_server_key, password="")
        if mutual:
            problem = "--grpc-root-cert holds no certificate"
            context.load_verify_locations(options.grpc_root_cert)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise invalid(f"{problem}, in unencrypted PEM form ({error})") from None
    return context


def read_pems(options: argparse.Namespace) -> tuple[bytes, bytes, bytes | None]:
    """The server's certificate, its key, and for mutual TLS the clients' authorities."""
    mutual = options.grpc_use_ssl_mutual
    return (
        _read_pem("--grpc-server-cert", options.grpc_server_cert),
        _read_pem("--grpc-server-key", options.grpc_server_key),
        _read_pem("--grpc-root-cert", options.grpc_root_cert) if mutual else None,
    )


def _read_pem(flag: str, path: str) -> bytes:
    if not path:
        raise invalid(f"gRPC over TLS needs {flag}")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise invalid(f"cannot read {flag} {path!r}: {error.strerror}") from None
