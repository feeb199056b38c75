"""Every route but inference. A handler returns the document that answers its request, or None."""

import base64
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from tritoncore.api import RegionKind, config_to_dict
from tritoncore.errors import invalid
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.common.parameters import brief, switch, whole_number
from tritoncore_frontends.http.exchange import JSON_TYPE, About, Endpoint, Exchange
from tritoncore_frontends.kserve.rest import answers
from tritoncore_frontends.kserve.rest.context import Context, model_of
from tritoncore_frontends.kserve.rest.json_text import read_as

Document = TypeVar("Document")

MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
_DEPENDENTS = "unload_dependents"


class IndexBody(Struct):
    ready: bool | None = None


class ModelBody(Struct):
    parameters: dict[str, Any] | None = None


class SystemRegionBody(Struct):
    key: str
    byte_size: int
    offset: int | None = None


class Handle(Struct):
    b64: str


class CudaRegionBody(Struct):
    raw_handle: Handle
    device_id: int
    byte_size: int


_Object = dict[str, Any]
_ABOUT = {
    "live": About.json("200 if the server is live"),
    "ready": About.json("200 if the server is ready"),
    "model_ready": About.json("200 if the model is ready"),
    "server_metadata": About.json("The server's metadata", None, answers.ServerMetadata),
    "model_metadata": About.json("A model's tensors", None, answers.ModelMetadata),
    "model_config": About.json("A model's completed config", None, _Object),
    "statistics": About.json("Counts and times", None, answers.Statistics),
    "explain": About.json("What limits a model", None, dict[str, list[_Object]]),
    "index": About.json("The repository's models", IndexBody, list[answers.IndexEntry]),
    "load": About.json("Load or reload a model", ModelBody),
    "unload": About.json("Unload a model", ModelBody),
    "log_settings": About.json("The log's settings", _Object, _Object),
    "trace_settings": About.json("The settings of traces", _Object, _Object),
    "register_system_region": About.json("Register system shared memory", SystemRegionBody),
    "register_cuda_region": About.json("Register CUDA shared memory", CudaRegionBody),
    "region_status": About.json("The regions of shared memory", None, list[_Object]),
    "unregister": About.json("Unregister shared memory"),
}


