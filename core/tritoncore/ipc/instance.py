"""An instance whose batches run in a child, and the one policy for restarting. Loop only.

A lost child is replaced at once, and requests wait for that. If it fails, they are refused with
the cause, while the attempts go on at growing intervals for as long as it takes.
"""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from tritoncore.backend import BackendContext, Batch, InstanceContext
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.ipc.child import Child, during_load
from tritoncore.ipc.executions import Execution

_FIRST_DELAY_SECS = 0.25
_LONGEST_DELAY_SECS = 8.0
_STABLE_SECS = 30.0
"""A child that has lived this long, or has finished a batch, is not in a crash loop."""


def restart_attempts(backend: BackendContext) -> int | None:
    """How many restarts in a row may fail. None for no limit."""
    text = backend.config.get("restart-attempts")
    if text is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise invalid(
            f"--backend-config restart-attempts is '{text}'; it must be a whole number, 0 or more"
        )
    return int(text)


class ChildInstance(ABC):
    """It is an `Instance` for the server, and the `Owner` of its executions."""

    def __init__(self, context: InstanceContext, attempts: int | None) -> None:
        self.context = context
        self.model_name = context.model.name
        self.timeout_secs = context.model.execute_timeout_secs
        self.uses_gpu = context.kind != "CPU"
        self.max_concurrency = 1
        self.is_pipelined = False
        self.child: Child | None = None
        self._attempts = attempts
        self._since = self._delay = 0.0
        self._failure = ""
        self._restarter: asyncio.Task[None] | None = None
        self._not_restarting = asyncio.Event()

    @abstractmethod
    async def open(self) -> Child:
        """Readies the instance in a child, or raises and leaves nothing behind.

        On a restart, `self.child` is still the child that was lost.
        """

    @abstractmethod
    async def close(self, child: Child) -> None:
        """Leaves the child, which may have been lost."""

    @abstractmethod
    def log_stack(self) -> None:
        """Logs where the instance is in its load or its run."""

    @abstractmethod
    def on_overdue(self, execution: Execution) -> None: ...

    @abstractmethod
    def on_abandoned(self, execution: Execution) -> None:
        """The child has been told."""

    def submit(self, child: Child, requests: Batch) -> Execution:
        return child.executions.start(requests, self)

    async def execute(self, requests: Batch) -> None:
        delivered = False
        while not delivered:
            if not self._not_restarting.is_set():
                await self._not_restarting.wait()
            child = self.child
            if child is None or not child.usable:
                message = f"model '{self.model_name}' cannot run: {self._failure}"
                raise ServingError(message, Code.UNAVAILABLE)
            delivered = await self.submit(child, requests).free

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """What `tritoncore_instance` returns."""
        try:
            await during_load(self.context.model, self._connect, self.log_stack)
            yield self
        finally:
            if self.child:
                self.child.on_lost.discard(self._on_lost)
            if self._restarter:
                self._restarter.cancel()
                await asyncio.wait([self._restarter])
            if self.child:
                await self.close(self.child)

    async def _connect(self) -> None:
        self.child = child = await self.open()
        self._since, self._failure = time.monotonic(), ""
        if child.usable:
            child.on_lost.add(self._on_lost)
            self._not_restarting.set()
        else:
            self._on_lost()

    def _on_lost(self) -> None:
        assert self.child
        self._not_restarting.clear()
        self.context.health.down(f"the process of instance '{self.context.name}' has ended")
        self._restarter = asyncio.create_task(self._restart(self.child))

    async def _restart(self, lost: Child) -> None:
        name, health, logger = self.context.name, self.context.health, self.context.model.logger
        fate = await asyncio.shield(lost.ended)
        reason = f"the process of instance '{name}' {fate}"
        health.down(reason)
        if lost.executions.completed or time.monotonic() - self._since > _STABLE_SECS:
            self._delay = 0
        for _ in itertools.count() if self._attempts is None else range(self._attempts):
            await asyncio.sleep(self._delay)
            self._delay = min(max(2 * self._delay, _FIRST_DELAY_SECS), _LONGEST_DELAY_SECS)
            try:
                await self._connect()
            except Exception as error:
                reason = f"instance '{name}' {fate} and cannot restart: {error}"
                if reason != self._failure:
                    logger.error("%s", reason)
                self._refuse(reason)
                health.failing(reason)
            else:
                if self._not_restarting.is_set():
                    health.up()
                return
        self._refuse(reason)
        health.dead(f"{reason}; it has used up its restart-attempts")

    def _refuse(self, reason: str) -> None:
        self._failure = reason
        self._not_restarting.set()
