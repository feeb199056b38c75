"""The default scheduler and the dynamic batcher.

A free instance is given a batch from the line whose head is first, passing over lines that are
only waiting out their queue delay.

Only a batch that waiting could not change is staged. When none is, a free instance forms its own
from whatever has arrived by then.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Generic, TypeAlias

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError
from tritoncore.policies.lengths import nearest_in_length
from tritoncore.policies.overload import Overload
from tritoncore.policies.policy import NEVER, Drop, Policy, Rule, Runner, T
from tritoncore.policies.queue import Line, RequestQueue
from tritoncore.policies.tuner import Tuner

Proposal: TypeAlias = tuple[list[T], bool, int]
"""The batch, which is empty if it is better to wait; whether it is complete, in that neither time
nor new requests would change it; and when the waiting ends."""


class BatchFormer(Generic[T]):
    """Chooses how many of the requests at the head of a line make the next batch."""

    def __init__(
        self,
        max_rows: int,
        preferred: Collection[int] = (),
        delay_us: int = 0,
        rule: Rule[T] | None = None,
    ) -> None:
        self.max_rows = max(max_rows, 1)
        self._preferred = frozenset(preferred or [self.max_rows])
        self._delay_ns = 1000 * delay_us
        self._rule = rule
        self.largest_preferred = max(self._preferred)

    def propose(self, line: Iterable[T], now: int) -> Proposal[T]:
        batch: list[T] = []
        rows = preferred_count = preferred_rows = 0
        max_rows, preferred, rule = self.max_rows, self._preferred, self._rule
        closed = True
        for ticket in line:
            size = ticket.rows or 1  # Or a batch could hold any number of empty requests.
            if rows and (rows + size > max_rows or (rule is not None and not rule(batch, ticket))):
                break
            batch.append(ticket)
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
            complete = closed or preferred_rows == self.largest_preferred
            return batch[:preferred_count] or batch, complete, NEVER
        due = min([ticket.accepted_ns for ticket in batch]) + self._delay_ns
        if closed and due <= now:
            # As in Triton, a queue that has fallen behind gets full batches.
            return batch, True, NEVER
        if preferred_count:
            return batch[:preferred_count], False, NEVER
        if due <= now or rows > self.largest_preferred:
            return batch, False, NEVER
        return [], False, due


def _within_one_shape(rule: Rule[T] | None) -> Rule[T]:
    return lambda batch, ticket: (
        ticket.batching_key == batch[0].batching_key and (rule is None or rule(batch, ticket))
    )


def _within_limit(batch: list[T], limit: int) -> list[T]:
    cost = 0
    for count, ticket in enumerate(batch):
        cost += (ticket.rows or 1) * ticket.length
        if count and cost > limit:
            return batch[:count]
    return batch


@dataclass(frozen=True, kw_only=True)
class Batching(Generic[T]):
    """What the batcher needs to know beyond Triton's config."""

    depth: int | None = None
    """The most batches to stage; None for twice the instance count."""
    rule: Rule[T] | None = None
    by_shape: bool = True
    """If not, there is a single line, and a request of another shape closes a batch."""
    has_lengths: bool = False
    is_padded: bool = False
    tuner: Tuner | None = None
    counts: Counter[str] = field(default_factory=Counter)
    """The batches by what kept them from being larger, and the totals "work" and "padding"."""


