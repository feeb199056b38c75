"""What the schedulers of all models share."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from threading import Lock
from typing import TYPE_CHECKING

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferRequest, OnResponse, Window
from tritoncore.metrics import Metrics
from tritoncore.metrics.tracing import Tracer
from tritoncore.policies.rate_limiter import RateLimiter
from tritoncore.scheduling.alarms import Alarms
from tritoncore.scheduling.cache import ResponseCache
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.lookup import Models
from tritoncore.scheduling.mailbox import Mailbox
from tritoncore.scheduling.waiting import WaitingCall
from tritoncore.settings import Settings

if TYPE_CHECKING:
    from tritoncore.scheduling.dispatcher import Dispatcher

logger = logging.getLogger(__name__)


class Runtime:
    models: Models
    """The engine sets it."""

    def __init__(self, settings: Settings, metrics: Metrics, tracer: Tracer) -> None:
        self.settings = settings
        self.metrics = metrics
        self.tracer = tracer
        self.loop = asyncio.get_running_loop()
        self.mailbox = Mailbox(self.loop)
        self.alarms = Alarms(self.loop)
        self.cache = cache = ResponseCache(settings.response_cache_bytes)
        # One lock for every queue, so that claiming a batch and its resources is a single step.
        # It is held for microseconds, and never around a callback or a backend's code.
        self.lock = Lock()
        self.limiter = RateLimiter(settings.rate_limit_resource)
        self.limited: list[Dispatcher] = []
        self.waiting: set[WaitingCall] = set()
        self.held_bytes = 0
        self.fatal_reason = ""
        metrics.watch("tritoncore_held_bytes", "Bytes of requests held", lambda: self.held_bytes)
        if cache.limit:
            metrics.watch(
                "nv_cache_util", "Share of the cache in use", lambda: cache.nbytes / cache.limit
            )
            metrics.watch("nv_cache_num_entries", "Responses in the cache", cache.entry_count)

    def hold_bytes(self, count: int) -> None:
        limit = self.settings.max_held_bytes
        if self.held_bytes + count > limit:
            raise ServingError(
                f"the server holds {self.held_bytes} bytes of requests, and {count} more would "
                f"pass its limit of {limit} (--max-held-bytes)",
                Code.TOO_LARGE if count > limit else Code.UNAVAILABLE,
            )
        self.held_bytes += count

    def report_fatal(self, reason: str) -> None:
        logger.error("The server is no longer live and must be restarted: %s", reason)
        self.fatal_reason = reason

    def accept_when_loaded(
        self,
        request: InferRequest,
        on_response: OnResponse,
        window: Window | None,
        parents: Sequence[Job],
        namespace: str | None,
    ) -> WaitingCall | None:
        """For a request whose model was not found. None if it is not on its way either."""
        loading = self.models.load_on_demand(request.model_name)
        if loading is None:
            return None

        def accept() -> Job:
            model = self.models.find(request.model_name, request.model_version, namespace)
            return model.accept(request, on_response, window, parents)

        def end_wait() -> None:
            self.held_bytes -= request.nbytes
            self.waiting.remove(call)

        if parents:
            self.held_bytes += request.nbytes
        else:
            self.hold_bytes(request.nbytes)
        call = WaitingCall(loading, end_wait, accept, request, on_response, parents)
        self.waiting.add(call)
        return call
