"""The HTTP frontend's flags, and those that every frontend shares."""

import argparse
from functools import partial

from tritoncore.flags import Group, add_switch, integer, number
from tritoncore_frontends.common.access import add_restriction_flags
from tritoncore_frontends.common.keys import add_key_flag
from tritoncore_frontends.common.limits import add_limit_flags
from tritoncore_frontends.common.parameters import header_pattern


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("HTTP")
    add = partial(_add, group)
    add_switch(group, "--allow-http", True, "Listen for HTTP requests.")
    add("--http-address", "HOST", "The address to listen on.", default="0.0.0.0")
    add("--http-port", "PORT", "The port to listen on.", type=integer(0, 65535), default=8000)
    add_switch(
        group, "--reuse-http-port", False, "Share the port with other servers that set this flag."
    )
    add(
        "--http-transport",
        "NAME",
        "direct, the built-in HTTP server, or uvicorn, which is slower.",
        choices=("direct", "uvicorn"),
        default="direct",
    )
    add_switch(group, "--http-use-ssl", False, "Serve HTTPS.")
    add_switch(group, "--http-use-ssl-mutual", False, "Serve HTTPS to clients with a certificate.")
    add("--http-server-cert", "PATH", "The server's certificate chain, in PEM form.")
    add("--http-server-key", "PATH", "The server's private key, in PEM form.")
    add("--http-root-cert", "PATH", "The authorities that sign clients' certificates, in PEM form.")
    add_request_flags(group, parser.add_argument_group("HTTP and gRPC"))


def add_request_flags(group: Group, shared: Group) -> None:
    """Those that hold whoever owns the socket."""
    add = partial(_add, group)
    add(
        "--http-thread-count",
        "N",
        "How many large bodies are compressed or converted at once, beside the event loop.",
        type=integer(1),
        default=4,
    )
    add(
        "--http-max-input-size",
        "BYTES",
        "The largest request body, before and after decompression.",
        type=integer(1),
        default=64 << 20,
    )
    add(
        "--http-max-header-size",
        "BYTES",
        "The most that a request's path and headers may take.",
        type=integer(1024),
        default=64 << 10,
    )
    add(
        "--http-max-json-depth",
        "N",
        "How deeply a request's JSON may nest.",
        type=integer(4, 500),
        default=100,
    )
    add(
        "--http-header-timeout-secs",
        "SECONDS",
        "How long a client may take over its headers, or pause within a body; 0 for no limit.",
        type=number,
        default=30,
    )
    add(
        "--http-header-forward-pattern",
        "REGEX",
        "Headers whose names match become parameters of the inference request.",
        type=header_pattern,
    )
    add_restriction_flags(group, "--http-restricted-api")
    add(
        "--http-allowed-origin",
        "ORIGIN",
        "Let web pages of this origin, such as https://console.example.com, read responses (CORS) "
        "and send control requests. May be repeated.",
        action="append",
    )
    add_switch(group, "--allow-http-page", True, "Serve the page at /.")
    add_key_flag(shared)
    add_limit_flags(shared)


def _add(group: Group, flag: str, metavar: str, help: str, **options: object) -> None:
    group.add_argument(flag, metavar=metavar, help=help, **options)
