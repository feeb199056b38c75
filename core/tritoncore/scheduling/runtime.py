"""What the schedulers of all models share."""

from __future__ import annotations

import asyncio
import logging
from threading import Lock
from typing import TYPE_CHECKING

from tritoncore.metrics import Metrics
from tritoncore.metrics.tracing import Tracer
from tritoncore.policies.rate_limiter import RateLimiter
from tritoncore.scheduling.alarms import Alarms
from tritoncore.scheduling.budget import Budget
from tritoncore.scheduling.cache import ResponseCache
from tritoncore.scheduling.lookup import Models
from tritoncore.scheduling.mailbox import Mailbox
from tritoncore.scheduling.waiting import WaitingRooms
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
        self.budget = budget = Budget(settings.max_held_bytes)
        self.waiting = WaitingRooms(budget, metrics, self.alarms)
        self.fatal_reason = ""
        metrics.watch("tritoncore_held_bytes", "Bytes of requests held", lambda: budget.held)
        if cache.limit:
            metrics.watch(
                "nv_cache_util", "Share of the cache in use", lambda: cache.nbytes / cache.limit
            )
            metrics.watch("nv_cache_num_entries", "Responses in the cache", cache.entry_count)

    def report_fatal(self, reason: str) -> None:
        logger.error("The server is no longer live and must be restarted: %s", reason)
        self.fatal_reason = reason
