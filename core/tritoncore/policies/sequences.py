"""The sequence batcher: slots, the backlog, idle timeouts, and the direct and oldest strategies.

A sequence keeps one slot of one instance until it ends, and runs one request at a time.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.policies.batcher import BatchFormer
from tritoncore.policies.policy import NEVER, Drop, DropReason, Policy, Rule, Runner, Ticket
from tritoncore.policies.ranking import Ranking

_REMEMBERED_ENDINGS = 4096


class SequenceTicket(Ticket, Protocol):
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool
    cancelled: bool
    rescheduled: bool
    finished_ns: int


S = TypeVar("S", bound=SequenceTicket)


class Controls(Protocol[S]):
    """Gives requests the tensors that the server adds to a sequence's own."""

    takes_text_ids: bool

    def check_id(self, sequence_id: int | str, /) -> None:
        """Raises if the model cannot be given this id."""

    def prepare(self, ticket: S, state: dict[str, Any], /) -> None:
        """Readies a sequence's next request, whose outputs will update `state`."""

    def filler(self, like: S, /) -> S:
        """A request for a slot that has none, so that the later slots keep their rows."""


@dataclass(eq=False, slots=True)
class _Sequence(Generic[S]):
    id: int | str
    tickets: deque[S] = field(default_factory=deque)
    state: dict[str, Any] = field(default_factory=dict)
    instance: Runner | None = None
    slot: int = 0
    ready: S | None = None
    running: S | None = None
    accepting: bool = True
    """False once its END request has arrived."""


class _Seats(Generic[S]):
    """One instance's slots, and the next requests of the sequences in them."""

    def __init__(self) -> None:
        self.sequences: dict[int, _Sequence[S]] = {}
        self.lines: dict[Hashable, Ranking[S]] = {}
        """By shape, each with the oldest first."""
        self._vacated: list[int] = []

    def seat(self, sequence: _Sequence[S]) -> None:
        """In the lowest slot that is free."""
        sequence.slot = heappop(self._vacated) if self._vacated else len(self.sequences)
        self.sequences[sequence.slot] = sequence

    def vacate(self, sequence: _Sequence[S]) -> None:
        self.set_ready(sequence, None)
        del self.sequences[sequence.slot]
        heappush(self._vacated, sequence.slot)

    def set_ready(self, sequence: _Sequence[S], ticket: S | None) -> None:
        if (before := sequence.ready) is not None:
            line = self.lines[before.batching_key]
            line.discard(before)
            if not line.entries:
                del self.lines[before.batching_key]
        sequence.ready = ticket
        if ticket is not None:
            if ticket.batching_key not in self.lines:
                self.lines[ticket.batching_key] = Ranking()
            self.lines[ticket.batching_key].put(ticket, ticket.accepted_ns)


