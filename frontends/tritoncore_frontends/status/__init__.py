"""The page at `/`: its static files, and the two routes that it reads beside KServe's."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import resources
from typing import Any, TypedDict
from urllib.parse import parse_qs

import msgspec

from tritoncore.api import ServerApi
from tritoncore.config.samples import Sample, sample
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.common.offload import Offload
from tritoncore_frontends.http.content_coding import respond_compressed
from tritoncore_frontends.http.exchange import JSON_TYPE, About, Endpoint, Exchange, as_json

_TYPES = {
    "html": b"text/html; charset=utf-8",
    "css": b"text/css; charset=utf-8",
    "js": b"text/javascript; charset=utf-8",
    "svg": b"image/svg+xml",
}
_FILE_HEADERS = (
    b"Cache-Control: no-cache\r\n"
    b"X-Content-Type-Options: nosniff\r\n"
    b"Content-Security-Policy: default-src 'self'; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'; require-trusted-types-for 'script'\r\n"
)
_LISTING_SECS = 30


class Status(TypedDict):
    version: str
    ready: bool
    time: float
    models: list[dict[str, Any]]
    devices: list[dict[str, Any]]


class Step(TypedDict):
    model: str
    version: str
    reads: list[str]
    writes: list[str]


class ModelSample(TypedDict):
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    steps: list[Step]
    sample: Sample


class Page:
    def __init__(self, server: ServerApi, access: Access, offload: Offload) -> None:
        self._server = server
        self._access = access
        self._offload = offload
        self._version: str = server.control.server_metadata()["version"]
        self._stored: set[str] = set()
        self._listing: asyncio.Task[None] | None = None
        self._listed_at = -math.inf

    def endpoints(self) -> list[Endpoint]:
        endpoints = [
            Endpoint(
                "statistics",
                ["GET"],
                "/v2/status",
                partial(self._start, self._status),
                about=About.json("The state and counts of all models and devices", None, Status),
            ),
            Endpoint(
                "model-config",
                ["GET"],
                "/v2/models/{model}/sample",
                partial(self._start, self._sample),
                about=About.json("A request that fits the model", None, ModelSample),
            ),
        ]
        for file in (resources.files(__name__) / "page").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                headers = b"Content-Type: %b\r\n%b" % (kind, _FILE_HEADERS)
                path = "/" if file.name == "index.html" else f"/page/{file.name}"
                send = partial(_send_file, headers, file.read_bytes())
                endpoints.append(Endpoint("page", ["GET"], path, send, is_public=True))
        return endpoints

    def _start(self, read: Callable[[Exchange], Awaitable[object]], exchange: Exchange) -> None:
        async def answer() -> None:
            body = as_json(await read(exchange))
            await respond_compressed(exchange, self._offload, JSON_TYPE, [body])

        exchange.run_to_end(answer())

    async def _status(self, _: Exchange) -> Status:
        server = self._server
        stored = await self._stored_names()
        devices = await asyncio.to_thread(server.control.device_use)
        now, models = time.monotonic(), await server.control.model_status()
        models += [{"name": name} for name in stored - {row["name"] for row in models}]
        models.sort(key=lambda row: row["name"])
        return Status(
            version=self._version, ready=server.ready, time=now, models=models, devices=devices
        )

    async def _stored_names(self) -> set[str]:
        """Listing a bucket is slow and costs money, so the page seldom waits for it."""
        is_explicit = self._server.settings.model_control_mode == "explicit"
        if not is_explicit or self._access.restricts("model-repository"):
            return set()
        if time.monotonic() - self._listed_at > _LISTING_SECS:
            self._listed_at = math.inf
            self._listing = asyncio.create_task(self._list())
            await asyncio.wait([self._listing], timeout=1)
        return self._stored

    async def _list(self) -> None:
        try:
            self._stored = {row["name"] for row in await self._server.control.index()}
        finally:
            self._listed_at = time.monotonic()

    async def _sample(self, exchange: Exchange) -> ModelSample:
        """The query's `url` is the server's address, as the reader knows it."""
        model = self._server.model(exchange.target.params["model"])
        query = parse_qs(exchange.url.partition(b"?")[2].decode("latin-1"))
        host = exchange.headers.get(b"host", b"localhost").decode("latin-1").strip()
        url = query.get("url", [f"{exchange.connection_scope().get('scheme', 'http')}://{host}"])[0]
        config, metadata = model.config, model.metadata()
        steps = [
            Step(
                model=step.model_name,
                version=str(step.model_version) if step.model_version >= 0 else "",
                reads=sorted(step.input_map.values()),
                writes=sorted(step.output_map.values()),
            )
            for step in config.ensemble_scheduling.step
        ]
        made = sample(config, metadata, url.rstrip("/"), self._access.variables("inference"))
        return ModelSample(
            inputs=metadata["inputs"],
            outputs=metadata["outputs"],
            steps=steps,
            sample=msgspec.to_builtins(made),
        )


def _send_file(headers: bytes, content: bytes, exchange: Exchange) -> None:
    exchange.respond(200, headers, [content])