class Control:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._server = context.server
        self._control = context.server.control
        self._shared_memory = context.server.shared_memory

    def endpoints(self) -> list[Endpoint]:
        rows: list[tuple[str, str, str, Any]] = [
            ("health", "GET", "/v2/health/live", self.live),
            ("health", "GET", "/v2/health/ready", self.ready),
            ("metadata", "GET", "/v2", self.server_metadata),
            ("statistics", "GET", "/v2/models/stats", self.statistics),
            ("statistics", "GET", "/v2/explain", self.explain),
            ("logging", "GET POST", "/v2/logging", self.log_settings),
            ("trace", "GET POST", "/v2/trace/setting", self.trace_settings),
            ("trace", "GET POST", "/v2/models/{model}/trace/setting", self.trace_settings),
        ]
        for model in MODEL_PATHS:
            rows += [
                ("metadata", "GET", model, self.model_metadata),
                ("health", "GET", f"{model}/ready", self.model_ready),
                ("model-config", "GET", f"{model}/config", self.model_config),
                ("statistics", "GET", f"{model}/stats", self.statistics),
                ("statistics", "GET", f"{model}/explain", self.explain),
            ]
        # Triton takes a repository's name here, and ignores it.
        for repository in ("/v2/repository", "/v2/repository/{repository}"):
            rows += [
                ("model-repository", "POST", f"{repository}/index", self.index),
                ("model-repository", "POST", f"{repository}/models/{{model}}/load", self.load),
                ("model-repository", "POST", f"{repository}/models/{{model}}/unload", self.unload),
            ]
        for memory, register in (
            ("/v2/systemsharedmemory", self.register_system_region),
            ("/v2/cudasharedmemory", self.register_cuda_region),
        ):
            region = f"{memory}/region/{{region}}"
            rows.append(("shared-memory", "POST", f"{region}/register", register))
            for scope in (memory, region):
                rows.append(("shared-memory", "GET", f"{scope}/status", self.region_status))
                rows.append(("shared-memory", "POST", f"{scope}/unregister", self.unregister))
        return [
            Endpoint(
                api,
                methods.split(),
                path,
                partial(_start, handler),
                about=_ABOUT[handler.__name__],
                is_public=path.startswith("/v2/health/"),
            )
            for api, methods, path, handler in rows
        ]

    async def live(self, _: Exchange) -> None:
        _require(self._server.live, "the server is not live")

    async def ready(self, _: Exchange) -> None:
        _require(self._server.ready, "the server is not ready")

    async def model_ready(self, exchange: Exchange) -> None:
        name, version = model_of(exchange)
        _require(self._server.is_model_ready(name, version), f"model '{name}' is not ready")

    async def server_metadata(self, _: Exchange) -> object:
        return self._control.server_metadata()

    async def model_metadata(self, exchange: Exchange) -> object:
        return self._control.model_metadata(*model_of(exchange))

    async def model_config(self, exchange: Exchange) -> object:
        return config_to_dict(self._server.model(*model_of(exchange)).config)

    async def statistics(self, exchange: Exchange) -> object:
        return {"model_stats": self._control.statistics(*model_of(exchange))}

    async def explain(self, exchange: Exchange) -> object:
        return {"models": self._control.explain(*model_of(exchange))}

    async def index(self, exchange: Exchange) -> object:
        return await self._control.index(bool((await self._read(IndexBody, exchange)).ready))

    async def load(self, exchange: Exchange) -> None:
        config, files = await self._context.parse(decode_load, exchange)
        await self._control.load_model(model_of(exchange)[0], config, files)

    async def unload(self, exchange: Exchange) -> None:
        dependents = ((await self._read(ModelBody, exchange)).parameters or {}).get(_DEPENDENTS)
        with_dependents = dependents is not None and switch(_DEPENDENTS, dependents)
        await self._control.unload_model(model_of(exchange)[0], with_dependents)

    async def log_settings(self, exchange: Exchange) -> object:
        return self._control.log_settings(await self._changes(exchange))

    async def trace_settings(self, exchange: Exchange) -> object:
        return self._control.trace_settings(model_of(exchange)[0], await self._changes(exchange))

    async def register_system_region(self, exchange: Exchange) -> None:
        body = await self._read(SystemRegionBody, exchange)
        self._shared_memory.register_system(
            exchange.target.params["region"],
            body.key,
            whole_number("offset", body.offset or 0),
            whole_number("byte_size", body.byte_size),
        )

    async def register_cuda_region(self, exchange: Exchange) -> None:
        body = await self._read(CudaRegionBody, exchange)
        await self._shared_memory.register_cuda(
            exchange.target.params["region"],
            _from_base64(body.raw_handle.b64, "'raw_handle'"),
            whole_number("device_id", body.device_id),
            whole_number("byte_size", body.byte_size),
        )

    async def region_status(self, exchange: Exchange) -> object:
        return self._shared_memory.status(*_regions(exchange))

    async def unregister(self, exchange: Exchange) -> None:
        self._shared_memory.unregister(*_regions(exchange))

    async def _read(self, kind: type[Document], exchange: Exchange) -> Document:
        return await self._context.parse(partial(read_as, kind), exchange)

    async def _changes(self, exchange: Exchange) -> dict[str, Any]:
        return await self._read(dict[str, Any], exchange) if exchange.method == b"POST" else {}


def _start(handler: Callable[[Exchange], Awaitable[object]], exchange: Exchange) -> None:
    async def answer() -> None:
        document = await handler(exchange)
        if document is None:
            exchange.respond(200, b"", [])
        else:
            exchange.respond(200, JSON_TYPE, [json.dumps(document, separators=(",", ":")).encode()])

    # A load goes on even if its client gives up.
    exchange.run_to_end(answer())


def decode_load(body: Buffer, max_depth: int) -> tuple[str | None, dict[str, bytes] | None]:
    """The config and the files that a load request brings, if any."""
    config, files = None, {}
    for key, value in (read_as(ModelBody, body, max_depth).parameters or {}).items():
        if key != "config" and not key.startswith("file:"):
            raise invalid(f"load takes the parameters 'config' and 'file:<path>', not {key!r:.80}")
        if value is not None and type(value) is not str:
            raise invalid(f"parameter {key!r:.200} must be a string, not {brief(value)}")
        if key == "config":
            config = value
        elif value is not None:
            files[key.removeprefix("file:")] = _from_base64(value, f"{key!r:.200}")
    return config, files or None


def _from_base64(text: str, what: str) -> bytes:
    try:
        # Triton's C++ client breaks the text into lines.
        return base64.b64decode(text.encode().translate(None, b" \r\n"), validate=True)
    except ValueError as error:
        raise invalid(f"{what} is not valid base64: {error}") from None


def _regions(exchange: Exchange) -> tuple[RegionKind, str]:
    target = exchange.target
    kind: RegionKind = "cuda" if target.path.startswith("/v2/cuda") else "system"
    return kind, target.params.get("region", "")


def _require(healthy: bool, otherwise: str) -> None:
    if not healthy:
        raise invalid(otherwise)
