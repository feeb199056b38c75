"""The table of gRPC methods, and the one place where access to them is checked."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from tritoncore.api import Code, ServerApi, ServingError
from tritoncore.errors import shutting_down
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.http2 import calls
from tritoncore_frontends.http2.calls import Incoming, Metadata, Method, Streaming, Unary, UnaryCall
from tritoncore_frontends.kserve.grpc import control, health, reflection
from tritoncore_frontends.kserve.grpc import inference_pb2 as pb
from tritoncore_frontends.kserve.grpc.inference import Inference
from tritoncore_frontends.kserve.grpc.stream import stream_infer

_PROBES = (b"/ServerLive", b"/ServerReady", b".Health/Check", b".Health/Watch")


class Service:
    def __init__(self, server: ServerApi, inference: Inference, access: Access) -> None:
        self._access = access
        self._tasks: set[asyncio.Task[None]] = set()
        stopping = inference.stopping
        triton = "/inference.GRPCInferenceService/"
        watch = partial(health.watch, server, stopping)
        methods: dict[str, tuple[str, Method]] = {
            f"{triton}ModelInfer": ("inference", Unary(inference.model_infer)),
            f"{triton}ModelStreamInfer": ("inference", Streaming(partial(stream_infer, inference))),
            "/grpc.health.v1.Health/Check": ("health", Unary(partial(health.check, server))),
            "/grpc.health.v1.Health/Watch": ("health", Streaming(watch)),
        }
        for version in ("v1", "v1alpha"):
            path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
            methods[path] = "", Streaming(partial(calls.until, stopping, reflection.reflect))
        for api, handlers in control.handlers(server).items():
            for name, handler in handlers.items():
                methods[triton + name] = api, Unary(partial(self._start, name, handler))
        self._methods = {
            path.encode(): (api if access.restricts(api) else "", method)
            for path, (api, method) in methods.items()
        }

    def route_with_keys(self, path: bytes, metadata: Metadata) -> Method:
        """Takes the place of `route` on a server that has API keys."""
        assert self._access.keys is not None
        if not path.endswith(_PROBES):
            self._access.keys.check(metadata.get(b"authorization", b""), "grpc")
        return self.route(path, metadata)

    def route(self, path: bytes, metadata: Metadata) -> Method:
        try:
            restricted_api, method = self._methods[path]
        except KeyError:
            name = path[:200].decode(errors="replace")
            raise ServingError(f"there is no method {name!r}", Code.UNSUPPORTED) from None
        if restricted_api:
            self._access.check(restricted_api, {n.decode(): value for n, value in metadata.items()})
        return method

    def _start(self, name: str, handler: control.Handler, call: UnaryCall, wire: Incoming) -> None:
        # The task outlives a client that leaves: a load abandoned halfway would help nobody.
        task = asyncio.create_task(_answer(name, handler, call, wire))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _answer(name: str, handler: control.Handler, call: UnaryCall, wire: Incoming) -> None:
    try:
        outcome = handler(*control.arguments(name, wire))
        fields = await outcome if isinstance(outcome, Awaitable) else outcome
        call.reply(getattr(pb, f"{name}Response")(**fields or {}).SerializeToString())
    except asyncio.CancelledError:
        call.fail(shutting_down())
    except Exception as error:
        call.fail(calls.reportable(error))
