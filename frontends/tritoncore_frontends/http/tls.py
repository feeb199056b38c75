"""The TLS settings of the HTTP port."""

import argparse
import ssl
from typing import NoReturn

from tritoncore.errors import invalid


def tls_context(options: argparse.Namespace) -> ssl.SSLContext | None:
    """Files that would go unused are refused: whoever named them expects the port to be safe."""
    chain, key, roots = options.http_server_cert, options.http_server_key, options.http_root_cert
    mutual = options.http_use_ssl_mutual
    if bool(roots) != mutual:
        raise invalid("--http-use-ssl-mutual and --http-root-cert need each other")
    if not (options.http_use_ssl or mutual):
        if chain or key:
            raise invalid("--http-server-cert and --http-server-key need --http-use-ssl")
        return None
    if not (chain and key):
        raise invalid("HTTPS needs --http-server-cert and --http-server-key")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(chain, key, _refuse_password)
    except OSError as error:
        raise invalid(
            f"cannot use --http-server-cert={chain} with --http-server-key={key}: {error}"
        ) from None
    if mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(roots)
        except OSError as error:
            raise invalid(f"cannot use --http-root-cert={roots}: {error}") from None
    return context


def _refuse_password() -> NoReturn:
    # OpenSSL would wait at the terminal for one.
    raise invalid("--http-server-key is protected by a password; give a key without one")