class SequenceBatcher(Policy[S]):
    binds_instances = True

    def __init__(
        self, config: ModelConfig, drop: Drop[S], controls: Controls[S], rule: Rule[S] | None = None
    ) -> None:
        batching = config.sequence_batching
        self._model = config.name
        self._drop = drop
        self._controls = controls
        self._iterative = batching.iterative_sequence
        self._idle_us = batching.max_sequence_idle_microseconds
        self._direct = batching.direct
        self._oldest: BatchFormer[S] | None = None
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
        self._sequences: dict[int | str, _Sequence[S]] = {}
        self._seats: dict[Runner, _Seats[S]] = {}
        self._backlog: OrderedDict[_Sequence[S], None] = OrderedDict()
        self._idle_since: OrderedDict[_Sequence[S], int] = OrderedDict()
        self._endings: OrderedDict[int | str, str] = OrderedDict()
        self._own_ids = count(1)
        self._due = NEVER

    def __iter__(self) -> Iterator[S]:
        return (ticket for sequence in self._sequences.values() for ticket in sequence.tickets)

    def continues(self, sequence_id: int | str) -> bool:
        sequence = self._sequences.get(sequence_id)
        return sequence is not None and sequence.accepting

    def has_sequences(self, instance: Runner | None = None) -> bool:
        if instance is None:
            return bool(self._sequences)
        return bool((seats := self._seats.get(instance)) and seats.sequences)

    def add(self, ticket: S, now: int) -> None:
        alone = self._iterative and not ticket.sequence_id
        if alone:
            ticket.sequence_id, ticket.sequence_start = self._unused_id(), True
        self._check(ticket)
        sequence = self._sequences.get(ticket.sequence_id)
        if sequence is None:
            sequence = self._sequences[ticket.sequence_id] = _Sequence(ticket.sequence_id)
            self._endings.pop(sequence.id, None)
            self._backlog[sequence] = None
        sequence.accepting = not (ticket.sequence_end or alone)
        sequence.tickets.append(ticket)
        self._idle_since.pop(sequence, None)
        if sequence.instance is None:
            self._seat_backlog()
        elif len(sequence.tickets) == 1 and sequence.running is None:
            self._make_ready(sequence)

    def _unused_id(self) -> int | str:
        candidates = map(str, self._own_ids) if self._controls.takes_text_ids else self._own_ids
        return next(each for each in candidates if each not in self._sequences)

    def _check(self, ticket: S) -> None:
        if not ticket.sequence_id:
            raise invalid(
                f"model '{self._model}' is stateful, so a request needs a sequence_id "
                "(correlation ID) that is not 0 or empty"
            )
        if ticket.rows != 1:
            raise invalid(
                f"a request in a sequence of model '{self._model}' must have batch size 1, "
                f"not {ticket.rows}"
            )
        self._controls.check_id(ticket.sequence_id)
        if not ticket.sequence_start and not self.continues(ticket.sequence_id):
            ending = self._endings.get(ticket.sequence_id, "has not begun, or has ended")
            raise invalid(
                f"sequence {ticket.sequence_id!r} of model '{self._model}' {ending}; "
                "a sequence's first request must have the START flag (sequence_start)"
            )

    def remove(self, ticket: S, now: int) -> None:
        sequence = self._sequences[ticket.sequence_id]
        position = sequence.tickets.index(ticket)
        del sequence.tickets[position]
        self._break(sequence, position, "lost a request that was cancelled", Code.CANCELLED, now)

    def begin_round(self, now: int) -> None:
        self._due = NEVER
        while self._idle_deadline() <= now:
            ending = (
                f"timed out after {self._idle_us} microseconds without a request "
                "(max_sequence_idle_microseconds)"
            )
            self._release(next(iter(self._idle_since)), ending)

    def peek(self, instance: Runner, now: int) -> list[S]:
        if instance not in self._seats:
            return []
        for line in sorted(self._seats[instance].lines.values(), key=attrgetter("first_rank")):
            if self._oldest:
                batch, _, due = self._oldest.propose(line, now)
            else:
                due = line.first_rank + 1000 * self._direct.max_queue_delay_microseconds
                wanted = self._direct.minimum_slot_utilization * self._slot_count
                batch = list(line) if len(line.entries) >= wanted or due <= now else []
            if batch:
                return batch
            self._due = min(self._due, due)
        return []

    def start(self, instance: Runner, tickets: list[S]) -> list[S]:
        by_slot = {}
        for ticket in tickets:
            sequence = self._sequences[ticket.sequence_id]
            sequence.running = by_slot[sequence.slot] = sequence.tickets.popleft()
            self._seats[instance].set_ready(sequence, None)
        if self._oldest:
            return tickets
        return [
            by_slot.get(n) or self._controls.filler(tickets[0]) for n in range(max(by_slot) + 1)
        ]

    def end_round(self, now: int) -> int:
        return min(self._due, self._idle_deadline())

    def finish(self, batch: list[S], now: int) -> list[S]:
        again = []
        for ticket in batch:
            sequence = self._sequences.get(ticket.sequence_id)
            if sequence is None or sequence.running is not ticket:
                continue
            sequence.running = None
            if ticket.cancelled:
                self._break(sequence, 0, "had a request cancelled", Code.CANCELLED, now)
                continue
            if ticket.rescheduled and not ticket.finished_ns:
                ticket.rescheduled = ticket.sequence_start = False
                sequence.tickets.appendleft(ticket)
                again.append(ticket)
            self._continue_or_end(sequence, now)
        return again

    def set_instances(self, instances: Sequence[Runner], now: int) -> None:
        lost = [seats for each, seats in self._seats.items() if each not in instances]
        orphans = [sequence for seats in lost for sequence in seats.sequences.values()]
        self._seats = {each: self._seats.get(each) or _Seats() for each in instances}
        for sequence in reversed(orphans):
            sequence.instance = sequence.ready = sequence.running = None
            self._idle_since.pop(sequence, None)
            self._backlog[sequence] = None
            self._backlog.move_to_end(sequence, last=False)
        for sequence in orphans:
            self._break(sequence, 0, "lost its state with its instance", Code.UNAVAILABLE, now)
        self._seat_backlog()

    def _break(self, sequence: _Sequence[S], position: int, why: str, code: Code, now: int) -> None:
        """The requests from `position` on lack what came before them, up to the next START."""
        error = ServingError(f"sequence {sequence.id!r} of model '{self._model}' {why}", code)
        reason: DropReason = "CANCELED" if code is Code.CANCELLED else "OTHER"
        tickets = sequence.tickets
        while position < len(tickets) and not tickets[position].sequence_start:
            self._drop(tickets[position], error, reason)
            del tickets[position]
        if position == len(tickets):
            sequence.accepting = False
            self._remember_ending(sequence, why)
        if position == 0 and sequence.running is None:
            self._continue_or_end(sequence, now)

    def _continue_or_end(self, sequence: _Sequence[S], now: int) -> None:
        if sequence.tickets:
            self._make_ready(sequence)
        elif sequence.accepting:
            self._idle_since[sequence] = now
        else:
            self._release(sequence)

    def _make_ready(self, sequence: _Sequence[S]) -> None:
        if sequence.instance is not None:
            seats = self._seats[sequence.instance]
            seats.set_ready(sequence, None)  # `prepare` may change the request's shape.
            if sequence.tickets[0].sequence_start:
                sequence.state = {}  # An earlier request may still write to the old one.
            self._controls.prepare(sequence.tickets[0], sequence.state)
            seats.set_ready(sequence, sequence.tickets[0])

    def _release(self, sequence: _Sequence[S], ending: str = "") -> None:
        del self._sequences[sequence.id]
        self._idle_since.pop(sequence, None)
        self._backlog.pop(sequence, None)
        if ending:
            self._remember_ending(sequence, ending)
        if sequence.instance is not None:
            self._seats[sequence.instance].vacate(sequence)
            self._seat_backlog()

    def _remember_ending(self, sequence: _Sequence[S], ending: str) -> None:
        self._endings[sequence.id] = ending
        if len(self._endings) > _REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)

    def _seat_backlog(self) -> None:
        while self._backlog:
            taken = {each: len(s.sequences) for each, s in self._seats.items() if not each.retiring}
            instance = min(taken, key=taken.__getitem__, default=None)
            if instance is None or taken[instance] == self._slot_count:
                return
            sequence, _ = self._backlog.popitem(last=False)
            sequence.instance = instance
            self._seats[instance].seat(sequence)
            self._make_ready(sequence)

    def _idle_deadline(self) -> int:
        if not self._idle_since:
            return NEVER
        return next(iter(self._idle_since.values())) + 1000 * self._idle_us
