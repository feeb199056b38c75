"""The one facade: frontends, backends' nested calls and the embedded `Server` all come here."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from time import monotonic
from typing import Any, cast

from tritoncore.backend.request import Request
from tritoncore.backend.services import MetricFamily, MetricKind
from tritoncore.devices.driver import reporting_fatal_errors
from tritoncore.devices.gpus import inventory
from tritoncore.errors import Code, ServingError, as_serving_error
from tritoncore.messages import Call, InferRequest, InferResponse, OnResponse, Window
from tritoncore.metrics import Metrics
from tritoncore.metrics.tracing import Tracer
from tritoncore.repository import Repository
from tritoncore.scheduling import Runtime, ServedModel
from tritoncore.scheduling.draining import abandon, wait_until
from tritoncore.scheduling.job import Job
from tritoncore.settings import Settings

logger = logging.getLogger(__name__)

EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "cuda_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
)


class Engine:
    """Make it on a running loop, and use it there. It implements the backends' `Services`."""

    def __init__(self, settings: Settings, backends: Mapping[str, object] | None = None) -> None:
        self.settings = settings
        self.stream_window = settings.stream_window
        self.loop = asyncio.get_running_loop()
        self.metrics = Metrics(settings)
        self.tracer = Tracer(settings)
        self.runtime = Runtime(settings, self.metrics, self.tracer)
        self.repository = Repository(self, self.runtime, settings, backends or {})
        self.runtime.find = self.repository.find
        self._resources = ExitStack()
        self._resources.callback(self.runtime.alarms.close)
        self._resources.enter_context(reporting_fatal_errors(self.report_fatal))
        self._started = False
        self._stopping = False
        self._refusing = False

    @property
    def live(self) -> bool:
        return not self.runtime.fatal_reason

    @property
    def ready(self) -> bool:
        return self.live and not self._stopping and self.repository.ready

    def metadata(self) -> dict[str, Any]:
        version = metadata.version("tritoncore")
        return {"name": self.settings.id, "version": version, "extensions": list(EXTENSIONS)}

    def model(self, name: str, version: str = "") -> ServedModel:
        return self.repository.find(name, version)

    def is_model_ready(self, name: str, version: str = "") -> bool:
        return self.repository.is_ready(name, version)

    def submit(
        self,
        request: InferRequest,
        on_response: OnResponse,
        *,
        window: Window | None = None,
        parents: Sequence[Request] = (),
    ) -> Call:
        callers = cast("Sequence[Job]", parents)
        continuing = 0 if request.sequence_start else request.sequence_id
        namespace = callers[0].model.namespace if callers else None
        try:
            model = self.runtime.route(
                request.model_name, request.model_version, continuing, namespace
            )
        except ServingError:
            if self._refusing and not callers:
                raise _shutting_down() from None
            loading = self.repository.load_on_demand(request.model_name)
            if loading is None:
                raise

            def accept() -> Call:
                loaded = self.repository.find(request.model_name, request.model_version, namespace)
                return loaded.accept(request, on_response, window, callers)

            return _AfterLoading(self.runtime, loading, accept, request, on_response)
        if self._refusing and not callers and not (continuing and model.continues(continuing)):
            model.stats.record_failure("REJECTED", 0)
            raise _shutting_down()
        return model.accept(request, on_response, window, callers)

    def count_refusal(self, model_name: str, model_version: str = "") -> None:
        """Counts a request that a frontend refused before `submit`."""
        with suppress(ServingError):
            self.model(model_name, model_version).stats.record_failure("OTHER", 0)

    def hold_bytes(self, count: int) -> None:
        """For a body that is still being read. Raises if the server holds too much already."""
        self.runtime.hold_bytes(count)

    def release_bytes(self, count: int) -> None:
        self.runtime.held_bytes -= count

    async def load_model(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        if self._refusing:
            raise _shutting_down()
        await self.repository.load(name, config, files)

    async def unload_model(self, name: str, unload_dependents: bool = False) -> None:
        await self.repository.unload(name, unload_dependents)

    def metric_family(self, name: str, description: str, kind: MetricKind) -> MetricFamily:
        return self.metrics.family(name, description, kind)

    def report_fatal(self, reason: str) -> None:
        self.runtime.report_fatal(reason)

    async def start(self) -> None:
        logger.info("%s", (await asyncio.to_thread(inventory)).describe())
        await self.repository.start()
        self._started = True

    async def stop(self) -> None:
        """Lets accepted work finish and unloads every model, within `exit_timeout_secs`."""
        timeout = self.settings.exit_timeout_secs
        deadline = monotonic() + timeout
        # Requests may not use up the time that models need to finalise.
        work_deadline = deadline - min(timeout / 4, 5)
        self._stopping = True
        if self._started:
            await asyncio.sleep(min(self.settings.exit_delay_secs, work_deadline - monotonic()))
        self._refusing = True

        def models() -> list[ServedModel]:
            return [*self.repository.models(), *self.runtime.draining]

        if not await wait_until(
            lambda: not any(model.is_busy for model in models()), work_deadline - monotonic()
        ):
            logger.warning("Work is still under way, and --exit-timeout-secs is nearly over")
            for model in models():
                abandon(model.jobs, "the server shut down")
        try:
            await self.repository.stop(max(deadline - monotonic(), 0))
        finally:
            self._resources.close()
            await asyncio.to_thread(self.tracer.close)


def _shutting_down() -> ServingError:
    return ServingError("the server is shutting down; try another", Code.UNAVAILABLE)


class _AfterLoading:
    """The `Call` of a request that waits for its model to be loaded on demand."""

    def __init__(
        self,
        runtime: Runtime,
        loading: Awaitable[None],
        accept: Callable[[], Call],
        request: InferRequest,
        on_response: OnResponse,
    ) -> None:
        # Others may be waiting for the same load, so cancelling must not reach it.
        self._loaded = asyncio.shield(loading)
        runtime.hold_bytes(request.nbytes)
        self._call: Call | None = None
        self._cancelled = False

        def go_on(loaded: asyncio.Future[None]) -> None:
            runtime.held_bytes -= request.nbytes
            try:
                if self._cancelled or loaded.cancelled():
                    raise ServingError("the request was cancelled", Code.CANCELLED)
                loaded.result()
                self._call = accept()
            except Exception as raised:
                name, version, error = request.model_name, request.model_version, raised
                on_response(
                    InferResponse(name, version, request.id, {}, None, as_serving_error(error))
                )

        self._loaded.add_done_callback(go_on)

    def cancel(self) -> None:
        self._cancelled = True
        self._loaded.cancel()
        if self._call:
            self._call.cancel()

    def mark_read(self) -> None:
        if self._call:
            self._call.mark_read()
