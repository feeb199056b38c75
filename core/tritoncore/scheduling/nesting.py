"""The tree of nested requests: ensembles' steps, and calls that a model makes while it runs.

A model's calls are kept with its execution, so that a whole batch shares one set of children.
An ensemble's request has no execution, and keeps its steps itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tritoncore.errors import ServingError
from tritoncore.metrics.record import StepTimes

if TYPE_CHECKING:
    from tritoncore.scheduling.execution import Execution
    from tritoncore.scheduling.job import Job


class Child(Protocol):
    """A nested request, as its parents see it."""

    @property
    def parents(self) -> Sequence[Job]: ...

    def cancel(self) -> None: ...


@dataclass(eq=False, slots=True)
class Nesting:
    """The part of a job that has parents, or is an ensemble's."""

    parents: Sequence[Job] = ()
    sibling_sets: Sequence[set[Child]] = ()
    """Its parents' sets of children, which it leaves when it ends."""
    children: set[Child] | None = None
    step_times: StepTimes | None = None
    """Only an ensemble's request has them."""
    share: object = None
    """An ensemble's `Share` of the memory between steps."""


def nesting_of(job: Job) -> Nesting:
    job.nesting = job.nesting or Nesting()
    return job.nesting


def step_times_of(job: Job) -> StepTimes | None:
    return job.nesting.step_times if job.nesting else None


def is_ensemble_step(parents: Sequence[Job]) -> bool:
    return bool(parents and step_times_of(parents[0]))


def children_of(job: Job) -> tuple[Child, ...]:
    """With those of the other requests of its batch."""
    keeper = job.execution or job.nesting
    return tuple(keeper.children or ()) if keeper else ()


def _whole_batch(parents: Sequence[Job]) -> Execution | None:
    """The execution whose batch this very list is. A BLS call usually has that for its parents."""
    execution = parents[0].execution if parents else None
    return execution if execution is not None and execution.batch is parents else None


def join_parents(child: Child) -> list[set[Child]]:
    """Returns the sets that it must leave when it ends."""
    parents = child.parents
    execution = _whole_batch(parents)
    sibling_sets = []
    for keeper in [execution] if execution else {p.execution or nesting_of(p) for p in parents}:
        if keeper.children is None:
            keeper.children = set()
        keeper.children.add(child)
        sibling_sets.append(keeper.children)
    return sibling_sets


def cancel_orphans(job: Job) -> None:
    """Cancels those children of a cancelled job that no other parent still wants."""
    for child in children_of(job):
        if job in child.parents and all(p.cancelled or p.ended_ns for p in child.parents):
            child.cancel()


def fail_with_steps(ensemble: Job, error: ServingError) -> None:
    ensemble.refuse(error, "CANCELED" if ensemble.cancelled else "OTHER")
    cancel_children(ensemble)


def cancel_children(job: Job) -> None:
    for child in children_of(job):
        child.cancel()


def ancestors(parents: Sequence[Job]) -> set[Execution]:
    """The executions on whose behalf a request with these parents is made."""
    execution = _whole_batch(parents)
    if execution and execution.ancestors:
        return execution.ancestors
    found = set()
    generation = set(parents)
    while generation:
        job = generation.pop()
        generation.update(job.parents)
        if job.execution:
            found.add(job.execution)
    if execution:
        execution.ancestors = found
    return found
