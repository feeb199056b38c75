"""Every route but inference, as Starlette endpoints."""

import base64
import json
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response

from tritoncore import logs
from tritoncore.config.json_form import config_to_dict
from tritoncore.errors import invalid
from tritoncore.shared_memory.registry import Kind
from tritoncore_frontends.common.parameters import switch, whole_number
from tritoncore_frontends.http.context import Context
from tritoncore_frontends.http.decoding import member
from tritoncore_frontends.http.json_text import read_object
from tritoncore_frontends.http.routing import Endpoint

if TYPE_CHECKING:
    from tritoncore.scheduling import ServedModel

MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")


class Control:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._engine = context.engine
        self._shared_memory = context.shared_memory

    def endpoints(self) -> list[Endpoint]:
        rows: list[tuple[str, str, str, Any]] = [
            ("health", "GET", "/v2/health/live", self.live),
            ("health", "GET", "/v2/health/ready", self.ready),
            ("metadata", "GET", "/v2", self.server_metadata),
            ("statistics", "GET", "/v2/models/stats", self.statistics),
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
        return [Endpoint(*row) for row in rows]

    async def live(self, _: Request) -> Response:
        return _health(self._engine.live, "the server is not live")

    async def ready(self, _: Request) -> Response:
        return _health(self._engine.ready, "the server is not ready")

    async def model_ready(self, request: Request) -> Response:
        name, version = _model_name(request)
        return _health(self._engine.is_model_ready(name, version), f"model '{name}' is not ready")

    async def server_metadata(self, _: Request) -> Response:
        return _json(self._engine.control.server_metadata())

    async def model_metadata(self, request: Request) -> Response:
        name, version = _model_name(request)
        model = self._engine.model(name, version)
        versions = [model.version] if version else self._engine.repository.versions(name)
        return _json({"name": model.name, "versions": versions} | model.metadata())

    async def model_config(self, request: Request) -> Response:
        return _json(config_to_dict(self._engine.model(*_model_name(request)).config))

    async def statistics(self, request: Request) -> Response:
        name, version = _model_name(request)
        engine = self._engine
        models: list[ServedModel]
        if name:
            models = [engine.model(name, version)]
            if not version:
                models = [engine.model(name, each) for each in engine.repository.versions(name)]
        else:
            models = list(engine.repository.models())
        return _json({"model_stats": engine.metrics.statistics(models)})

    async def index(self, request: Request) -> Response:
        ready_only = switch("ready", (await self._document(request)).get("ready", False))
        return _json(await self._engine.repository.index(ready_only))

    async def load(self, request: Request) -> Response:
        body = await self._context.plain_body(request.scope["exchange"])
        config, files = await self._context.parse(decode_load, body) if body else (None, None)
        await self._engine.load_model(request.path_params["model"], config, files)
        return _json()

    async def unload(self, request: Request) -> Response:
        parameters = _parameters(await self._document(request))
        dependents = switch("unload_dependents", parameters.get("unload_dependents", False))
        await self._engine.unload_model(request.path_params["model"], dependents)
        return _json()

    async def log_settings(self, request: Request) -> Response:
        if request.method == "POST":
            return _json(logs.update_log_settings(await self._document(request)))
        return _json(logs.get_log_settings())

    async def trace_settings(self, request: Request) -> Response:
        name, _ = _model_name(request)
        if name:
            self._engine.model(name)
        if request.method == "POST":
            return _json(self._engine.tracer.update_settings(await self._document(request), name))
        return _json(self._engine.tracer.get_settings(name))

    async def register_system_region(self, request: Request) -> Response:
        document = await self._document(request)
        self._shared_memory.register_system(
            request.path_params["region"],
            member(document, "key", str, "the request"),
            whole_number("offset", document.get("offset", 0)),
            whole_number("byte_size", document.get("byte_size")),
        )
        return _json()

    async def register_cuda_region(self, request: Request) -> Response:
        document = await self._document(request)
        handle = member(document, "raw_handle", dict, "the request")
        await self._shared_memory.register_cuda(
            request.path_params["region"],
            _from_base64(member(handle, "b64", str, "'raw_handle'"), "'raw_handle'"),
            whole_number("device_id", document.get("device_id")),
            whole_number("byte_size", document.get("byte_size")),
        )
        return _json()

    async def region_status(self, request: Request) -> Response:
        return _json(self._shared_memory.status(*_regions(request)))

    async def unregister(self, request: Request) -> Response:
        self._shared_memory.unregister(*_regions(request))
        return _json()

    async def _document(self, request: Request) -> dict[str, Any]:
        body = await self._context.plain_body(request.scope["exchange"])
        return await self._context.parse(read_object, body) if body else {}


def decode_load(text: bytes, max_depth: int) -> tuple[str | None, dict[str, bytes] | None]:
    """The config and the files that a load request brings, if any."""
    parameters = _parameters(read_object(text, max_depth))
    config, files = None, {}
    for key in parameters:
        if key == "config":
            config = member(parameters, key, str, "'parameters'")
        elif key.startswith("file:"):
            content = member(parameters, key, str, "'parameters'")
            files[key.removeprefix("file:")] = _from_base64(content, f"{key!r:.200}")
        else:
            raise invalid(f"load takes the parameters 'config' and 'file:<path>', not {key!r:.80}")
    return config, files or None


def _parameters(document: dict[str, Any]) -> dict[str, Any]:
    if "parameters" not in document:
        return {}
    parameters: dict[str, Any] = member(document, "parameters", dict, "the request")
    return parameters


def _from_base64(text: str, what: str) -> bytes:
    try:
        # Triton's C++ client breaks the text into lines.
        return base64.b64decode(text.encode().translate(None, b" \r\n"), validate=True)
    except ValueError as error:
        raise invalid(f"{what} is not valid base64: {error}") from None


def _model_name(request: Request) -> tuple[str, str]:
    return request.path_params.get("model", ""), request.path_params.get("version", "")


def _regions(request: Request) -> tuple[Kind, str]:
    kind: Kind = "cuda" if request.scope["path"].startswith("/v2/cuda") else "system"
    return kind, request.path_params.get("region", "")


def _health(healthy: bool, otherwise: str) -> Response:
    if not healthy:
        raise invalid(otherwise)
    return Response()


def _json(document: object = None) -> Response:
    body = b"" if document is None else json.dumps(document, separators=(",", ":"))
    return Response(body, media_type="application/json")
