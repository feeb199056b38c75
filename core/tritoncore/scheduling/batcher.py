"""The default scheduler and the dynamic batcher.

A staged batch is only a view of the queue's head. Its requests stay in the queue, so they expire,
cancel and count toward `max_queue_size` like any other; such an event just discards the view.
Only a batch that waiting could not change is staged. When none is, a free instance forms its own
from whatever has arrived by then.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from tritoncore.backend.hooks import BatchRule
from tritoncore.backend.request import Request
from tritoncore.config.schema import ModelConfig, ModelDynamicBatching
from tritoncore.scheduling.alarms import NEVER
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.policy import Drop, Policy
from tritoncore.scheduling.queue import RequestQueue

if TYPE_CHECKING:
    from tritoncore.scheduling.instance import InstanceRunner

logger = logging.getLogger(__name__)


Proposal = tuple[list[Job], bool, int]
"""The batch, which is empty if it is better to wait; whether neither time nor new requests would
change it; and when the waiting ends."""


class BatchFormer:
    """Chooses how many of the requests at the head of a line make the next batch."""

    def __init__(
        self,
        max_rows: int,
        preferred: Collection[int] = (),
        delay_us: int = 0,
        rule: BatchRule | None = None,
    ) -> None:
        self._max_rows = max(max_rows, 1)
        self._preferred = frozenset(preferred or [self._max_rows])
        self._delay_ns = 1000 * delay_us
        self._rule = rule
        self.largest_preferred = max(self._preferred)

    def propose(self, line: Iterable[Job], now: int) -> Proposal:
        batch: list[Job] = []
        rows = preferred_count = preferred_rows = 0
        max_rows, preferred, rule = self._max_rows, self._preferred, self._rule
        closed = True
        for job in line:
            size = job.rows or 1  # Or a batch could hold any number of empty requests.
            if not rows:
                key = job.batching_key
            elif (
                rows + size > max_rows
                or job.batching_key != key
                or (rule is not None and not rule(batch, job))
            ):
                break
            batch.append(job)
            rows += size
            if rows in preferred:
                preferred_count, preferred_rows = len(batch), rows
            if rows >= max_rows:
                break
        else:
            closed = False

        if not batch or (closed and preferred_count in (0, len(batch))):
            return batch, closed, NEVER
        if not self._delay_ns:
            settled = closed or preferred_rows == self.largest_preferred
            return batch[:preferred_count] or batch, settled, NEVER
        due = min([job.accepted_ns for job in batch]) + self._delay_ns
        if closed and due <= now:
            # As in Triton, a queue that has fallen behind gets full batches.
            return batch, True, NEVER
        if preferred_count:
            return batch[:preferred_count], False, NEVER
        if due <= now or rows > self.largest_preferred:
            return batch, False, NEVER
        return [], False, due


class DynamicBatcher(Policy):
    """Without `dynamic_batching` in the config, each batch is a single request."""

    def __init__(
        self, config: ModelConfig, drop: Drop, depth: int | None, rule: BatchRule | None = None
    ) -> None:
        """`depth` is the most batches to stage; None for twice the instance count."""
        if config.HasField("dynamic_batching"):
            batching = config.dynamic_batching
            self._former = BatchFormer(
                config.max_batch_size,
                batching.preferred_batch_size,
                batching.max_queue_delay_microseconds,
                rule,
            )
        else:
            batching = ModelDynamicBatching()
            batching.default_queue_policy.allow_timeout_override = True
            self._former = BatchFormer(1)
        self._queue = RequestQueue(config.name, batching, drop)
        self._fixed_depth = depth
        self._depth = depth or 0
        self._staged: deque[list[Job]] = deque()
        self._staged_jobs = self._staged_rows = 0
        self._due = NEVER

    def __iter__(self) -> Iterator[Job]:
        return iter(self._queue)

    def add(self, job: Job, now: int) -> None:
        self._queue.add(job, now)
        if self._staged and self._queue.overtook(job):
            self._unstage()

    def remove(self, job: Job, now: int) -> None:
        self._queue.remove(job)
        self._unstage()

    def advance(self, now: int) -> None:
        self._due = NEVER
        if self._queue.expire(now):
            self._unstage()

    def peek(self, instance: InstanceRunner, now: int) -> list[Job]:
        if self._staged:
            return self._staged[0]
        jobs, _, self._due = self._former.propose(self._queue, now)
        return jobs

    def start(self, instance: InstanceRunner, jobs: list[Job]) -> list[Job]:
        rows_before = self._queue.rows
        self._queue.remove_all(jobs)
        if self._staged and len(self._staged.popleft()) == len(jobs):
            self._staged_jobs -= len(jobs)
            self._staged_rows -= rows_before - self._queue.rows
        else:
            self._unstage()
        return jobs

    def settle(self, now: int) -> int:
        queue, former = self._queue, self._former
        while (
            queue.rows - self._staged_rows >= former.largest_preferred
            and len(self._staged) < self._depth
        ):
            jobs, settled, _ = former.propose(islice(queue, self._staged_jobs, None), now)
            if not settled:
                break
            self._staged.append(jobs)
            self._staged_jobs += len(jobs)
            self._staged_rows += sum([job.rows for job in jobs])
        self.staged = len(self._staged)
        return min(self._due, queue.next_deadline())

    def set_instances(self, instances: list[InstanceRunner], now: int) -> None:
        if self._fixed_depth is None:
            self._depth = 2 * len(instances)
            self._unstage()

    def _unstage(self) -> None:
        self._staged.clear()
        self._staged_jobs = self._staged_rows = 0


def guarded(rule: BatchRule, model: str) -> BatchRule:
    """A rule that raises must not stop the queue."""
    reported = False

    def safe_rule(batch: Sequence[Request], request: Request) -> bool:
        nonlocal reported
        try:
            return bool(rule(batch, request))
        except Exception:
            if not reported:
                reported = True
                logger.exception("The batch rule of model '%s' failed", model)
            return False

    return safe_rule
