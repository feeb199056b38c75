"""A model's pending requests, in a line for each shape, under Triton's queue policies.

Each priority level has two lanes: `2 * level`, and behind it one for requests that were delayed.
A request's place is its lane, then its arrival there. Places order each line, and the places of
the lines' heads order the lines.

A staged batch is only a view of a line's head. Its requests stay in the queue, so they expire,
cancel and count toward `max_queue_size` like any other; such an event just discards the view.
"""

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from itertools import chain, count
from typing import Generic

from tritoncore.config.schema import ModelConfig, ModelDynamicBatching, ModelQueuePolicy
from tritoncore.errors import Code, ServingError
from tritoncore.policies.policy import NEVER, Drop, T, Ticket
from tritoncore.policies.ranking import Ranking


class _LevelPolicy:
    """One priority level's policy, as plain attributes."""

    def __init__(self, policy: ModelQueuePolicy) -> None:
        self.max_size = policy.max_queue_size
        self.timeout_us = policy.default_timeout_microseconds
        self.allows_override = policy.allow_timeout_override
        self.delays = policy.timeout_action == ModelQueuePolicy.DELAY

    def timeout_of(self, ticket: Ticket) -> int:
        """A request may shorten the default, never lengthen it."""
        if self.allows_override and ticket.timeout_us:
            return min(ticket.timeout_us, self.timeout_us or ticket.timeout_us)
        return self.timeout_us


