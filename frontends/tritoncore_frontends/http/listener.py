"""Our own transport: accepts a port's connections, and sees them off when the server stops."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tritoncore.errors import Code, ServingError
from tritoncore_frontends.common.listening import BACKLOG, address_text, listening_sockets
from tritoncore_frontends.http.connection import Connection, Turn
from tritoncore_frontends.http.port import Port

_SHUTDOWN_PATIENCE_SECS = 5


def listen(
    host: str, port: int, flag: str, reuse_port: bool = False
) -> tuple[list[socket.socket], str]:
    """The sockets, and their address. `flag` is the one that names the port."""
    try:
        sockets = listening_sockets(host, port, reuse_port)
    except OSError as error:
        raise ServingError(
            f"cannot listen on {address_text(host, port)} ({flag}): {error.strerror or error}",
            Code.UNAVAILABLE,
        ) from None
    return sockets, address_text(host, sockets[0].getsockname()[1])


@asynccontextmanager
async def serve_directly(
    port: Port, sockets: list[socket.socket], tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """On leaving, responses that are on their way may finish."""
    connections = _Connections()
    turn = Turn()
    servers = [
        await asyncio.get_running_loop().create_server(
            lambda: Connection(port, turn, connections.note),
            sock=each,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=(port.read_timeout or None) if tls else None,
        )
        for each in sockets
    ]

    async def send_away(secs: float) -> None:
        port.is_leaving = True
        await asyncio.sleep(secs)
        for connection in list(connections.open):
            connection.close_if_idle()

    port.server.before_refusing(send_away)
    try:
        yield
    finally:
        for server in servers:
            server.close()
        await connections.close(port.server.settings.exit_timeout_secs)


class _Connections:
    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self._emptied = asyncio.Event()

    def note(self, connection: Connection, is_open: bool) -> None:
        (self.open.add if is_open else self.open.discard)(connection)
        if not self.open:
            self._emptied.set()

    async def close(self, timeout: float) -> None:
        self._emptied.clear()
        try:
            for connection in list(self.open):
                connection.shutdown()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._wait_while_clients_read()
        finally:
            for connection in list(self.open):
                connection.transport.abort()

    async def _wait_while_clients_read(self) -> None:
        before = None
        while self.open:
            unsent = [connection.transport.get_write_buffer_size() for connection in self.open]
            # A large response may still be on its way back from being converted or compressed.
            preparing = not any(unsent) and any(connection.current for connection in self.open)
            if unsent == before and not preparing:
                return
            before = unsent
            with suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), _SHUTDOWN_PATIENCE_SECS)
