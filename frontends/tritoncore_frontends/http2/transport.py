"""Accepts connections, and ends them."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from functools import partial

from tritoncore_frontends.common.listening import BACKLOG
from tritoncore_frontends.http2.connection import Connection
from tritoncore_frontends.http2.port import Port

# At the end, how long a client may take none of its replies, and how long an idle one has to leave.
_PATIENCE_SECS, _GOODBYE_SECS = 5.0, 0.2


class DirectTransport:
    def __init__(self, port: Port, tls: ssl.SSLContext | None = None) -> None:
        self.connections: set[Connection] = set()
        self._port = port
        self._tls = tls

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        self._servers = [
            await self._port.loop.create_server(
                partial(Connection, self._port, self.connections),
                sock=listener,
                backlog=BACKLOG,
                ssl=self._tls,
                ssl_handshake_timeout=self._port.read_timeout if self._tls else None,
            )
            for listener in listeners
        ]

    async def send_away(self, secs: float) -> None:
        """A connection that comes later, perhaps for a probe, is told after its first call."""
        self._port.is_leaving = True
        for connection in self.connections:
            connection.lifetime.say_goodbye()

    async def stop(self, timeout: float) -> None:
        for server in self._servers:
            server.close()
        await self.send_away(0)
        now = self._port.loop.time
        began = progressed = now()
        before = 0
        while self.connections and now() < began + timeout:
            await asyncio.sleep(0.005)
            senders = [connection.sender for connection in self.connections]
            if (owed := sum(each.undelivered_bytes() for each in senders)) != before:
                before, progressed = owed, now()
            # A large reply may lie unread in the client's own kernel, and be lost with the socket.
            reading = any(s.calls or s.last_large_write > began - _PATIENCE_SECS for s in senders)
            if now() - progressed > (_PATIENCE_SECS if owed or reading else _GOODBYE_SECS):
                break
        for connection in list(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # For the loop to report them lost, which cancels their calls.
        self._port.zlib_threads.close()