class Line(Generic[T]):
    """The requests of one shape. Neither an empty line nor an empty lane is kept."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.lanes: dict[int, OrderedDict[T, int]] = {}
        """Each maps its requests to the numbers of their arrivals."""
        self.lane_order: list[int] = []
        self.staged: deque[list[T]] = deque()
        self.length = self.rows = self.staged_length = self.staged_rows = 0

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(map(self.lanes.__getitem__, self.lane_order))

    def first_lane(self) -> OrderedDict[T, int]:
        return self.lanes[self.lane_order[0]]

    def remove(self, ticket: T, lane: int) -> None:
        tickets = self.lanes[lane]
        del tickets[ticket]
        self.length -= 1
        self.rows -= ticket.rows
        if not tickets:
            del self.lanes[lane], self.lane_order[bisect_left(self.lane_order, lane)]


class RequestQueue(Generic[T]):
    def __init__(self, model: ModelConfig, drop: Drop[T], by_shape: bool = True) -> None:
        config = model.dynamic_batching
        if not model.HasField("dynamic_batching"):
            config = ModelDynamicBatching()
            config.default_queue_policy.allow_timeout_override = True
        self.turns: Ranking[Line[T]] = Ranking()
        """The lines that are not set aside, by the places of their heads."""
        self.set_aside_until: Ranking[Line[T]] = Ranking()
        self.timeouts: Ranking[T] = Ranking()
        self.passed_over_until: Ranking[T] = Ranking()
        self.staged = 0
        self._held_back: dict[T, int] = {}
        """They are in no line, and map to the lanes that they left."""
        self._model = model.name
        self._drop = drop
        self._by_shape = by_shape
        self._level_count = config.priority_levels
        self._default_level = config.default_priority_level if config.priority_levels else 0
        self._default_policy = _LevelPolicy(config.default_queue_policy)
        self._policies = {n: _LevelPolicy(each) for n, each in config.priority_queue_policy.items()}
        self.lines: dict[Hashable, Line[T]] = {}
        self._sizes: dict[int, int] = {}
        """Of the levels that have requests and a `max_queue_size`."""
        self._arrivals = count()

    def __iter__(self) -> Iterator[T]:
        return chain(*self.lines.values(), self._held_back)

    def add(self, ticket: T, now: int) -> None:
        level = self._level_of(ticket) if ticket.priority else self._default_level
        policy = self._policies.get(level, self._default_policy)
        if policy.max_size:
            size = self._sizes.get(level, 0)
            if size >= policy.max_size:
                raise ServingError(
                    f"Exceeds maximum queue size: {size} requests wait for model '{self._model}', "
                    "which is its max_queue_size",
                    Code.UNAVAILABLE,
                )
            self._sizes[level] = size + 1
        if (policy.timeout_us or ticket.timeout_us) and (timeout_us := policy.timeout_of(ticket)):
            self.timeouts.put(ticket, now + 1000 * timeout_us)
        self._enter(ticket, 2 * level)

    def remove(self, ticket: T) -> None:
        self._forget(ticket)
        self._leave(ticket)

    def remove_head(self, line: Line[T], tickets: list[T]) -> None:
        if self._sizes or self.timeouts.entries or self.passed_over_until.entries:
            for ticket in tickets:
                self._forget(ticket)
        rows_before = line.rows
        if len(tickets) == line.length:
            line.lanes.clear()
        else:
            for ticket in tickets:
                line.remove(ticket, line.lane_order[0])
        if line.staged and len(line.staged[0]) == len(tickets):
            line.staged.popleft()
            line.staged_length -= len(tickets)
            line.staged_rows -= rows_before - line.rows
            self.staged -= 1
        elif line.staged:
            self._unstage(line)
        self._give_turn(line)

    def stage(self, line: Line[T], batch: list[T]) -> None:
        line.staged.append(batch)
        line.staged_length += len(batch)
        line.staged_rows += sum([ticket.rows for ticket in batch])
        self.staged += 1

    def unstage_all(self) -> None:
        for line in self.lines.values():
            self._unstage(line)

    def line_of(self, ticket: T) -> Line[T] | None:
        return self.lines.get(ticket.batching_key if self._by_shape else None)

    def pass_over(self, ticket: T, until: int) -> None:
        """Until then, it waits with the delayed requests of its level."""
        self._move(ticket, 2 * self._level_of(ticket) + 1)
        self.passed_over_until.put(ticket, until)

    def hold_back(self, ticket: T, held: bool) -> None:
        if held:
            self._held_back[ticket] = self._leave(ticket)
        elif ticket in self._held_back:
            self._enter(ticket, self._leave(ticket))

    def set_aside(self, line: Line[T], until: int) -> None:
        """It has no turn until that time, or until it changes."""
        self.turns.discard(line)
        self.set_aside_until.put(line, until)

    def advance(self, now: int) -> None:
        """Recalls the lines, and rejects or delays the requests, whose time is up."""
        while (line := self.set_aside_until.first) and self.set_aside_until.first_rank <= now:
            self._give_turn(line)
        passed_over = self.passed_over_until
        while (ticket := passed_over.first) is not None and passed_over.first_rank <= now:
            passed_over.discard(ticket)
            self._move(ticket, 2 * self._level_of(ticket))
        while (ticket := self.timeouts.first) is not None and self.timeouts.first_rank <= now:
            level = self._level_of(ticket)
            policy = self._policies.get(level, self._default_policy)
            if policy.delays:
                self.timeouts.discard(ticket)
                passed_over.discard(ticket)
                self._move(ticket, 2 * level + 1)
            else:
                self.remove(ticket)
                message = (
                    f"Request timeout expired: it waited {policy.timeout_of(ticket)} microseconds "
                    f"in the queue of model '{self._model}'"
                )
                self._drop(ticket, ServingError(message, Code.UNAVAILABLE), "REJECTED")

    def _level_of(self, ticket: T) -> int:
        return ticket.priority if 0 < ticket.priority <= self._level_count else self._default_level

    def _enter(self, ticket: T, lane: int) -> None:
        key = ticket.batching_key if self._by_shape else None
        line = self.lines.get(key)
        if line is None:
            line = self.lines[key] = Line(key)
        tickets = line.lanes.get(lane)
        if opens_lane := tickets is None:
            tickets = line.lanes[lane] = OrderedDict()
            insort(line.lane_order, lane)
        tickets[ticket] = next(self._arrivals)
        line.length += 1
        line.rows += ticket.rows
        if line.staged and lane != line.lane_order[-1]:
            self._unstage(line)
        if opens_lane or line in self.set_aside_until.entries:
            self._give_turn(line)

    def _leave(self, ticket: T) -> int:
        """Returns the lane that it was in."""
        if ticket in self._held_back:
            return self._held_back.pop(ticket)
        line = self.lines[ticket.batching_key if self._by_shape else None]
        lane = 2 * self._level_of(ticket)
        lane += ticket not in line.lanes.get(lane, ())
        line.remove(ticket, lane)
        self._unstage(line)
        self._give_turn(line)
        return lane

    def _move(self, ticket: T, lane: int) -> None:
        if ticket in self._held_back:
            self._held_back[ticket] = lane
        else:
            self._leave(ticket)
            self._enter(ticket, lane)

    def _unstage(self, line: Line[T]) -> None:
        self.staged -= len(line.staged)
        line.staged.clear()
        line.staged_length = line.staged_rows = 0

    def _forget(self, ticket: T) -> None:
        self.timeouts.discard(ticket)
        self.passed_over_until.discard(ticket)
        level = self._level_of(ticket)
        if (size := self._sizes.pop(level, 0)) > 1:
            self._sizes[level] = size - 1

    def _give_turn(self, line: Line[T]) -> None:
        if line in self.set_aside_until.entries:
            self.set_aside_until.discard(line)
        if line.lanes:
            lane = line.lane_order[0]
            self.turns.put(line, lane * NEVER + next(iter(line.lanes[lane].values())))
        else:
            self.turns.discard(line)
            del self.lines[line.key]
