"""A whole port as an ASGI app: the same gate and handlers, behind someone else's server."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

from tritoncore.errors import ServingError
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.http.exchange import Exchange
from tritoncore_frontends.http.port import Port
from tritoncore_frontends.http.upload import Upload

Message: TypeAlias = Mapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

_PIECE_BYTES = 1 << 20
_ABOUT = {"http_version", "scheme", "client", "server", "root_path"}


async def serve_request(port: Port, scope: Message, receive: Receive, send: Send) -> None:
    """Any loop may call it."""
    here, there = asyncio.get_running_loop(), port.server.loop
    if here is there:
        await _AsgiExchange(port, scope).serve(receive, send)
        return

    async def call(function: Callable[..., Awaitable[Any]], *arguments: Message) -> Any:
        return await function(*arguments)

    def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

    await run_on(
        there,
        serve_request(
            port, scope, lambda: run_on(here, call(receive)), lambda m: run_on(here, call(send, m))
        ),
    )


class _AsgiExchange(Exchange):
    def __init__(self, port: Port, scope: Message) -> None:
        path = quote(scope["path"].removeprefix(scope.get("root_path", "")) or "/")
        url = path.encode() + b"?" + scope["query_string"]
        super().__init__(port.server, scope["method"].encode(), url, list(scope["headers"]))
        self._port = port
        self._scope = scope
        self._outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        """Ends with None."""
        self._all_sent = asyncio.Event()

    async def serve(self, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._outbox.put_nowait(None)

        watcher = None
        try:
            try:
                await self._read(receive)
            except ServingError as error:
                self.refusal = error.with_traceback(None)
            else:
                watcher = asyncio.create_task(watch_client())
            if self.is_open:
                self.dispatch()
                while (message := await self._outbox.get()) is not None:
                    if "body" in message:
                        message = {**message, "body": bytes(message["body"])}
                    async with asyncio.timeout(self._port.write_timeout or None):
                        await send(message)
                    if self._outbox.empty():
                        self._all_sent.set()
                    else:
                        await asyncio.sleep(0)
        except TimeoutError:
            pass  # The server drops a connection whose response is left unfinished.
        finally:
            if watcher is not None:
                watcher.cancel()
            self.disconnect()
            self._all_sent.set()

    async def _read(self, receive: Receive) -> None:
        port = self._port
        port.check_header_size(len(self.url) + sum(len(n) + len(v) + 4 for n, v in self.fields))
        port.router.admit(self)
        upload, more = Upload(self, port.max_body_size), True
        while more:
            try:
                async with asyncio.timeout(port.read_timeout or None):
                    message = await receive()
            except TimeoutError:
                raise port.timed_out("body") from None
            self.is_open = message["type"] == "http.request"
            upload.add(message.get("body", b""))
            more = message.get("more_body", False)
        self.body = upload.body()

    def respond(self, status: int, headers: bytes, parts: Sequence[Buffer]) -> None:
        self.begin(status, b"%bContent-Length: %d\r\n" % (headers, sum(map(len, parts))))
        for part in parts:
            for start in range(0, len(part), _PIECE_BYTES):
                self._post(_body(memoryview(part)[start : start + _PIECE_BYTES], more=True))
        self.end()

    def begin(self, status: int, headers: bytes) -> None:
        self.started = True
        if self._port.is_leaving:
            headers += b"Connection: close\r\n"
        lines = (line.partition(b": ") for line in (self.cors_headers + headers).splitlines())
        fields = [(name.lower(), value) for name, _, value in lines]
        self._post({"type": "http.response.start", "status": status, "headers": fields})

    async def send(self, data: bytes) -> None:
        if self.is_open:
            self._all_sent.clear()
            self._post(_body(data, more=True))
            await self._all_sent.wait()

    def end(self) -> None:
        self._post(_body(b"", more=False))
        self.abort()

    def abort(self) -> None:
        self._post(None)
        self.is_open, self.on_disconnect = False, None

    def connection_scope(self) -> dict[str, Any]:
        return {"root_path": ""} | {key: self._scope[key] for key in _ABOUT & self._scope.keys()}

    def _post(self, message: Message | None) -> None:
        if self.is_open:
            self._outbox.put_nowait(message)


def _body(data: Buffer, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
