"""A port's certificate flags, checked so that a mistake names its flag."""

import argparse
import logging
import ssl
from pathlib import Path
from typing import Literal, NoReturn

from tritoncore.errors import invalid

logger = logging.getLogger("tritoncore.frontends")


def tls_context(
    options: argparse.Namespace, port: Literal["http", "grpc"]
) -> ssl.SSLContext | None:
    def given(flag: str) -> str:
        value: str = getattr(options, f"{port}_{flag}".replace("-", "_"))
        return value

    mutual = given("use-ssl-mutual")
    needed = ["server-cert", "server-key"] if mutual or given("use-ssl") else []
    needed += ["root-cert"] if mutual else []
    for flag in ("server-cert", "server-key", "root-cert"):
        if flag in needed:
            _check_file(f"--{port}-{flag}", given(flag))
        elif given(flag):
            switch = "use-ssl-mutual" if flag == "root-cert" else "use-ssl"
            problem = f"--{port}-{flag} has no effect without --{port}-{switch}"
            # Whoever named a file expects the port to be safe. But Triton starts with gRPC's.
            if port == "http":
                raise invalid(problem)
            logger.warning("%s", problem)
    if not needed:
        return None

    def refuse_password() -> NoReturn:
        # OpenSSL would wait at the terminal for one.
        raise invalid(f"--{port}-server-key is protected by a password; give a key without one")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["h2" if port == "grpc" else "http/1.1"])
    if port == "grpc":
        # HTTP/2 forbids other ciphers, and renegotiation.
        context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
        context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        problem = (
            f"--{port}-server-cert and --{port}-server-key are not a certificate and its own key"
        )
        context.load_cert_chain(given("server-cert"), given("server-key"), refuse_password)
        if mutual:
            problem = f"--{port}-root-cert holds no certificate"
            context.load_verify_locations(given("root-cert"))
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise invalid(f"{problem}, in PEM form ({error})") from None
    return context


def _check_file(flag: str, path: str) -> None:
    if not path:
        raise invalid(f"TLS needs {flag}")
    try:
        Path(path).open("rb").close()
    except OSError as error:
        raise invalid(f"cannot read {flag} {path!r}: {error.strerror}") from None
