"""Every method of the inference service but inference itself: a message in, a message out."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from google.protobuf.json_format import ParseDict

from tritoncore import logs
from tritoncore.api import SharedMemory
from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.common.parameters import switch
from tritoncore_frontends.grpc import inference_pb2 as pb
from tritoncore_frontends.grpc.decoding import plain_values

if TYPE_CHECKING:
    from tritoncore.engine import Engine


class Control:
    def __init__(self, engine: "Engine", shared_memory: SharedMemory) -> None:
        self._engine = engine
        self._shared_memory = shared_memory

    def server_live(self, _: pb.ServerLiveRequest) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=self._engine.live)

    def server_ready(self, _: pb.ServerReadyRequest) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._engine.ready)

    def model_ready(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        ready = self._engine.is_model_ready(request.name, request.version)
        return pb.ModelReadyResponse(ready=ready)

    def server_metadata(self, _: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(**self._engine.control.server_metadata())

    def model_metadata(self, request: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        model = self._engine.model(request.name, request.version)
        repository = self._engine.repository
        versions = [model.version] if request.version else repository.versions(request.name)
        return pb.ModelMetadataResponse(**model.metadata(), versions=versions)

    def model_config(self, request: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        model = self._engine.model(request.name, request.version)
        return pb.ModelConfigResponse(config=model.config)

    def model_statistics(self, request: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        engine = self._engine
        if not request.name:
            models = list(engine.repository.models())
        else:
            models = [engine.model(request.name, request.version)]
            if not request.version:
                versions = engine.repository.versions(request.name)
                models = [engine.model(request.name, version) for version in versions]
        statistics = {"model_stats": engine.metrics.statistics(models)}
        return ParseDict(statistics, pb.ModelStatisticsResponse())

    async def repository_index(
        self, request: pb.RepositoryIndexRequest
    ) -> pb.RepositoryIndexResponse:
        _check_no_repository(request.repository_name)
        models = await self._engine.repository.index(request.ready)
        return ParseDict({"models": models}, pb.RepositoryIndexResponse())

    async def load_model(
        self, request: pb.RepositoryModelLoadRequest
    ) -> pb.RepositoryModelLoadResponse:
        _check_no_repository(request.repository_name)
        config, files = None, {}
        for name, value in plain_values(request.parameters).items():
            if name == "config" and isinstance(value, str):
                config = value
            elif name.startswith("file:") and isinstance(value, bytes):
                files[name.removeprefix("file:")] = value
            else:
                raise invalid(
                    f"cannot use the load parameter {name!r:.80}; a load takes 'config' as "
                    "string_param and 'file:<path>' as bytes_param"
                )
        await self._engine.load_model(request.model_name, config, files or None)
        return pb.RepositoryModelLoadResponse()

    async def unload_model(
        self, request: pb.RepositoryModelUnloadRequest
    ) -> pb.RepositoryModelUnloadResponse:
        _check_no_repository(request.repository_name)
        dependents = plain_values(request.parameters).get("unload_dependents", False)
        await self._engine.unload_model(request.model_name, switch("unload_dependents", dependents))
        return pb.RepositoryModelUnloadResponse()

    def system_region_status(
        self, request: pb.SystemSharedMemoryStatusRequest
    ) -> pb.SystemSharedMemoryStatusResponse:
        regions = self._shared_memory.status("system", request.name)
        return pb.SystemSharedMemoryStatusResponse(regions=_by_name(regions))

    def register_system_region(
        self, request: pb.SystemSharedMemoryRegisterRequest
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._shared_memory.register_system(
            request.name, request.key, request.offset, request.byte_size
        )
        return pb.SystemSharedMemoryRegisterResponse()

    def unregister_system_region(
        self, request: pb.SystemSharedMemoryUnregisterRequest
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._shared_memory.unregister("system", request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    def cuda_region_status(
        self, request: pb.CudaSharedMemoryStatusRequest
    ) -> pb.CudaSharedMemoryStatusResponse:
        regions = self._shared_memory.status("cuda", request.name)
        return pb.CudaSharedMemoryStatusResponse(regions=_by_name(regions))

    async def register_cuda_region(
        self, request: pb.CudaSharedMemoryRegisterRequest
    ) -> pb.CudaSharedMemoryRegisterResponse:
        await self._shared_memory.register_cuda(
            request.name, request.raw_handle, request.device_id, request.byte_size
        )
        return pb.CudaSharedMemoryRegisterResponse()

    def unregister_cuda_region(
        self, request: pb.CudaSharedMemoryUnregisterRequest
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        self._shared_memory.unregister("cuda", request.name)
        return pb.CudaSharedMemoryUnregisterResponse()

    def trace_setting(self, request: pb.TraceSettingRequest) -> pb.TraceSettingResponse:
        tracer, model_name = self._engine.tracer, request.model_name
        if model_name:
            self._engine.model(model_name)
        changes = {
            name: _trace_value(name, list(setting.value))
            for name, setting in request.settings.items()
        }
        if changes:
            tracer.update_settings(changes, model_name)
        response = pb.TraceSettingResponse()
        for name, value in tracer.get_settings(model_name).items():
            response.settings[name].value.extend(value if isinstance(value, list) else [str(value)])
        return response

    def log_settings(self, request: pb.LogSettingsRequest) -> pb.LogSettingsResponse:
        if request.settings:
            logs.update_log_settings(plain_values(request.settings))
        fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
        response = pb.LogSettingsResponse()
        for name, value in logs.get_log_settings().items():
            setattr(response.settings[name], fields[type(value)], value)
        return response


def _check_no_repository(name: str) -> None:
    if name:
        raise ServingError(
            "'repository_name' is not supported; leave it empty to use all repositories",
            Code.UNSUPPORTED,
        )


def _by_name(regions: list[dict[str, Any]]) -> Mapping[str, Any]:
    return {region["name"]: region for region in regions}


def _trace_value(name: str, values: list[str]) -> list[str] | str | None:
    """Every setting is a list on the wire; the tracer takes the forms of the HTTP API."""
    if not values or name == "trace_level":
        return values or None
    if len(values) > 1:
        raise invalid(f"the trace setting {name!r:.80} takes one value, not {len(values)}")
    return values[0]