class DynamicBatcher(Policy[T]):
    """Without `dynamic_batching` in the config, each batch is a single request."""

    def __init__(self, config: ModelConfig, drop: Drop[T], how: Batching[T]) -> None:
        if config.HasField("dynamic_batching"):
            batching = config.dynamic_batching
            self._former = BatchFormer(
                config.max_batch_size,
                batching.preferred_batch_size,
                batching.max_queue_delay_microseconds,
                how.rule if how.by_shape else _within_one_shape(how.rule),
            )
        else:
            self._former = BatchFormer(1)
        self._queue = RequestQueue(config, drop, how.by_shape)
        self._model = config.name
        self._drop = drop
        self._keeps_order = config.dynamic_batching.preserve_ordering
        self._overload = Overload()
        self._retries: dict[T, None] = {}
        self._how = how
        # A padded batch is not the head of its line, and the next arrival may fit it better.
        self._fixed_depth = 0 if how.is_padded else how.depth
        self._depth = self._fixed_depth or 0
        self._tuner = how.tuner
        self._slots = 1
        self._running = 0
        self._is_capped = False
        """Whether the tuner's limit bounded the batch that `peek` gave."""

    def __iter__(self) -> Iterator[T]:
        return chain(self._retries, self._queue)

    def add(self, ticket: T, now: int) -> None:
        self._queue.add(ticket, now)

    def remove(self, ticket: T, now: int) -> None:
        if ticket in self._retries:
            del self._retries[ticket]
            return
        if line := self._queue.line_of(ticket):
            head_wait = now - next(iter(line)).accepted_ns
            was_passed_over = ticket in self._queue.passed_over_until.entries
            if was_passed_over or now - ticket.accepted_ns >= 0.75 * head_wait:
                self._overload.note_departure(ticket, now)
        self._queue.remove(ticket)

    def note_run(self, batch: list[T], rows: int, duration: int, failed: bool, now: int) -> None:
        self._overload.run_times.append(duration)
        callers = self._running
        self._running -= len(batch)
        work = cost = rows
        if self._how.has_lengths:
            work = cost = sum([ticket.rows * ticket.length for ticket in batch])
            if self._how.is_padded:
                cost = rows * max([ticket.length for ticket in batch])
                self._how.counts["work"] += work
                self._how.counts["padding"] += cost - work
        if (tuner := self._tuner) and work and not failed:
            tuner.note_run(len(batch), cost, work, duration)
            line = self._queue.turns.first
            queued = line.length if line else 0
            share = -(-(callers + queued) // self._slots)
            tuner.returns.note_run(len(batch), queued, share, tuner.longest_wait_ns, now)

    def retry_singly(self, tickets: list[T]) -> None:
        self._retries.update(dict.fromkeys(tickets))

    def hold_back(self, ticket: T, held: bool) -> None:
        # In a fixed order, the later responses would wait for it.
        if not self._keeps_order and ticket not in self._retries:
            self._queue.hold_back(ticket, held)

    def begin_round(self, now: int) -> None:
        self._queue.advance(now)

    def peek(self, instance: Runner, now: int) -> list[T]:
        if self._retries:
            return [next(iter(self._retries))]
        while line := self._queue.turns.first:
            batch, due = self._propose(line, now)
            if not batch:
                self._queue.set_aside(line, due)
                continue
            head = batch[0]
            may_leave = head.deadline_ns or self._overload.patience
            if not (may_leave and self._should_yield(line, batch, now)):
                return batch
            if head.deadline_ns or self._keeps_order:
                self._refuse_late(head, now)
            else:
                self._queue.pass_over(head, head.accepted_ns + 2 * self._overload.patience)
        return []

    def _propose(self, line: Line[T], now: int) -> tuple[list[T], int]:
        """A batch, or none and the time until which the line should wait."""
        tuner, former = self._tuner, self._former
        limit = tuner.limit if tuner else NEVER
        if line.staged:
            batch, complete, due = line.staged[0], True, NEVER
        elif self._how.is_padded:
            fixed_cost = tuner.fixed_cost if tuner else NEVER
            nearest = nearest_in_length(line.first_lane(), former.max_rows, limit, fixed_cost)
            batch, complete, due = former.propose(nearest, now)
        else:
            batch, complete, due = former.propose(line, now)
        self._is_capped = False
        if limit != NEVER and batch:
            batch = _within_limit(batch, limit)
            self._is_capped = len(_within_limit([*batch, batch[0]], limit)) == len(batch)
        if complete or tuner is None or len(batch) >= tuner.returns.expected:
            return batch, due
        if self._may_wait(line, batch, now, tuner.returns.until):
            tuner.returns.has_waited = True
            return [], tuner.returns.until
        return batch, due

    def _may_wait(self, line: Line[T], batch: list[T], now: int, until: int) -> bool:
        """Only if there is nothing else to run, and the wait could make no request late."""
        return (
            now < until < self._queue.timeouts.first_rank
            and len(batch) == line.length
            and len(self._queue.lines) == 1
            and not self._is_capped
            and not 0 < batch[0].deadline_ns < until + 2 * max(self._overload.run_times)
        )

    def _should_yield(self, line: Line[T], batch: list[T], now: int) -> bool:
        """Whether the head is too late, and a request that is not could have its place."""
        is_too_late = self._overload.is_too_late
        # A request that is delayed already has nowhere further back to go.
        if (line.lane_order[0] % 2 and not batch[0].deadline_ns) or not is_too_late(batch[0], now):
            return False
        lines = self._queue.lines
        newest = (next(reversed(each.first_lane())) for each in reversed(lines.values()))
        others_wait = line.length > len(batch) or len(lines) > 1
        return others_wait and not all(is_too_late(each, now) for each in islice(newest, 16))

    def _refuse_late(self, ticket: T, now: int) -> None:
        self._queue.remove(ticket)
        self._overload.note_refusal(ticket, now)
        message = (
            f"model '{self._model}' is overloaded: after {(now - ticket.accepted_ns) // 1000} "
            "microseconds in its queue, the request could not have been answered in time"
        )
        self._drop(ticket, ServingError(message, Code.UNAVAILABLE), "REJECTED")

    def is_full(self, batch: list[T]) -> bool:
        line = self._queue.turns.first
        return (
            bool(self._retries)
            or line is None
            or line.rows >= self._former.largest_preferred
            or self._what_limits(line, batch) != "requests"
        )

    def is_next_staged(self) -> bool:
        line = self._queue.turns.first
        return bool(line and line.staged)

    def start(self, instance: Runner, tickets: list[T]) -> list[T]:
        self._overload.note_start(len(tickets))
        self._running += len(tickets)
        if self._retries:
            del self._retries[tickets[0]]
        elif line := self._queue.turns.first:
            limit = self._what_limits(line, tickets)
            self._how.counts[limit] += 1
            if self._tuner and self._tuner.returns.expected:
                self._tuner.returns.note_start(len(tickets), limit != "requests")
            self._queue.remove_head(line, tickets)
        return tickets

    def _what_limits(self, line: Line[T], batch: list[T]) -> str:
        takes_all = len(batch) == line.length
        rows = line.rows if takes_all else sum([ticket.rows for ticket in batch])
        following = 1 if takes_all else next(islice(line, len(batch), None)).rows
        if rows + following > self._former.max_rows:
            return "max_batch_size"
        if self._is_capped:
            return "cap"
        if takes_all:
            return "lengths" if len(self._queue.lines) > 1 else "requests"
        return "lengths" if self._how.is_padded else "settings"

    def end_round(self, now: int) -> int:
        queue, former = self._queue, self._former
        line = queue.turns.first
        while (
            line
            and queue.staged < self._depth
            and line.rows - line.staged_rows >= former.largest_preferred
        ):
            batch, complete, _ = former.propose(islice(line, line.staged_length, None), now)
            if not complete:
                break
            queue.stage(line, batch)
        self.staged = queue.staged
        return min(queue.timeouts.first_rank, queue.set_aside_until.first_rank)

    def set_instances(self, instances: Sequence[Runner], now: int) -> None:
        self._slots = sum(1 if each.is_pipelined else each.concurrency for each in instances) or 1
        if self._fixed_depth is None:
            self._depth = 2 * len(instances)
            self._queue.unstage_all()
