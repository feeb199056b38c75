"""A model's pending requests in the order of their priority, under Triton's queue policies."""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, count

from tritoncore.config.schema import ModelDynamicBatching, ModelQueuePolicy
from tritoncore.errors import Code, ServingError
from tritoncore.scheduling.alarms import NEVER
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.policy import Drop


class _Level:
    """One priority level's policy, as plain attributes."""

    def __init__(self, policy: ModelQueuePolicy) -> None:
        self.max_size = policy.max_queue_size
        self.timeout_us = policy.default_timeout_microseconds
        self.allows_override = policy.allow_timeout_override
        self.delays = policy.timeout_action == ModelQueuePolicy.DELAY

    def timeout_of(self, job: Job) -> int:
        """A request may shorten the default, never lengthen it."""
        if self.allows_override and job.timeout_us:
            return min(job.timeout_us, self.timeout_us or job.timeout_us)
        return self.timeout_us


class RequestQueue:
    """Each level has two lanes: `2 * level`, and behind it one for requests that were delayed."""

    def __init__(self, model: str, config: ModelDynamicBatching, drop: Drop) -> None:
        self.rows = 0
        self._model = model
        self._drop = drop
        self._level_count = config.priority_levels
        self._default = _Level(config.default_queue_policy)
        self._levels = {n: _Level(policy) for n, policy in config.priority_queue_policy.items()}
        number = config.default_priority_level if config.priority_levels else 0
        self._usual = self._levels.get(number, self._default), 2 * number
        """The level and the lane of a request that names no priority."""
        self._lanes: dict[int, OrderedDict[Job, None]] = {}
        self._lane_order: list[int] = []
        # The heap holds tickets rather than jobs, so that a job that has left is not kept alive.
        self._deadlines: list[tuple[int, int]] = []
        self._tickets = count()
        self._job_of: dict[int, Job] = {}
        self._ticket_of: dict[Job, int] = {}

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(map(self._lanes.__getitem__, self._lane_order))

    def add(self, job: Job, now: int) -> None:
        level, lane = self._usual
        if 0 < job.priority <= self._level_count:
            level, lane = self._levels.get(job.priority, self._default), 2 * job.priority
        if level.max_size:
            size = len(self._lanes.get(lane, ())) + len(self._lanes.get(lane + 1, ()))
            if size >= level.max_size:
                raise ServingError(
                    f"the queue of model '{self._model}' is full: {size} requests wait, "
                    "which is its max_queue_size",
                    Code.UNAVAILABLE,
                )
        self._enter(job, lane)
        if level.timeout_us or job.timeout_us:
            timeout_us = level.timeout_of(job)
            if timeout_us:
                self._set_deadline(job, now + 1000 * timeout_us)

    def remove(self, job: Job) -> None:
        jobs = self._lanes[job.lane]
        del jobs[job]
        # Clients choose the levels, so empty lanes must not pile up. The last is kept for reuse.
        if not jobs and len(self._lanes) > 1:
            del self._lanes[job.lane], self._lane_order[bisect_left(self._lane_order, job.lane)]
        self.rows -= job.rows
        if self._ticket_of and job in self._ticket_of:
            del self._job_of[self._ticket_of.pop(job)]

    def remove_all(self, jobs: list[Job]) -> None:
        if len(self._lanes) > 1 or self._ticket_of:
            for job in jobs:
                self.remove(job)
            return
        [lane] = self._lanes.values()
        for job in jobs:
            del lane[job]
            self.rows -= job.rows

    def overtook(self, job: Job) -> bool:
        return job.lane < self._lane_order[-1]

    def next_deadline(self) -> int:
        deadlines = self._deadlines
        while deadlines and deadlines[0][1] not in self._job_of:
            heapq.heappop(deadlines)
        return deadlines[0][0] if deadlines else NEVER

    def expire(self, now: int) -> bool:
        """Rejects or delays the requests whose time is up, and says whether there were any."""
        expired = False
        while self._deadlines and self.next_deadline() <= now:
            expired = True
            job = self._job_of[self._deadlines[0][1]]
            self.remove(job)
            level = self._levels.get(job.lane // 2, self._default)
            if level.delays:
                self._enter(job, job.lane + 1)
            else:
                message = (
                    f"Request timeout expired: it waited {level.timeout_of(job)} microseconds "
                    f"in the queue of model '{self._model}'"
                )
                self._drop(job, ServingError(message, Code.UNAVAILABLE), "REJECTED")
        return expired

    def _enter(self, job: Job, lane: int) -> None:
        if lane not in self._lanes:
            self._lanes[lane] = OrderedDict()
            insort(self._lane_order, lane)
        job.lane = lane
        self._lanes[lane][job] = None
        self.rows += job.rows

    def _set_deadline(self, job: Job, deadline: int) -> None:
        if len(self._deadlines) > 2 * len(self._job_of) + 64:
            self._deadlines = [entry for entry in self._deadlines if entry[1] in self._job_of]
            heapq.heapify(self._deadlines)
        ticket = self._ticket_of[job] = next(self._tickets)
        self._job_of[ticket] = job
        heapq.heappush(self._deadlines, (deadline, ticket))
