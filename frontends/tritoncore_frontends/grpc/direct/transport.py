"""The listening port, and what its connections share."""

import argparse
import asyncio
import socket
import ssl
from functools import partial

from tritoncore_frontends.grpc.calls import Router, Session
from tritoncore_frontends.grpc.direct.compression import ZLIB_LEVELS
from tritoncore_frontends.grpc.direct.connection import Connection
from tritoncore_frontends.grpc.direct.messages import SMALL_BYTES, Budget, Memory, plain_memory
from tritoncore_frontends.grpc.direct.parser import BUFFER_BYTES

_BACKLOG = 4096


class DirectTransport:
    def __init__(
        self,
        route: Router,
        options: argparse.Namespace,
        budget: Budget,
        *,
        write_timeout: float,
        read_timeout: float = 60.0,
        tls: ssl.SSLContext | None = None,
        memory: Memory = plain_memory,
    ) -> None:
        self.port = 0
        self.sessions: set[Session] = set()
        self.connections: set[Connection] = set()
        self.loop = asyncio.get_running_loop()
        self.route = route
        self.options = options
        self.budget = budget
        self.memory = memory
        self.write_timeout = write_timeout
        """How long a client may read nothing of what is waiting for it; 0 for ever."""
        self.read_timeout = read_timeout
        """How long it may stall in its handshake, its preface, its headers or a message."""
        self.max_size: int = options.grpc_max_message_size
        self.max_small_size = min(self.max_size, SMALL_BYTES)
        self.compression_level = ZLIB_LEVELS[options.grpc_infer_response_compression_level]
        self.read_buffer = memoryview(bytearray(BUFFER_BYTES))
        self.waste_buffer = memoryview(bytearray(SMALL_BYTES))
        self._tls = tls

    @property
    def busy(self) -> bool:
        return any(
            each.calls or each.sender.due or each.transport.get_write_buffer_size()
            for each in self.connections
        )

    async def start(self) -> None:
        options = self.options
        self._server = await self.loop.create_server(
            partial(Connection, self),
            options.grpc_address.strip("[]"),
            options.grpc_port,
            backlog=_BACKLOG,
            reuse_port=options.reuse_grpc_port,
            ssl=self._tls,
            ssl_handshake_timeout=self.read_timeout if self._tls else None,
        )
        for listener in self._server.sockets:
            # Idle connections are kept, so the kernel has to find those whose host has gone.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.port = self._server.sockets[0].getsockname()[1]

    async def stop(self, grace_secs: float) -> None:
        self._server.close()
        for connection in self.connections:
            connection.say_goodbye()
        deadline = self.loop.time() + grace_secs
        while self.connections and self.loop.time() < deadline:
            await asyncio.sleep(0.005)
        for connection in list(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # For the loop to report them lost, which cancels their calls.
