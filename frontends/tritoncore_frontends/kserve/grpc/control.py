"""Every method of the inference service but inference: a message in, its answer's fields out."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from tritoncore.api import Code, ServerApi, ServingError
from tritoncore.errors import invalid
from tritoncore_frontends.common.parameters import switch
from tritoncore_frontends.http2.calls import Incoming
from tritoncore_frontends.kserve.grpc import inference_pb2 as pb
from tritoncore_frontends.kserve.grpc.decoding import plain_values
from tritoncore_frontends.kserve.grpc.wire import check_size, opening, parse, parse_small, split

Fields: TypeAlias = dict[str, Any]
Handler: TypeAlias = Callable[..., Awaitable[Fields | None] | Fields | None]

_PARAMETERS, _KEY, _VALUE, _BYTES_PARAM = 3, 1, 2, 4
_MAX_FILES, _MAX_LOAD_BYTES = 4096, 16 << 20


def arguments(method: str, wire: Incoming) -> tuple[Any, ...]:
    """What to give the method's handler."""
    if method != "RepositoryModelLoad":
        return (parse_small(getattr(pb, f"{method}Request"), wire),)
    # Uploaded files are left where they arrived, as copying them would hold up the loop.
    parameters, others = split(wire, [_PARAMETERS], _MAX_FILES)
    kept: list[Incoming] = [*others]
    files = {}
    for entry in parameters:
        match split(entry, (_KEY, _VALUE), 8):
            case [key], [value], [] if bytes(key[:5]) == b"file:" and len(key) < 4096:
                match split(value, [_BYTES_PARAM], 8):
                    case [content], []:
                        files[str(key[5:], "utf-8", "replace")] = content
                        continue
        kept += opening(_PARAMETERS, len(entry)), entry
    check_size("the request, apart from its files, takes", kept, _MAX_LOAD_BYTES)
    return parse(pb.RepositoryModelLoadRequest, b"".join(kept)), files


def handlers(server: ServerApi) -> dict[str, dict[str, Handler]]:
    """By the API's name in --grpc-restricted-protocol, and then by the method's."""
    control, regions = server.control, server.shared_memory

    async def index(request: pb.RepositoryIndexRequest) -> Fields:
        _check_no_repository(request.repository_name)
        return {"models": await control.index(request.ready)}

    async def load(request: pb.RepositoryModelLoadRequest, files: dict[str, Any]) -> None:
        _check_no_repository(request.repository_name)
        config = None
        for name, value in plain_values(request.parameters).items():
            if name == "config" and isinstance(value, str):
                config = value
            else:
                raise invalid(
                    f"cannot use the load parameter {name!r:.80}; a load takes 'config' as "
                    "string_param and 'file:<path>' as bytes_param"
                )
        await control.load_model(request.model_name, config, files or None)

    async def unload(request: pb.RepositoryModelUnloadRequest) -> None:
        _check_no_repository(request.repository_name)
        dependents = plain_values(request.parameters).get("unload_dependents", False)
        await control.unload_model(request.model_name, switch("unload_dependents", dependents))

    def trace(request: pb.TraceSettingRequest) -> Fields:
        changes = {name: _trace_value(name, s.value[:]) for name, s in request.settings.items()}
        settings = control.trace_settings(request.model_name, changes)
        lists = {name: v if isinstance(v, list) else [str(v)] for name, v in settings.items()}
        return {"settings": {name: {"value": values} for name, values in lists.items()}}

    def logging(request: pb.LogSettingsRequest) -> Fields:
        settings = control.log_settings(plain_values(request.settings))
        fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
        return {"settings": {name: {fields[type(v)]: v} for name, v in settings.items()}}

    return {
        "health": {
            "ServerLive": lambda _: {"live": server.live},
            "ServerReady": lambda _: {"ready": server.ready},
            "ModelReady": lambda r: {"ready": server.is_model_ready(r.name, r.version)},
        },
        "metadata": {
            "ServerMetadata": lambda _: control.server_metadata(),
            "ModelMetadata": lambda r: control.model_metadata(r.name, r.version),
        },
        "model-config": {
            "ModelConfig": lambda r: {"config": server.model(r.name, r.version).config}
        },
        "statistics": {
            "ModelStatistics": lambda r: {"model_stats": control.statistics(r.name, r.version)}
        },
        "model-repository": {
            "RepositoryIndex": index,
            "RepositoryModelLoad": load,
            "RepositoryModelUnload": unload,
        },
        "shared-memory": {
            "SystemSharedMemoryStatus": lambda r: _by_name(regions.status("system", r.name)),
            "SystemSharedMemoryRegister": lambda r: regions.register_system(
                r.name, r.key, r.offset, r.byte_size
            ),
            "SystemSharedMemoryUnregister": lambda r: regions.unregister("system", r.name),
            "CudaSharedMemoryStatus": lambda r: _by_name(regions.status("cuda", r.name)),
            "CudaSharedMemoryRegister": lambda r: regions.register_cuda(
                r.name, r.raw_handle, r.device_id, r.byte_size
            ),
            "CudaSharedMemoryUnregister": lambda r: regions.unregister("cuda", r.name),
        },
        "trace": {"TraceSetting": trace},
        "logging": {"LogSettings": logging},
    }


def _check_no_repository(name: str) -> None:
    if name:
        raise ServingError(
            "'repository_name' is not supported; leave it empty to use all repositories",
            Code.UNSUPPORTED,
        )


def _by_name(regions: list[Fields]) -> Fields:
    return {"regions": {region["name"]: region for region in regions}}


def _trace_value(name: str, values: list[str]) -> list[str] | str | None:
    """Every setting is a list on the wire; the tracer takes the forms of the HTTP API."""
    if not values or name == "trace_level":
        return values or None
    if len(values) > 1:
        raise invalid(f"the trace setting {name!r:.80} takes one value, not {len(values)}")
    return values[0]
