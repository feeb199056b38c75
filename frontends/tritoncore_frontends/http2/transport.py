"""Accepts connections, and ends them."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from functools import partial

from tritoncore_frontends.common.listening import BACKLOG
from tritoncore_frontends.http2.connection import Connection
from tritoncore_frontends.http2.port import Port


class DirectTransport:
    def __init__(self, port: Port, tls: ssl.SSLContext | None = None) -> None:
        self.connections: set[Connection] = set()
        self._port = port
        self._tls = tls

    @property
    def busy(self) -> bool:
        return any(
            each.calls or each.sender.due or each.transport.get_write_buffer_size()
            for each in self.connections
        )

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

    async def stop(self, grace_secs: float) -> None:
        for server in self._servers:
            server.close()
        for connection in self.connections:
            connection.lifetime.say_goodbye()
        deadline = self._port.loop.time() + grace_secs
        while self.connections and self._port.loop.time() < deadline:
            await asyncio.sleep(0.005)
        for connection in list(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # For the loop to report them lost, which cancels their calls.
        self._port.zlib_threads.close()
