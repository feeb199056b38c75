"""What the dispatcher asks of a policy, and all that a policy sees of requests and instances.

A policy is called under the scheduler's lock. Times are in nanoseconds, on one monotonic clock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar

from tritoncore.errors import ServingError

NEVER = 2**62


class Ticket(Protocol):
    """A pending request."""

    rows: int
    batching_key: Hashable
    """Its shape: only requests with equal keys may share a batch."""
    length: int
    """The work in each of its rows: 1, unless its shape varies."""
    priority: int
    timeout_us: int
    accepted_ns: int
    deadline_ns: int
    """When its caller will leave; 0 if that is not known."""
    later_steps_ns: int
    """How long its ensemble is likely to take after it."""


class Runner(Protocol):
    """An instance of the model."""

    concurrency: int
    is_pipelined: bool
    """Its batches take turns to compute, so it gains nothing from several small ones."""
    retiring: bool
    """It finishes what it has, and is given no new sequence."""


T = TypeVar("T", bound=Ticket)

DropReason: TypeAlias = Literal["REJECTED", "CANCELED", "OTHER"]
Drop: TypeAlias = Callable[[T, ServingError, DropReason], None]
"""How a policy hands back a pending request that will never run."""
Rule: TypeAlias = Callable[[Sequence[T], T], bool]
"""Whether a request may join a batch that is not empty."""


class Policy(ABC, Generic[T]):
    """A round is `begin_round`, then any number of `peek` and `start`, then `end_round`."""

    binds_instances = False
    """Whether `peek` may answer differently for different instances, and `finish` is called."""
    staged = 0
    """The number of batches that are formed and waiting."""

    @abstractmethod
    def __iter__(self) -> Iterator[T]:
        """The pending requests."""

    @abstractmethod
    def add(self, ticket: T, now: int) -> None:
        """Takes the request, or raises `ServingError`."""

    @abstractmethod
    def remove(self, ticket: T, now: int) -> None:
        """Forgets a pending request."""

    @abstractmethod
    def begin_round(self, now: int) -> None:
        """Acts on the deadlines that have passed."""

    @abstractmethod
    def peek(self, instance: Runner, now: int) -> list[T]:
        """The requests that this instance should run now; they stay pending."""

    @abstractmethod
    def start(self, instance: Runner, tickets: list[T]) -> list[T]:
        """Takes out a prefix of what `peek` just gave, and returns the batch to execute."""

    @abstractmethod
    def end_round(self, now: int) -> int:
        """Returns the time by which the next round is due."""

    def finish(self, batch: list[T], now: int) -> list[T]:
        """`execute` has returned. Gives back the requests that are pending again."""
        return []

    def note_run(self, batch: list[T], rows: int, duration: int, failed: bool, now: int) -> None:
        """`execute` has returned, or has raised."""

    def retry_singly(self, tickets: list[T]) -> None:
        """Makes them pending again, ahead of all others."""
        raise NotImplementedError

    def hold_back(self, ticket: T, held: bool) -> None:
        """Asks that a pending request not be started for now, or takes that back."""

    @abstractmethod
    def set_instances(self, instances: Sequence[Runner], now: int) -> None:
        """The instances that are up have changed."""

    def is_full(self, batch: list[T]) -> bool:
        """Whether holding back what `peek` just gave would gain nothing."""
        return True

    def is_next_staged(self) -> bool:
        """Whether the next batch is one that no new request could join."""
        return False

    def continues(self, sequence_id: int | str) -> bool:
        """This and `has_sequences` only look, and are called without the lock."""
        return False

    def has_sequences(self, instance: Runner | None = None) -> bool:
        return False
