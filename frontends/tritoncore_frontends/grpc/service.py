"""The table of gRPC methods, and the one place where access to them is checked."""

import argparse
import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import Message

from tritoncore.errors import Code, ServingError, shutting_down
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.grpc import health, reflection
from tritoncore_frontends.grpc import inference_pb2 as pb
from tritoncore_frontends.grpc.calls import (
    Incoming,
    Metadata,
    Method,
    Streaming,
    Unary,
    UnaryCall,
    parse,
    reportable,
)
from tritoncore_frontends.grpc.control import Control
from tritoncore_frontends.grpc.infer_stream import InferStream
from tritoncore_frontends.grpc.inference import Inference

if TYPE_CHECKING:
    from tritoncore.engine import Engine

_Request = TypeVar("_Request", bound=Message)


class Service:
    def __init__(self, engine: "Engine", options: argparse.Namespace, access: Access) -> None:
        self._access = access
        self._tasks: set[asyncio.Task[Message]] = set()
        shared_memory = engine.shared_memory
        inference = Inference(engine, options, shared_memory, access.secret_headers)
        control = Control(engine, shared_memory)

        # By the API names that --grpc-restricted-protocol uses.
        plain: dict[str, dict[str, Callable[[Any], Any]]] = {
            "health": {
                "ServerLive": control.server_live,
                "ServerReady": control.server_ready,
                "ModelReady": control.model_ready,
            },
            "metadata": {
                "ServerMetadata": control.server_metadata,
                "ModelMetadata": control.model_metadata,
            },
            "model-config": {"ModelConfig": control.model_config},
            "statistics": {"ModelStatistics": control.model_statistics},
            "model-repository": {
                "RepositoryIndex": control.repository_index,
                "RepositoryModelLoad": control.load_model,
                "RepositoryModelUnload": control.unload_model,
            },
            "shared-memory": {
                "SystemSharedMemoryStatus": control.system_region_status,
                "SystemSharedMemoryRegister": control.register_system_region,
                "SystemSharedMemoryUnregister": control.unregister_system_region,
                "CudaSharedMemoryStatus": control.cuda_region_status,
                "CudaSharedMemoryRegister": control.register_cuda_region,
                "CudaSharedMemoryUnregister": control.unregister_cuda_region,
            },
            "trace": {"TraceSetting": control.trace_setting},
            "logging": {"LogSettings": control.log_settings},
        }
        triton = "/inference.GRPCInferenceService/"
        methods: dict[str, tuple[str, Method]] = {
            f"{triton}ModelInfer": ("inference", Unary(inference.model_infer)),
            f"{triton}ModelStreamInfer": ("inference", Streaming(partial(InferStream, inference))),
            "/grpc.health.v1.Health/Check": ("health", Unary(partial(health.check, engine))),
            "/grpc.health.v1.Health/Watch": ("health", Streaming(partial(health.Watch, engine))),
        }
        for version in ("v1", "v1alpha"):
            path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
            methods[path] = "", Streaming(reflection.Reflection)
        for api, handlers in plain.items():
            for name, handler in handlers.items():
                answer = partial(self._answer, getattr(pb, f"{name}Request"), handler)
                methods[triton + name] = api, Unary(answer)
        self._methods = {
            path.encode(): (api if access.restricts(api) else "", method)
            for path, (api, method) in methods.items()
        }

    def route(self, path: bytes, metadata: Metadata) -> Method:
        try:
            restricted_api, method = self._methods[path]
        except KeyError:
            name = path[:200].decode(errors="replace")
            raise ServingError(f"there is no method {name!r}", Code.UNSUPPORTED) from None
        if restricted_api:
            self._access.check(restricted_api, dict(metadata))
        return method

    def _answer(
        self,
        request_type: type[_Request],
        handler: Callable[[_Request], Message | Coroutine[Any, Any, Message]],
        call: UnaryCall,
        message: Incoming,
    ) -> None:
        response = handler(parse(request_type, message))
        if isinstance(response, Message):
            call.reply(response.SerializeToString())
            return
        # The task outlives a client that leaves: a load abandoned halfway would help nobody.
        task = asyncio.create_task(response)
        self._tasks.add(task)
        task.add_done_callback(partial(self._on_task_done, call))

    def _on_task_done(self, call: UnaryCall, task: asyncio.Task[Message]) -> None:
        self._tasks.discard(task)
        try:
            call.reply(task.result().SerializeToString())
        except asyncio.CancelledError:
            call.fail(shutting_down())
        except Exception as error:
            call.fail(reportable(error))
