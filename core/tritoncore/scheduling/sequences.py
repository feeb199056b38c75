"""The sequence batcher: slots, the backlog, idle timeouts, and the direct and oldest strategies.

A sequence keeps one slot of one instance until it ends, and runs one request at a time.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING

from tritoncore.backend.hooks import BatchRule
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.metrics import FailureReason
from tritoncore.scheduling.alarms import NEVER
from tritoncore.scheduling.batcher import BatchFormer
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.policy import Drop, Policy
from tritoncore.scheduling.sequence_inputs import SequenceInputs
from tritoncore.tensors import Tensor

if TYPE_CHECKING:
    from tritoncore.scheduling.instance import InstanceRunner

_REMEMBERED_ENDINGS = 4096


@dataclass(eq=False, slots=True)
class _Sequence:
    id: int | str
    jobs: deque[Job] = field(default_factory=deque)
    state: dict[str, Tensor] = field(default_factory=dict)
    instance: InstanceRunner | None = None
    slot: int = 0
    running: Job | None = None
    accepting: bool = True
    """False once its END request has arrived."""


class SequenceBatcher(Policy):
    binds_instances = True

    def __init__(
        self, config: ModelConfig, drop: Drop, inputs: SequenceInputs, rule: BatchRule | None = None
    ) -> None:
        batching = config.sequence_batching
        self._model = config.name
        self._drop = drop
        self._inputs = inputs
        self._iterative = batching.iterative_sequence
        self._idle_us = batching.max_sequence_idle_microseconds
        self._direct = batching.direct
        self._oldest: BatchFormer | None = None
        self._slot_count = max(config.max_batch_size, 1)
        if batching.HasField("oldest"):
            oldest = batching.oldest
            self._slot_count = oldest.max_candidate_sequences or self._slot_count
            self._oldest = BatchFormer(
                config.max_batch_size,
                oldest.preferred_batch_size,
                oldest.max_queue_delay_microseconds,
                rule,
            )
        self._sequences: dict[int | str, _Sequence] = {}
        self._slots: dict[InstanceRunner, dict[int, _Sequence]] = {}
        self._ready: dict[InstanceRunner, set[_Sequence]] = {}
        self._backlog: OrderedDict[_Sequence, None] = OrderedDict()
        self._idle_since: OrderedDict[_Sequence, int] = OrderedDict()
        self._endings: OrderedDict[int | str, str] = OrderedDict()
        self._own_ids = count(1)
        self._due = NEVER

    def __iter__(self) -> Iterator[Job]:
        return (job for sequence in self._sequences.values() for job in sequence.jobs)

    def continues(self, sequence_id: int | str) -> bool:
        sequence = self._sequences.get(sequence_id)
        return sequence is not None and sequence.accepting

    def has_sequences(self, instance: InstanceRunner | None = None) -> bool:
        return bool(self._sequences if instance is None else self._slots.get(instance))

    def add(self, job: Job, now: int) -> None:
        alone = self._iterative and not job.sequence_id
        if alone:
            job.sequence_id, job.sequence_start = self._unused_id(), True
        self._check(job)
        sequence = self._sequences.get(job.sequence_id)
        if sequence is None:
            sequence = self._sequences[job.sequence_id] = _Sequence(job.sequence_id)
            self._endings.pop(sequence.id, None)
            self._backlog[sequence] = None
        sequence.accepting = not (job.sequence_end or alone)
        sequence.jobs.append(job)
        self._idle_since.pop(sequence, None)
        if sequence.instance is None:
            self._seat_backlog()
        elif len(sequence.jobs) == 1 and sequence.running is None:
            self._offer(sequence)

    def _unused_id(self) -> int | str:
        as_text = self._inputs.id_dtype is not None and self._inputs.id_dtype.hasobject
        candidates = map(str, self._own_ids) if as_text else self._own_ids
        return next(each for each in candidates if each not in self._sequences)

    def _check(self, job: Job) -> None:
        if not job.sequence_id:
            raise invalid(
                f"model '{self._model}' is stateful, so a request needs a sequence_id "
                "(correlation ID) that is not 0 or empty"
            )
        if job.rows != 1:
            raise invalid(
                f"a request in a sequence of model '{self._model}' must have batch size 1, "
                f"not {job.rows}"
            )
        self._inputs.check_id(job.sequence_id)
        if not job.sequence_start and not self.continues(job.sequence_id):
            ending = self._endings.get(job.sequence_id, "has not begun, or has ended")
            raise invalid(
                f"sequence {job.sequence_id!r} of model '{self._model}' {ending}; "
                "a sequence's first request must have the START flag (sequence_start)"
            )

    def remove(self, job: Job, now: int) -> None:
        sequence = self._sequences[job.sequence_id]
        position = sequence.jobs.index(job)
        del sequence.jobs[position]
        self._break(sequence, position, "lost a request that was cancelled", Code.CANCELLED, now)

    def advance(self, now: int) -> None:
        self._due = NEVER
        while self._idle_deadline() <= now:
            ending = (
                f"timed out after {self._idle_us} microseconds without a request "
                "(max_sequence_idle_microseconds)"
            )
            self._release(next(iter(self._idle_since)), ending)

    def peek(self, instance: InstanceRunner, now: int) -> list[Job]:
        heads = [sequence.jobs[0] for sequence in self._ready.get(instance, ())]
        if not heads:
            return []
        heads.sort(key=attrgetter("accepted_ns"))
        # Sequences have no order among them, so one of another shape need not close the batch.
        alike = [job for job in heads if job.batching_key == heads[0].batching_key]
        if self._oldest:
            jobs, _, due = self._oldest.propose(alike, now)
        else:
            due = heads[0].accepted_ns + 1000 * self._direct.max_queue_delay_microseconds
            enough = len(alike) >= self._direct.minimum_slot_utilization * self._slot_count
            jobs = alike if enough or due <= now else []
        if not jobs:
            self._due = min(self._due, due)
        return jobs

    def start(self, instance: InstanceRunner, jobs: list[Job]) -> list[Job]:
        by_slot = {}
        for job in jobs:
            sequence = self._sequences[job.sequence_id]
            sequence.running = by_slot[sequence.slot] = sequence.jobs.popleft()
            self._ready[instance].remove(sequence)
        if self._oldest:
            return jobs
        return [by_slot.get(n) or self._inputs.filler(jobs[0]) for n in range(max(by_slot) + 1)]

    def settle(self, now: int) -> int:
        return min(self._due, self._idle_deadline())

    def finish(self, jobs: list[Job], now: int) -> list[Job]:
        again = []
        for job in jobs:
            sequence = self._sequences.get(job.sequence_id)
            if sequence is None or sequence.running is not job:
                continue
            sequence.running = None
            if job.cancelled:
                self._break(sequence, 0, "had a request cancelled", Code.CANCELLED, now)
                continue
            if job.rescheduled and not job.finished_ns:
                job.rescheduled = job.sequence_start = False
                sequence.jobs.appendleft(job)
                again.append(job)
            self._go_on(sequence, now)
        return again

    def set_instances(self, instances: list[InstanceRunner], now: int) -> None:
        lost = [each for each in self._slots if each not in instances]
        orphans = [sequence for each in lost for sequence in self._slots[each].values()]
        self._slots = {each: self._slots.get(each, {}) for each in instances}
        self._ready = {each: self._ready.get(each, set()) for each in instances}
        for sequence in reversed(orphans):
            sequence.instance = sequence.running = None
            self._idle_since.pop(sequence, None)
            self._backlog[sequence] = None
            self._backlog.move_to_end(sequence, last=False)
        for sequence in orphans:
            self._break(sequence, 0, "lost its state with its instance", Code.UNAVAILABLE, now)
        self._seat_backlog()

    def _break(self, sequence: _Sequence, position: int, why: str, code: Code, now: int) -> None:
        """The requests from `position` on lack what came before them, up to the next START."""
        error = ServingError(f"sequence {sequence.id!r} of model '{self._model}' {why}", code)
        reason: FailureReason = "CANCELED" if code is Code.CANCELLED else "OTHER"
        jobs = sequence.jobs
        while position < len(jobs) and not jobs[position].sequence_start:
            self._drop(jobs[position], error, reason)
            del jobs[position]
        if position == len(jobs):
            sequence.accepting = False
            self._remember(sequence, why)
        if position == 0 and sequence.running is None:
            self._go_on(sequence, now)

    def _go_on(self, sequence: _Sequence, now: int) -> None:
        if sequence.jobs:
            self._offer(sequence)
        elif sequence.accepting:
            self._idle_since[sequence] = now
        else:
            self._release(sequence)

    def _offer(self, sequence: _Sequence) -> None:
        if sequence.instance is not None:
            if sequence.jobs[0].sequence_start:
                sequence.state = {}  # An earlier request may still write to the old one.
            self._inputs.prepare(sequence.jobs[0], sequence.state)
            self._ready[sequence.instance].add(sequence)

    def _release(self, sequence: _Sequence, ending: str = "") -> None:
        del self._sequences[sequence.id]
        self._idle_since.pop(sequence, None)
        self._backlog.pop(sequence, None)
        if ending:
            self._remember(sequence, ending)
        if sequence.instance is not None:
            del self._slots[sequence.instance][sequence.slot]
            self._ready[sequence.instance].discard(sequence)
            self._seat_backlog()

    def _remember(self, sequence: _Sequence, ending: str) -> None:
        self._endings[sequence.id] = ending
        if len(self._endings) > _REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)

    def _seat_backlog(self) -> None:
        while self._backlog:
            staying = (each for each in self._slots if not each.retiring)
            instance = min(staying, key=lambda each: len(self._slots[each]), default=None)
            if instance is None or len(slots := self._slots[instance]) == self._slot_count:
                return
            sequence, _ = self._backlog.popitem(last=False)
            sequence.instance = instance
            sequence.slot = next(n for n in count() if n not in slots)
            slots[sequence.slot] = sequence
            self._offer(sequence)

    def _idle_deadline(self) -> int:
        if not self._idle_since:
            return NEVER
        return next(iter(self._idle_since.values())) + 1000 * self._idle_us
