"""The gRPC frontend's flags, and the grpcio options that they come to."""

import argparse

from tritoncore.flags import add_no_effect, add_switch, integer
from tritoncore_frontends.common.access import add_restriction_flags
from tritoncore_frontends.common.parameters import header_pattern

_INT32_MAX = 2**31 - 1
_COMPRESSION_LEVELS = ("none", "low", "medium", "high")

# Flag: grpcio's option, the default, and what it sets.
_CONNECTION_FLAGS = {
    "--grpc-keepalive-time": (
        "grpc.keepalive_time_ms",
        7_200_000,
        "Milliseconds between the server's keep-alive pings.",
    ),
    "--grpc-keepalive-timeout": (
        "grpc.keepalive_timeout_ms",
        20_000,
        "Milliseconds to wait for a ping's answer before closing the connection.",
    ),
    "--grpc-http2-max-pings-without-data": (
        "grpc.http2.max_pings_without_data",
        2,
        "How many pings to send while there is no data to send; 0 for any number.",
    ),
    "--grpc-http2-min-recv-ping-interval-without-data": (
        "grpc.http2.min_ping_interval_without_data_ms",
        300_000,
        "On a quiet connection, a client's ping within this many milliseconds is a strike.",
    ),
    "--grpc-http2-max-ping-strikes": (
        "grpc.http2.max_ping_strikes",
        2,
        "How many strikes a connection survives; 0 for any number.",
    ),
    "--grpc-max-connection-age": (
        "grpc.max_connection_age_ms",
        0,
        "Milliseconds after which a client is told to reconnect; 0 for never.",
    ),
    "--grpc-max-connection-age-grace": (
        "grpc.max_connection_age_grace_ms",
        0,
        "Milliseconds that calls may outlast that age; 0 for as long as they need.",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("gRPC")

    def add_integer(flag: str, default: int | None, text: str, low: int = 0) -> None:
        kind = integer(low, _INT32_MAX)
        group.add_argument(flag, type=kind, default=default, metavar="N", help=text)

    add_switch(group, "--allow-grpc", True, "Serve gRPC.")
    group.add_argument(
        "--grpc-address", default="0.0.0.0", metavar="HOST", help="The address to listen on."
    )
    group.add_argument(
        "--grpc-port",
        type=integer(0, 65535),
        default=8001,
        metavar="PORT",
        help="The port to listen on.",
    )
    add_switch(group, "--reuse-grpc-port", False, "Share the port with servers that also set this.")
    group.add_argument(
        "--grpc-transport",
        choices=("auto", "direct", "queue", "aio"),
        default="auto",
        help="'direct', which 'auto' picks, speaks HTTP/2 itself and is the fastest. 'aio', "
        "which is also called 'queue', runs on grpcio.",
    )
    group.add_argument(
        "--grpc-header-forward-pattern",
        type=header_pattern,
        metavar="REGEX",
        help="Pass the headers whose names match to the model, as request parameters.",
    )
    add_restriction_flags(group, "--grpc-restricted-protocol")
    group.add_argument(
        "--grpc-infer-response-compression-level",
        type=str.lower,
        choices=_COMPRESSION_LEVELS,
        default="none",
        help="Compress responses for clients that accept it.",
    )

    add_integer("--grpc-max-message-size", _INT32_MAX, "The most bytes in one request.", low=1)
    add_integer(
        "--grpc-max-response-pool-size",
        None,
        "How many of a streamed request's responses may wait to be written before its model "
        "must wait too. Overrides --stream-window-count for gRPC.",
        low=1,
    )
    add_integer(
        "--grpc-max-stream-requests",
        16384,
        "Stop reading a stream while this many of its requests are not fully answered.",
        low=1,
    )

    add_switch(group, "--grpc-use-ssl", False, "Serve over TLS.")
    add_switch(group, "--grpc-use-ssl-mutual", False, "Serve over TLS, to certified clients only.")
    for flag, text in (
        ("--grpc-server-cert", "The server's certificate chain, in PEM form."),
        ("--grpc-server-key", "The server's private key, in PEM form."),
        ("--grpc-root-cert", "The authorities that sign clients' certificates, in PEM form."),
    ):
        group.add_argument(flag, default="", metavar="PATH", help=text)

    for flag, (_, default, text) in _CONNECTION_FLAGS.items():
        add_integer(flag, default, text)
    add_switch(
        group,
        "--grpc-keepalive-permit-without-calls",
        False,
        "Send and accept pings on a connection that has no call.",
    )
    add_no_effect(group, "--grpc-infer-allocation-pool-size", "requests are not pooled")
    add_no_effect(group, "--grpc-infer-thread-count", "one event loop handles every call")


def channel_options(options: argparse.Namespace) -> list[tuple[str, int]]:
    chosen = {
        "grpc.so_reuseport": int(options.reuse_grpc_port),
        "grpc.max_receive_message_length": options.grpc_max_message_size,
        "grpc.max_send_message_length": _INT32_MAX,
        "grpc.keepalive_permit_without_calls": int(options.grpc_keepalive_permit_without_calls),
        # Past 1,000 calls that the loop has yet to take, grpcio would cancel some at random.
        "grpc.server.max_pending_requests": 1 << 20,
        "grpc.server.max_pending_requests_hard_limit": 1 << 20,
        # Bookkeeping for a debugging service that is not offered.
        "grpc.enable_channelz": 0,
    }
    if level := _COMPRESSION_LEVELS.index(options.grpc_infer_response_compression_level):
        chosen["grpc.default_compression_level"] = level
    for flag, (name, default, _) in _CONNECTION_FLAGS.items():
        value = getattr(options, flag.removeprefix("--").replace("-", "_"))
        if value or default:
            chosen[name] = value
    # Recent grpcio times a keep-alive ping by this option, and ignores the older one.
    chosen["grpc.http2.ping_timeout_ms"] = options.grpc_keepalive_timeout
    return list(chosen.items())
