"""Runs one backend instance: its thread, its executions and its health."""

from __future__ import annotations

import asyncio
import inspect
import logging
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from tritoncore.backend.batch import Batch
from tritoncore.backend.hooks import Instance
from tritoncore.config.schema import ModelInstanceGroup
from tritoncore.errors import ServingError, as_serving_error
from tritoncore.scheduling.job import Child, Job, detached
from tritoncore.scheduling.rate_limiter import Claim
from tritoncore.tensors import on_host

if TYPE_CHECKING:
    from tritoncore.scheduling.dispatcher import Dispatcher
    from tritoncore.scheduling.runtime import Runtime

logger = logging.getLogger(__name__)


class Execution:
    """One call of `execute`."""

    __slots__ = ("ancestors", "batch", "children", "instance", "jobs", "started_ns")

    def __init__(self, instance: InstanceRunner, jobs: list[Job], now: int) -> None:
        self.instance = instance
        self.jobs = jobs
        self.started_ns = now
        self.children: set[Child] | None = None
        self.ancestors: set[Execution] | None = None
        # None once `execute` has returned. The backend may keep or change this list.
        self.batch: Batch | None = Batch(jobs, jobs[0].model.layout)


class InstanceRunner:
    """Implements `InstanceHealth` for the instance that it runs."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        group: ModelInstanceGroup,
        *,
        device_id: int | None = None,
        gpu_uuid: str = "",
        accepts_device_tensors: bool = False,
    ) -> None:
        self.name = name
        self.group = group
        self.device_id = device_id
        self.gpu_uuid = gpu_uuid
        self.concurrency = 1
        self.is_up = True
        self.is_dead = False
        self.retiring = False
        self._reason = self._not_ready = ""
        self.claim: Claim | None = None
        self.dispatcher: Dispatcher | None = None
        self.executions: list[Execution] = []
        self._runtime = runtime
        self._accepts_device_tensors = accepts_device_tensors
        self._is_async = False
        self._inbox: SimpleQueue[Execution | None] = SimpleQueue()
        self._async_inbox: deque[Execution] = deque()
        self._sleepers: list[asyncio.Future[None]] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._closed: Future[None] = Future()
        self._watchdog: asyncio.TimerHandle | None = None
        self._idle_since_ns = monotonic_ns()
        self._idle_ns = self._starved_ns = 0

    async def open(self, enter: Callable[[], AbstractContextManager[Instance]]) -> None:
        opened: Future[None] = Future()
        for future in (opened, self._closed):
            future.set_running_or_notify_cancel()
        # A daemon, so that a stuck model cannot keep the process from exiting.
        self._thread = threading.Thread(
            target=self._live, args=(enter, opened), name=f"instance {self.name}", daemon=True
        )
        self._thread.start()
        try:
            await asyncio.wrap_future(opened)
        except BaseException:
            self._inbox.put(None)
            raise
        self._idle_since_ns = monotonic_ns()

    async def close(self) -> None:
        """An instance whose `execute` is still running is left to close when that returns."""
        self.is_up = False
        if self._watchdog:
            self._watchdog.cancel()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        while self._async_inbox:
            self._conclude(self._async_inbox.popleft(), ServingError("the model was unloaded"))
        self._inbox.put(None)
        if self.executions:
            logger.warning("Instance '%s' is still executing and is left behind", self.name)
        else:
            await asyncio.wrap_future(self._closed)

    def down(self, reason: str) -> None:
        self._set_health(False, reason)

    def up(self) -> None:
        self._set_health(not self.is_dead, self._reason)

    def dead(self, reason: str) -> None:
        self.is_dead = True
        self._set_health(False, reason)

    def set_ready(self, ready: bool, reason: str = "") -> None:
        self._not_ready = "" if ready else reason or f"instance '{self.name}' is not ready"

    @property
    def unready_reason(self) -> str:
        return self._not_ready if self.is_up else self._reason or f"instance '{self.name}' is down"

    def _set_health(self, is_up: bool, reason: str) -> None:
        self.is_up, self._reason = is_up, reason
        if self.dispatcher:
            self.dispatcher.review_instances()

    def idle_times(self) -> tuple[int, int]:
        """Nanoseconds spent idle: in all, and while a request was waiting."""
        ongoing = 0 if self.executions else monotonic_ns() - self._idle_since_ns
        return self._idle_ns + ongoing, self._starved_ns

    def run(self, jobs: list[Job], now: int) -> None:
        """Starts an execution. Called under the runtime's lock, on any thread."""
        execution = Execution(self, jobs, now)
        for job in jobs:
            job.pending = False
            job.execution = execution
            job.started_ns = job.started_ns or now
            if self.gpu_uuid:
                job.gpu_uuid = self.gpu_uuid
        self.executions.append(execution)
        if not self._is_async:
            self._inbox.put(execution)
            return
        self._async_inbox.append(execution)
        mailbox = self._runtime.mailbox
        if threading.get_ident() == mailbox.loop_thread:
            self._rouse(None)
        else:
            mailbox.post(self._rouse, None)

    def _live(
        self, enter: Callable[[], AbstractContextManager[Instance]], opened: Future[None]
    ) -> None:
        try:
            with enter() as instance:
                self._execute: Callable[[Batch], Any] = instance.execute
                self._is_async = inspect.iscoroutinefunction(instance.execute)
                if self._is_async:
                    self.concurrency = getattr(instance, "max_concurrency", 1)
                opened.set_result(None)
                while (execution := self._inbox.get()) is not None:
                    self._execute_here(execution)
        except BaseException as error:
            if not opened.done():
                opened.set_exception(
                    error if isinstance(error, Exception) else as_serving_error(error)
                )
            else:
                logger.exception("Instance '%s' failed to close", self.name)
        finally:
            self.__dict__.pop("_execute", None)
            self._closed.set_result(None)

    def _execute_here(self, execution: Execution) -> None:
        error = None
        try:
            self._execute(self._begin(execution))
        except BaseException as raised:
            error = self._report(raised)
        self._conclude(execution, error)

    def _rouse(self, _: None) -> None:
        """Sees to it that there is a task for each execution."""
        if len(self._tasks) - len(self._sleepers) >= len(self.executions):
            return
        if self._sleepers:
            sleeper = self._sleepers.pop()
            if not sleeper.done():
                sleeper.set_result(None)
        else:
            self._tasks.append(self._runtime.loop.create_task(self._execute_on_loop()))

    async def _execute_on_loop(self) -> None:
        task = asyncio.current_task()
        while True:
            if not self._async_inbox:
                self._sleepers.append(sleeper := self._runtime.loop.create_future())
                await sleeper
                continue
            execution = self._async_inbox.popleft()
            error = None
            try:
                await self._execute(self._begin(execution))
            except GeneratorExit:
                raise
            except BaseException as raised:
                # A backend may also raise CancelledError, for something that it was awaiting.
                if task and task.cancelling():
                    self._conclude(execution, ServingError("the model was unloaded"))
                    raise
                error = self._report(raised)
            self._conclude(execution, error)

    def _begin(self, execution: Execution) -> Batch:
        jobs = execution.jobs
        if len(self.executions) == 1:
            now = monotonic_ns()
            self._idle_ns += now - self._idle_since_ns
            self._starved_ns += now - max(self._idle_since_ns, jobs[0].accepted_ns)
        if not self._accepts_device_tensors:
            for job in jobs:
                if job.has_device_inputs():
                    job.inputs = {name: on_host(tensor) for name, tensor in job.inputs.items()}
        assert execution.batch is not None
        return execution.batch

    def _report(self, error: BaseException) -> ServingError:
        if not isinstance(error, ServingError):
            logger.error("Instance '%s' failed to execute a batch", self.name, exc_info=error)
        return detached(error)

    def _conclude(self, execution: Execution, error: ServingError | None) -> None:
        jobs, batch = execution.jobs, execution.batch
        assert batch is not None
        model = jobs[0].model
        rows = 0
        for job in jobs:
            if job.counted:
                rows += job.rows
            if job.finished_ns:
                continue
            if error:
                job.fail(error)
            elif not (job.flow or job.rescheduled):
                job.fail(ServingError(f"model '{model.name}' gave no response to the request"))
        # Jobs point at their execution, so it lets go of them.
        execution.jobs, execution.batch, execution.ancestors = [], None, None
        self._idle_since_ns = now = monotonic_ns()
        if self.dispatcher is None:  # Warming up.
            self.executions.remove(execution)
            return
        began, start, end = execution.started_ns, batch.compute_start_ns, batch.compute_end_ns
        if not began <= start <= end <= now:
            start, end = began, now
        try:
            self.dispatcher.finish(execution, jobs)
        except Exception:
            self.dispatcher.report_fault()
        model.stats.record_execution(rows, start - began, end - start, now - end, self.gpu_uuid)

    def watch(self, timeout: float) -> None:
        """A thread cannot be stopped, so one that is stuck past the timeout fails liveness."""
        if self._is_async:
            return
        remaining = timeout
        for execution in tuple(self.executions):
            jobs = execution.jobs
            # Waiting for a slow reader is not being stuck.
            waits = [job.flow.last_blocked_ns() for job in jobs if job.flow]
            remaining -= (monotonic_ns() - max([execution.started_ns, *waits])) / 1e9
            if jobs and remaining <= 0:
                self._give_up(jobs, timeout)
                return
        self._watchdog = self._runtime.loop.call_later(remaining, self.watch, timeout)

    def _give_up(self, jobs: list[Job], timeout: float) -> None:
        reason = f"instance '{self.name}' has been stuck in execute for over {timeout:g} s"
        frame = sys._current_frames().get(self._thread.ident or 0)
        logger.error("%s, at:\n%s", reason, "".join(traceback.format_stack(frame)))
        for job in jobs:
            job.abandon(ServingError(reason))
        self.dead(reason)
        self._runtime.report_fatal(reason)
