"""What the dispatcher asks of a scheduling policy.

A policy does no I/O, takes no lock and reads no clock: it is called under the runtime's lock and
is given the time, in `monotonic_ns`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

from tritoncore.errors import ServingError
from tritoncore.metrics import FailureReason
from tritoncore.scheduling.job import Job

if TYPE_CHECKING:
    from tritoncore.scheduling.instance import InstanceRunner

Drop: TypeAlias = Callable[[Job, ServingError, FailureReason], None]
"""How a policy hands back a pending job that will never run."""


class Policy(ABC):
    binds_instances = False
    """Whether `peek` may answer differently for different instances, and `finish` is called."""
    staged = 0
    """The number of batches that are formed and waiting."""

    @abstractmethod
    def __iter__(self) -> Iterator[Job]:
        """The pending jobs."""

    @abstractmethod
    def add(self, job: Job, now: int) -> None:
        """Takes the job, or raises `ServingError`."""

    @abstractmethod
    def remove(self, job: Job, now: int) -> None:
        """Forgets a pending job."""

    @abstractmethod
    def advance(self, now: int) -> None:
        """Acts on the deadlines that have passed. It starts each round of `peek`."""

    @abstractmethod
    def peek(self, instance: InstanceRunner, now: int) -> list[Job]:
        """The jobs that this instance should run now; they stay pending."""

    @abstractmethod
    def start(self, instance: InstanceRunner, jobs: list[Job]) -> list[Job]:
        """Takes out a prefix of what `peek` just gave, and returns the batch to execute."""

    @abstractmethod
    def settle(self, now: int) -> int:
        """Ends a round of `peek`. Returns the time by which the next round is due."""

    def finish(self, jobs: list[Job], now: int) -> list[Job]:
        """`execute` has returned. Gives back the jobs that are pending again."""
        return []

    @abstractmethod
    def set_instances(self, instances: list[InstanceRunner], now: int) -> None:
        """The instances that are up have changed."""

    def continues(self, sequence_id: int | str) -> bool:
        """This and `has_sequences` only look, and are called without the lock."""
        return False

    def has_sequences(self, instance: InstanceRunner | None = None) -> bool:
        return False
