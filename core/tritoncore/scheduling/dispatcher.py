"""Matches a model's pending requests with its free instances.

The policy decides; this drives it with the lock, the clock and the alarms. A round of matching
runs when requests have arrived (once per turn of the loop, so that a burst is seen whole), when a
deadline passes, and on an instance's own thread when it finishes, so a busy instance never waits
for the loop.
"""

import logging
from collections.abc import Callable, Iterable
from time import monotonic_ns
from typing import cast

from tritoncore.errors import Code, ServingError
from tritoncore.metrics import ModelStats
from tritoncore.policies.policy import NEVER, Drop, DropReason, Policy
from tritoncore.policies.rate_limiter import Claim
from tritoncore.scheduling.execution import Execution
from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.nesting import children_of
from tritoncore.scheduling.ordering import ResponseOrder
from tritoncore.scheduling.runtime import Runtime

logger = logging.getLogger(__name__)

_PIPELINE_STAGES = 3
_PIPELINE_AHEAD_NS = 16_000_000
"""Beyond a batch for each stage, a pipeline gets only enough work to outlast a busy loop's turn."""


def _nested_under(executions: Iterable[Execution]) -> set[Job]:
    """The open requests that are made on their behalf. Any thread may ask."""
    found: set[Job] = set()
    children = [child for each in executions for child in tuple(each.children or ())]
    while generation := {child for child in children if isinstance(child, Job)} - found:
        found |= generation
        children = [child for job in generation for child in children_of(job)]
    return found


