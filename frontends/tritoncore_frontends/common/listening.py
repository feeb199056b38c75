"""The sockets of a port, on IPv4 and IPv6."""

import errno
import socket
from contextlib import ExitStack

BACKLOG = 4096
_EVERY_ADDRESS = ("", "0.0.0.0", "::")


def listening_sockets(host: str, port: int, reuse_port: bool = False) -> list[socket.socket]:
    """One for each of the host's addresses, all on one port. Raises OSError.

    As in gRPC's own library, either family's wildcard stands for both.
    """
    host = host.strip("[]")
    both = host in _EVERY_ADDRESS and socket.has_dualstack_ipv6()
    found = socket.getaddrinfo("::" if both else host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    listeners: list[socket.socket] = []
    with ExitStack() as opened:
        for family, _, _, _, address in dict.fromkeys(found):
            try:
                listener = socket.create_server(
                    (address[0], port, *address[2:]),
                    family=family,
                    backlog=BACKLOG,
                    reuse_port=reuse_port,
                    dualstack_ipv6=both,
                )
            except OSError as error:
                # `localhost` has an IPv6 address even where IPv6 is switched off.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                failure = error
                continue
            listeners.append(opened.enter_context(listener))
            # Idle connections are kept, so the kernel has to find those whose host has gone.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            port = listener.getsockname()[1]
        if not listeners:
            raise failure
        opened.pop_all()
    return listeners


def address_text(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"
