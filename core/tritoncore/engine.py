"""The one facade: frontends, backends' nested calls and the embedded `Server` all come here."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from time import monotonic

import numpy as np

from tritoncore.backend.request import Request
from tritoncore.control import EngineControl
from tritoncore.devices.cgroups import memory_limit
from tritoncore.devices.driver import peer_access, reporting_fatal_errors
from tritoncore.devices.gpus import inventory
from tritoncore.devices.memory import limit_pools
from tritoncore.errors import ServingError, shutting_down
from tritoncore.messages import Call, InferRequest, InferResponse, OnResponse, Window
from tritoncore.metrics import Metrics
from tritoncore.metrics.registry import Series
from tritoncore.metrics.tracing import Tracer
from tritoncore.repository import Repository
from tritoncore.scheduling import Runtime, ServedModel
from tritoncore.scheduling.budget import Account
from tritoncore.scheduling.draining import abandon, wait_until
from tritoncore.scheduling.job import Job
from tritoncore.settings import Settings
from tritoncore.shared_memory.registry import SharedMemory

logger = logging.getLogger(__name__)


class Engine:
    """The `ServerApi`, and the backends' `Services`. Make it on a loop, and use it there."""

    def __init__(self, settings: Settings, backends: Mapping[str, object] | None = None) -> None:
        if not settings.max_held_bytes:
            settings = replace(settings, max_held_bytes=min(memory_limit() // 4, 4 << 30))
        self.settings = settings
        self.stream_window = settings.stream_window
        self.loop = asyncio.get_running_loop()
        self.metrics = Metrics(settings)
        self.tracer = Tracer(settings)
        self.runtime = Runtime(settings, self.metrics, self.tracer)
        self.repository = Repository(self, self.runtime, settings, backends or {})
        self.runtime.models = self.repository
        self.control = EngineControl(settings, self.repository, self.metrics, self.tracer)
        self.shared_memory = SharedMemory(settings.allow_client_shm)
        self.models = self.repository.models
        self.is_model_ready = self.repository.is_ready
        self.load_model, self.unload_model = self.control.load_model, self.control.unload_model
        self.metric_family = self.metrics.family
        self.report_fatal = self.runtime.report_fatal
        self._frontends_account = Account(self.runtime.budget)
        limit_pools(settings.pinned_memory_pool_byte_size, settings.cuda_memory_pool_byte_size)
        peer_access.is_allowed = settings.enable_peer_access
        self._resources = ExitStack()
        self._resources.callback(self.runtime.alarms.close)
        self._resources.enter_context(reporting_fatal_errors(self.report_fatal))
        self._started = False
        self._stopping = False
        self._refusing = False
        self._send_aways: list[Callable[[float], Awaitable[None]]] = []

    @property
    def live(self) -> bool:
        return not self.runtime.fatal_reason

    @property
    def ready(self) -> bool:
        return self.live and not self._stopping and self.repository.ready

    def model(self, name: str, version: str = "") -> ServedModel:
        return self.repository.find(name, version)

    async def require_model(self, name: str, version: str = "") -> ServedModel:
        try:
            return self.model(name, version)
        except ServingError:
            outcome: asyncio.Queue[InferResponse | None] = asyncio.Queue()
            call = self.runtime.waiting.wait(
                self.repository,
                InferRequest(name, {}, version),
                lambda since: outcome.put_nowait(None),
                outcome.put_nowait,
            )
            if call is None:
                raise
        try:
            if (refusal := await outcome.get()) and refusal.error:
                raise refusal.error
        finally:
            call.cancel()
        return self.model(name, version)

    def submit(
        self,
        request: InferRequest,
        on_response: OnResponse,
        *,
        window: Window | None = None,
        parents: Sequence[Request] = (),
    ) -> Call:
        callers: Sequence[Job] = parents  # type: ignore[assignment]
        name, version = request.model_name, request.model_version
        namespace = callers[0].owner.namespace if callers else None
        if request.sequence_id and not request.sequence_start:
            model = self.repository.find_sequence(name, version, namespace, request.sequence_id)
            if model:
                return model.accept(request, on_response, window, callers)
        if self._refusing and not callers:
            with suppress(ServingError):
                self.model(name, version).stats.record_failure("REJECTED", 0)
            raise shutting_down()
        try:
            model = self.repository.choose(name, version, namespace, request.sequence_id)
        except ServingError:
            proceed = partial(self._accept_loaded, request, on_response, window, callers, namespace)
            call = self.runtime.waiting.wait(
                self.repository, request, proceed, on_response, callers
            )
            if call is None:
                raise
            return call
        return model.accept(request, on_response, window, callers)

    def _accept_loaded(
        self,
        request: InferRequest,
        on_response: OnResponse,
        window: Window | None,
        callers: Sequence[Job],
        namespace: str | None,
        waiting_since: int,
    ) -> Job:
        name, version = request.model_name, request.model_version
        model = self.repository.choose(name, version, namespace, request.sequence_id)
        return model.accept(request, on_response, window, callers, waiting_since)

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        # The window bounds the queue.
        responses: asyncio.Queue[InferResponse] = asyncio.Queue()
        call = self.submit(request, responses.put_nowait, window=self.stream_window)
        return self._read(call, responses)

    async def _read(
        self, call: Call, responses: asyncio.Queue[InferResponse]
    ) -> AsyncGenerator[InferResponse, None]:
        ended = False
        try:
            while not ended:
                response = await responses.get()
                ended = response.final
                if response.error is not None:
                    raise response.error
                if response.outputs or response.parameters or not ended:
                    yield response
                if not ended:
                    call.mark_read()
        finally:
            if not ended:
                call.cancel()

    def before_refusing(self, send_away: Callable[[float], Awaitable[None]]) -> None:
        self._send_aways.append(send_away)

    def count_refusal(self, model_name: str, model_version: str = "") -> None:
        with suppress(ServingError):
            self.model(model_name, model_version).stats.record_failure("OTHER", 0)

    def request_memory(self, model_name: str, model_version: str, size: int) -> memoryview:
        try:
            allocate = self.model(model_name, model_version).allocator
        except ServingError:
            allocate = None  # It is for `submit` to refuse the request, or to load the model.
        try:
            if allocate is not None:
                room = allocate(size).data
                if room.readonly or (room.format, room.shape, room.strides) != ("B", (size,), (1,)):
                    raise TypeError(f"it must give a writable, contiguous array of {size} uint8")
                return room
        except Exception:
            logger.exception("The allocator of model '%s' failed", model_name)
        return np.empty(size, np.uint8).data

    def hold_bytes(self, count: int) -> None:
        self._frontends_account.admit(count, count)

    def release_bytes(self, count: int) -> None:
        self._frontends_account.add(-count)

    def add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        self.metrics.watch(name, description, read)

    def add_counter(self, name: str, description: str, read: Callable[[], Series]) -> None:
        self.metrics.watch_series(name, "counter", description, read)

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
            delay = min(self.settings.exit_delay_secs, work_deadline - monotonic())
            # Until the balancer has noticed, a client that is sent away would only come back.
            await asyncio.sleep(delay * 2 / 3)
            leaving = [send_away(delay / 3) for send_away in self._send_aways]
            await asyncio.gather(asyncio.sleep(delay / 3), *leaving)
        self._refusing = True
        self.control.accepts_loads = False

        models, waiting = self.repository.copies, self.runtime.waiting
        if not await wait_until(
            lambda: not (waiting or any(model.is_busy for model in models())),
            work_deadline - monotonic(),
        ):
            logger.warning("Work is still under way, and --exit-timeout-secs is nearly over")
            waiting.abandon(shutting_down())
            for model in models():
                abandon(model.jobs, "the server shut down")
        try:
            await self.repository.stop(max(deadline - monotonic(), 0))
        finally:
            self._resources.close()
            await asyncio.to_thread(self.tracer.close)