class Dispatcher:
    """Methods that start with an underscore need the runtime's lock."""

    def __init__(
        self,
        runtime: Runtime,
        stats: ModelStats,
        make_policy: Callable[[Drop[Job]], Policy[Job]],
        order: ResponseOrder | None,
        max_unfinished: int,
        retries_singly: bool,
    ) -> None:
        self.instances: list[InstanceRunner] = []
        self.policy = make_policy(self._drop)
        self._runtime = runtime
        self._lock = runtime.lock
        self._name = stats.name
        self.stats = stats
        self.retries_singly = retries_singly
        self._free: dict[InstanceRunner, None] = {}
        self._pending = 0
        self._staged = 0
        self._round_is_due = False
        self._limited = False
        self._refusal = "it has no instance that takes requests"
        self._max_unfinished = max_unfinished
        self._unfinished: set[Job] = set()
        self._order = order

    def enqueue(self, job: Job) -> None:
        with self._lock:
            if self._refusal:
                raise self._unavailable()
            try:
                self.policy.add(job, job.accepted_ns)
            except ServingError:
                if not self._round_is_due:
                    raise
                # The queue may be full only of requests that a free instance is about to take.
                self._match(monotonic_ns())
                self.policy.add(job, job.accepted_ns)
            job.pending = True
            self._pending += 1
            self.stats.pending += 1
        if self._order and self._order.on_arrival:
            self._order.enter([job])
        if not self._round_is_due:
            self._round_is_due = True
            self._runtime.loop.call_soon(self.match)
            with self._lock:
                instance = next(iter(self._free), None)
            if instance:
                instance.expect_batch()

    def withdraw(self, job: Job) -> None:
        with self._lock:
            if job.pending:
                now = monotonic_ns()
                self._drop(
                    job, ServingError("the request was cancelled", Code.CANCELLED), "CANCELED"
                )
                self.policy.remove(job, now)
                self._match(now)
            elif execution := job.execution:
                cast("InstanceRunner", execution.instance).note_departure(execution)

    def hold_back(self, job: Job, held: bool) -> None:
        with self._lock:
            if job.pending:
                self.policy.hold_back(job, held)
        if not self._round_is_due:
            self._round_is_due = True
            self._runtime.loop.call_soon(self.match)

    def match(self) -> None:
        """Runs a round, on the loop."""
        self._round_is_due = False
        try:
            with self._lock:
                self._match(monotonic_ns())
        except Exception:
            self.report_fault()

    def report_fault(self) -> None:
        """After an exception in mid-round, requests and resources are unaccounted for."""
        logger.exception("The scheduler of model '%s' failed", self._name)
        self._runtime.report_fatal(f"the scheduler of model '{self._name}' failed")

    def finish(
        self, instance: InstanceRunner, execution: Execution, jobs: list[Job], failed: bool
    ) -> None:
        """`execute` has returned. Called on the thread that ran it."""
        with self._lock:
            now = monotonic_ns()
            instance.executions.remove(execution)
            if instance.claim:
                self._runtime.limiter.release(instance.claim)
            if instance.is_up:
                self._free[instance] = None
            took = now - execution.started_ns
            if instance.is_pipelined:
                took = instance.time_own_share(took, now)
            self.policy.note_run(jobs, execution.rows, took, failed, now)
            if execution.failures is not None:
                self._settle_failures(execution, len(jobs))
            if self.policy.binds_instances:
                self._requeue(jobs, self.policy.finish(jobs, now))
            # While a burst is arriving only a staged batch is taken: another would still grow.
            elif not self._limited and (
                not self._pending or (self._round_is_due and not self.policy.is_next_staged())
            ):
                return
            self._match(now)

    def _settle_failures(self, execution: Execution, count: int) -> None:
        """A model that answered some of a batch has already told the bad requests apart."""
        failures, execution.failures = execution.failures or {}, None
        again = []
        for job, error in failures.items():
            if len(failures) < count or job.cancelled or job.finished_ns or self._refusal:
                job.fail(error)
            else:
                again.append(job)
        self.policy.retry_singly(again)
        self._requeue([], again)

    def _requeue(self, jobs: list[Job], again: list[Job]) -> None:
        for job in again:
            job.pending = True
            self._unfinished.discard(job)
        self._pending += len(again)
        self.stats.pending += len(again)
        for job in jobs:
            if job.rescheduled and job not in again:
                job.fail(ServingError("the sequence ended before the request could go on"))

    def note_end(self, job: Job) -> None:
        """Makes room under `max_unfinished`."""
        with self._lock:
            self._unfinished.discard(job)
            self._match(monotonic_ns())

    def continues(self, sequence_id: int | str) -> bool:
        return self.policy.continues(sequence_id)

    def unready_reason(self) -> str:
        reasons = dict.fromkeys(instance.unready_reason for instance in self.instances)
        return "" if "" in reasons else "; ".join(reasons)

    def add_instance(self, instance: InstanceRunner) -> None:
        runtime = self._runtime
        with self._lock:
            if runtime.settings.rate_limit != "off":
                claim = Claim.of(instance.group.rate_limiter, instance.device_id or 0)
                runtime.limiter.register(claim, instance.name)
                instance.claim = claim
                if (claim.needs or claim.priority > 1) and not self._limited:
                    self._limited = True
                    runtime.limited.append(self)
            self.instances.append(instance)
            instance.dispatcher = self
        self.review_instances()

    def remove_instance(self, instance: InstanceRunner) -> None:
        with self._lock:
            self.instances.remove(instance)
            instance.is_up, instance.is_dead = False, True
            if instance.claim:
                self._runtime.limiter.unregister(instance.claim)
        self.review_instances()

    def review_instances(self) -> None:
        """Takes in a change of the instances or their health. Any thread may call it."""
        with self._lock:
            now = monotonic_ns()
            up = [each for each in self.instances if each.is_up]
            self._free = {each: None for each in up if len(each.executions) < each.concurrency}
            self.policy.set_instances(up, now)
            if any(not (each.is_dead or each.is_failing) for each in self.instances):
                self._refusal = ""
            else:
                self._refusal = self.unready_reason() or "it has been unloaded"
                # Last first, so that removing one drops none of the others.
                for job in reversed(list(self.policy)):
                    self._drop(job, self._unavailable(), "OTHER")
                    self.policy.remove(job, now)
            self._match(now)

    def close(self) -> None:
        for instance in list(self.instances):
            self.remove_instance(instance)
        with self._lock:
            # It stays `_limited`: an execution left behind still frees resources for others.
            if self._limited:
                self._runtime.limited.remove(self)
        self._runtime.alarms.clear(self.match)

    def _unavailable(self) -> ServingError:
        return ServingError(f"model '{self._name}' cannot run: {self._refusal}", Code.UNAVAILABLE)

    def _drop(self, job: Job, error: ServingError, reason: DropReason) -> None:
        job.pending = False
        self._pending -= 1
        self.stats.pending -= 1
        job.refuse(error, reason)

    def _match(self, now: int) -> None:
        if self._limited:
            self._match_under_limits(now)
            return
        self.policy.begin_round(now)
        while self._pending and self._free:
            for instance in self._free:
                if jobs := self._peek(instance, now):
                    break
                if not (self.policy.binds_instances or instance.retiring or instance.is_computing):
                    break
            if not jobs:
                break
            self._start(instance, jobs, now)
        self._end_round(now)

    def _match_under_limits(self, now: int) -> None:
        """Resources are shared, so this round is for all the models that need any."""
        rivals = self._runtime.limited
        for rival in rivals:
            rival.policy.begin_round(now)
        offers: dict[Claim, tuple[Dispatcher, InstanceRunner, list[Job]]] = {}

        def is_nested(claim: Claim) -> bool:
            holders = [e for rival in rivals for each in rival.instances for e in each.executions]
            owner = offers[claim][2][0].owner
            return any(job.pending and job.owner is owner for job in _nested_under(holders))

        while True:
            offers = {
                instance.claim: (rival, instance, jobs)
                for rival in rivals
                if rival._pending
                for instance in rival._free
                if instance.claim and (jobs := rival._peek(instance, now))
            }
            granted = self._runtime.limiter.grant(offers, is_nested)
            if granted is None:
                break
            rival, instance, jobs = offers[granted]
            rival._start(instance, jobs, now)
        for rival in rivals:
            rival._end_round(now)

    def _peek(self, instance: InstanceRunner, now: int) -> list[Job]:
        if instance.retiring and not self.policy.binds_instances:
            return []
        jobs = self.policy.peek(instance, now)
        if instance.is_computing and jobs and not self._may_queue_up(instance, jobs):
            return []
        # A request that is to run again may be the very one that the order waits for.
        if self._order and self._order.is_full and jobs and not jobs[0].started_ns:
            return []
        if self._max_unfinished:
            return jobs[: self._max_unfinished - len(self._unfinished)]
        return jobs

    def _may_queue_up(self, instance: InstanceRunner, jobs: list[Job]) -> bool:
        """Behind a pipeline's batch. That must not cost it rows, or an instance that is idle."""
        ahead = len(instance.executions)
        if ahead >= _PIPELINE_STAGES and ahead * instance.batch_ns >= _PIPELINE_AHEAD_NS:
            return False
        is_any_idle = any(not (each.executions or each.retiring) for each in self._free)
        return self.policy.is_full(jobs) and not is_any_idle

    def _start(self, instance: InstanceRunner, jobs: list[Job], now: int) -> None:
        batch = self.policy.start(instance, jobs)
        self._pending -= len(jobs)
        self.stats.pending -= len(jobs)
        if self._max_unfinished:
            self._unfinished.update(jobs)
        if self._order and not self._order.on_arrival:
            self._runtime.mailbox.post(self._order.enter, jobs)
        rows = 0
        for job in jobs:
            rows += job.rows
        instance.run(batch, rows, now)
        # To the back of the line, so that work spreads over the instances.
        del self._free[instance]
        if len(instance.executions) < instance.concurrency:
            self._free[instance] = None

    def _end_round(self, now: int) -> None:
        deadline = self.policy.end_round(now)
        if deadline < NEVER:
            self._runtime.alarms.set(self.match, deadline)
        if self.policy.staged != self._staged:
            self.stats.staged += self.policy.staged - self._staged
            self._staged = self.policy.staged
