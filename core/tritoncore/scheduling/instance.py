"""One backend instance: its executions and its health."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
from dataclasses import KW_ONLY, dataclass
from time import monotonic_ns
from typing import TYPE_CHECKING

from tritoncore.backend.batch import Batch
from tritoncore.config.schema import ModelInstanceGroup
from tritoncore.errors import ServingError
from tritoncore.policies.rate_limiter import Claim
from tritoncore.scheduling.execution import Execution
from tritoncore.scheduling.executors import Enter, InstanceThread, LoopTasks
from tritoncore.scheduling.job import Job, detached, ignore
from tritoncore.tensors import on_host

if TYPE_CHECKING:
    from tritoncore.scheduling.dispatcher import Dispatcher
    from tritoncore.scheduling.runtime import Runtime

logger = logging.getLogger(__name__)

LONG_AFTER_SECS = 10.0


def _is_deserted(execution: Execution) -> bool:
    """Whether a caller has left it, and none waits for it. A filler has no caller."""
    jobs = execution.jobs
    return any(job.cancelled for job in jobs) and all(
        job.cancelled or job.finished_ns or job.on_response is ignore for job in jobs
    )


@dataclass(eq=False)
class InstanceRunner:
    """Implements `InstanceHealth` for the instance that it runs."""

    _runtime: Runtime
    name: str
    group: ModelInstanceGroup
    _: KW_ONLY
    device_id: int | None = None
    gpu_uuid: str = ""
    accepts_device_tensors: bool = False

    def __post_init__(self) -> None:
        self.concurrency = 1
        self.is_pipelined = False
        self.batch_ns = math.inf
        """The moving mean of `time_own_share`."""
        self._finished_ns = 0
        self.uses_gpu = self.group.kind != ModelInstanceGroup.KIND_CPU
        self.reads_device_tensors = self.uses_gpu and self.accepts_device_tensors
        self.is_up = True
        self.is_dead = False
        self.is_failing = False
        """It may yet recover, but no request should wait for that."""
        self.retiring = False
        self._deserted: Execution | None = None
        self._reason = self._not_ready = ""
        self.claim: Claim | None = None
        self.dispatcher: Dispatcher | None = None
        self.executions: list[Execution] = []
        self._thread = InstanceThread(self.name, self._begin, self._conclude)
        self._tasks: LoopTasks | None = None
        """Where `execute` runs instead, if it is a coroutine function."""
        self._watchdog: asyncio.TimerHandle | None = None
        self._opened_ns = self._idle_since_ns = monotonic_ns()
        self._idle_ns = self._starved_ns = 0

    async def open(self, enter: Enter) -> None:
        instance = await self._thread.open(enter)
        self.reads_device_tensors = getattr(
            instance, "reads_device_tensors", self.reads_device_tensors
        )
        if inspect.iscoroutinefunction(instance.execute):
            self.concurrency = getattr(instance, "max_concurrency", 1)
            self.is_pipelined = getattr(instance, "is_pipelined", False)
            mailbox = self._runtime.mailbox
            self._tasks = LoopTasks(mailbox, instance.execute, self._begin, self._conclude)
        self._opened_ns = self._idle_since_ns = monotonic_ns()

    async def close(self) -> None:
        """An instance whose `execute` is still running is left to close when that returns."""
        self.is_up = False
        if self._watchdog:
            self._watchdog.cancel()
        if self._tasks:
            await self._tasks.close()
            self._tasks = None
        self._thread.stop()
        if self.executions:
            logger.warning("Instance '%s' is still executing and is left behind", self.name)
        else:
            await self._thread.wait_closed()

    def down(self, reason: str) -> None:
        self.is_failing = False
        self._set_health(False, reason)

    def up(self) -> None:
        self.is_failing = False
        self._set_health(not self.is_dead, self._reason)

    def failing(self, reason: str) -> None:
        self.is_failing = True
        self._set_health(False, reason)

    def dead(self, reason: str) -> None:
        self.is_dead = True
        self._set_health(False, reason)
        instances = self.dispatcher.instances if self.dispatcher else []
        can_reload = self._runtime.settings.model_control_mode != "none"
        if self in instances and not can_reload and all(each.is_dead for each in instances):
            self._runtime.report_fatal(reason)

    def set_ready(self, ready: bool, reason: str = "") -> None:
        self._not_ready = "" if ready else reason or f"instance '{self.name}' is not ready"

    @property
    def unready_reason(self) -> str:
        if self.is_up and self._deserted in self.executions:
            return f"instance '{self.name}' is still in execute, long after its callers left"
        return self._not_ready if self.is_up else self._reason or f"instance '{self.name}' is down"

    def _set_health(self, is_up: bool, reason: str) -> None:
        self.is_up, self._reason = is_up, reason
        if self.dispatcher:
            self.dispatcher.review_instances()

    @property
    def abandoned_secs(self) -> float:
        """The age of the oldest execution whose callers have all left."""
        starts = [each.started_ns for each in tuple(self.executions) if _is_deserted(each)]
        return (monotonic_ns() - min(starts)) / 1e9 if starts else 0

    def log_stack(self) -> None:
        logger.warning("Instance '%s' is at:\n%s", self.name, self._thread.stack())

    @property
    def age_ns(self) -> int:
        return monotonic_ns() - self._opened_ns

    def idle_times(self) -> tuple[int, int]:
        """Nanoseconds spent idle: in all, and while a request was waiting."""
        ongoing = 0 if self.executions else monotonic_ns() - self._idle_since_ns
        return self._idle_ns + ongoing, self._starved_ns

    @property
    def is_computing(self) -> bool:
        """Whether it is a pipeline in which another batch would have to wait for its turn."""
        return self.is_pipelined and bool(self.executions)

    def time_own_share(self, took: int, now: int) -> int:
        """Of a pipeline's batch that has ended: its time, less its wait for the one before it."""
        took, self._finished_ns = min(took, now - self._finished_ns), now
        self.batch_ns = took if self.batch_ns == math.inf else 0.9 * self.batch_ns + 0.1 * took
        return took

    def expect_batch(self) -> None:
        """A round is about to start one. Waking its task now spares it a turn of the loop."""
        if self._tasks:
            self._tasks.wake_tasks(1)

    def run(self, jobs: list[Job], rows: int, now: int) -> None:
        """Starts an execution. Called under the runtime's lock, on any thread."""
        batch = Batch(jobs, jobs[0].owner.layout)
        may_retry = self.dispatcher and self.dispatcher.retries_singly and len(jobs) > 1
        execution = Execution(self, self.claim, jobs, batch, rows, now, {} if may_retry else None)
        for job in jobs:
            job.pending = False
            job.execution = execution
            job.started_ns = job.started_ns or now
            job.gpu_uuid = self.gpu_uuid
        self.executions.append(execution)
        (self._tasks or self._thread).start(execution)

    def _begin(self, execution: Execution) -> Batch:
        jobs = execution.jobs
        if len(self.executions) == 1:
            now = monotonic_ns()
            self._idle_ns += now - self._idle_since_ns
            self._starved_ns += now - max(self._idle_since_ns, jobs[0].accepted_ns)
        if pad := jobs[0].owner.pad:
            pad(jobs)
        if not self.accepts_device_tensors:
            for job in jobs:
                if job.has_device_inputs():
                    job.inputs = {name: on_host(tensor) for name, tensor in job.inputs.items()}
        assert execution.batch is not None
        return execution.batch

    def _conclude(self, execution: Execution, raised: BaseException | None) -> None:
        jobs, batch = execution.jobs, execution.batch
        assert batch is not None
        if raised is not None and not isinstance(raised, ServingError):
            logger.error("Instance '%s' failed to execute a batch", self.name, exc_info=raised)
        for job in jobs:
            if job.finished_ns:
                continue
            if raised is not None:
                job.fail(detached(raised))
            elif not (job.stream or job.rescheduled):
                job.fail(ServingError(f"model '{job.owner.name}' gave no response to the request"))
        execution.jobs, execution.batch, execution.ancestors = [], None, None
        self._idle_since_ns = now = monotonic_ns()
        if self.dispatcher is None:  # Warming up.
            self.executions.remove(execution)
            return
        began, start, end = execution.started_ns, batch.compute_start_ns, batch.compute_end_ns
        if not began <= start <= end <= now:
            start, end = began, now
        try:
            self.dispatcher.finish(self, execution, jobs, raised is not None or jobs[0].cancelled)
        except Exception:
            self.dispatcher.report_fault()
        stats = self.dispatcher.stats
        stats.record_execution(execution.rows, start - began, end - start, now - end, self.gpu_uuid)

    def note_departure(self, execution: Execution) -> None:
        """One of its requests was cancelled. On the loop."""
        # An `async def execute` waits for something else, such as a process, that watches itself.
        if _is_deserted(execution) and not self._tasks:
            self._runtime.loop.call_later(LONG_AFTER_SECS, self._report_deserted, execution)

    def _report_deserted(self, execution: Execution) -> None:
        if execution.batch is not None and execution is not self._deserted:
            self._deserted = execution
            logger.warning("%s, at:\n%s", self.unready_reason, self._thread.stack())

    def watch(self, timeout: float) -> None:
        """A thread cannot be stopped, so one that is stuck past the timeout fails liveness."""
        if self._tasks:
            return
        remaining = timeout
        for execution in tuple(self.executions):
            jobs = execution.jobs
            # Waiting for a slow reader is not being stuck.
            waits = [job.stream.last_blocked_ns() for job in jobs if job.stream]
            remaining -= (monotonic_ns() - max([execution.started_ns, *waits])) / 1e9
            if jobs and remaining <= 0:
                self._give_up(jobs, timeout)
                return
        self._watchdog = self._runtime.loop.call_later(remaining, self.watch, timeout)

    def _give_up(self, jobs: list[Job], timeout: float) -> None:
        reason = f"instance '{self.name}' has been stuck in execute for over {timeout:g} s"
        logger.error("%s, at:\n%s", reason, self._thread.stack())
        for job in jobs:
            job.abandon(ServingError(reason))
        self.dead(reason)
        self._runtime.report_fatal(reason)
