"""One call of a backend's `execute`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritoncore.backend.batch import Batch
from tritoncore.errors import ServingError
from tritoncore.policies.policy import Runner
from tritoncore.policies.rate_limiter import Claim

if TYPE_CHECKING:
    from tritoncore.scheduling.job import Job
    from tritoncore.scheduling.nesting import Child


@dataclass(eq=False, slots=True)
class Execution:
    """Jobs point at their execution, so it lets go of them once `execute` has returned."""

    instance: Runner
    claim: Claim | None
    jobs: list[Job]
    batch: Batch | None
    """The backend's own list of the jobs, which it may keep or change."""
    rows: int
    """Not counting fillers."""
    started_ns: int
    failures: dict[Job, ServingError] | None
    """Kept back until `execute` returns, if the batch may be run again singly."""
    children: set[Child] | None = None
    ancestors: set[Execution] | None = None
