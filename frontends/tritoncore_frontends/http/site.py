"""A listening port: its connections, its limits, and how it stops."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tritoncore.errors import Code, ServingError
from tritoncore_frontends.http.connection import Connection
from tritoncore_frontends.http.exchange import Exchange
from tritoncore_frontends.http.routing import Router

if TYPE_CHECKING:
    from tritoncore.engine import Engine

logger = logging.getLogger("tritoncore.http")

_BACKLOG = 4096
_READ_BYTES = 64 << 10
_SHUTDOWN_PATIENCE_SECS = 5


class Site:
    """uvicorn's own `Server` is left out: it takes over signals and wakes ten times a second."""

    def __init__(
        self,
        engine: "Engine",
        router: Router,
        *,
        max_body_size: int,
        max_header_size: int,
        read_timeout: float,
    ) -> None:
        self.engine = engine
        self.router = router
        self.max_body_size = max_body_size
        self.max_header_size = max_header_size
        self.read_timeout = read_timeout
        self.write_timeout = engine.settings.stalled_reader_timeout_secs
        self.connections: set[Connection] = set()
        self.read_memory = bytearray(_READ_BYTES)
        self.read_buffer = memoryview(self.read_memory)
        """Every connection reads into it, and has taken out its bytes before the next does."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._emptied = asyncio.Event()

    @asynccontextmanager
    async def listen(
        self,
        host: str,
        port: int,
        port_flag: str,
        *,
        tls: ssl.SSLContext | None = None,
        reuse_port: bool = False,
    ) -> AsyncIterator[str]:
        """Yields "host:port". On leaving, responses that are on their way may finish."""
        host = host.strip("[]")
        try:
            server = await asyncio.get_running_loop().create_server(
                lambda: Connection(self),
                host,
                port,
                backlog=_BACKLOG,
                reuse_port=reuse_port,
                ssl=tls,
                ssl_handshake_timeout=(self.read_timeout or None) if tls else None,
            )
        except OSError as error:
            raise ServingError(
                f"cannot listen on {host}:{port} ({port_flag}): {error.strerror or error}",
                Code.UNAVAILABLE,
            ) from None
        try:
            for listener in server.sockets:
                # Idle connections are kept, so the kernel has to find those whose host has gone.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            port = server.sockets[0].getsockname()[1]
            yield f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        finally:
            server.close()
            await self._close_connections()

    def spawn(self, exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
        """Runs work that ends by answering the exchange. It is cancelled if the client leaves."""

        def refuse_on_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                exchange.refuse(error)

        task = self._start_task(work)
        task.add_done_callback(refuse_on_failure)
        exchange.on_disconnect = task.cancel

    def run_app(self, exchange: Exchange) -> None:
        """Hands a request to the ASGI app. It runs to its end even if the client leaves."""
        connection = exchange.connection
        scope: Any = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1" if exchange.is_modern else "1.0",
            "method": exchange.method.decode(),
            "scheme": "https" if connection.uses_tls else "http",
            "path": exchange.target.path,
            "query_string": b"",
            "headers": list(exchange.headers.items()),
            # The body has been read already, and passing it as messages would copy it twice.
            "exchange": exchange,
        }
        cycle = RequestResponseCycle(
            scope=scope,
            transport=connection.transport,
            flow=connection.flow,
            logger=logger,
            access_logger=logger,
            access_log=False,
            default_headers=[],
            message_event=asyncio.Event(),
            expect_100_continue=False,
            keep_alive=exchange.keep_alive,
            on_response=lambda: connection.finish(exchange),
        )
        cycle.more_body = False
        cycle.message_event.set()
        exchange.on_disconnect = lambda: setattr(cycle, "disconnected", True)
        app: Any = self.router.app  # Starlette and uvicorn each type ASGI in their own way.
        self._start_task(cycle.run_asgi(app))

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        if not self.connections:
            self._emptied.set()

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _close_connections(self) -> None:
        connections = self.connections
        self._emptied.clear()
        try:
            for connection in list(connections):
                connection.shutdown()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.engine.settings.exit_timeout_secs):
                    await self._wait_while_clients_read()
        finally:
            for connection in list(connections):
                connection.transport.abort()
            for task in self._tasks:
                task.cancel()

    async def _wait_while_clients_read(self) -> None:
        connections, before = self.connections, None
        while connections:
            unsent = [connection.transport.get_write_buffer_size() for connection in connections]
            # A large response may still be on its way back from being converted or compressed.
            preparing = self._tasks and not any(unsent)
            if unsent == before and not preparing:
                return
            before = unsent
            with suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), _SHUTDOWN_PATIENCE_SECS)
