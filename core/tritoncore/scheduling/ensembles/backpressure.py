"""Bounds what ensembles hold between their steps, as when a quick step decodes for a slow one.

Once that is half of `--max-held-bytes`, a request that holds less than half of its ensemble's
average has its steps held back in their queues. Those that hold more go on, and free it by ending.
Only the outermost ensemble counts and decides, so that two never wait for each other.
"""

from collections.abc import Iterable, Iterator
from typing import cast

from tritoncore.scheduling.budget import Account
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.nesting import children_of, is_ensemble_step, nesting_of, step_times_of
from tritoncore.tensors import Tensor, size_in_memory


def _open_steps(ensemble: Job) -> Iterator[Job]:
    for step in children_of(ensemble):
        if isinstance(step, Job):
            yield from _open_steps(step) if step_times_of(step) else [step]


class Share:
    """What one request's steps have made."""

    __slots__ = ("job", "nbytes", "whole")

    def __init__(self, whole: "Backpressure", job: Job) -> None:
        self.whole, self.job, self.nbytes = whole, job, 0

    def charge(self, tensors: Iterable[Tensor]) -> None:
        if not self.job.ended_ns:
            made = sum(map(size_in_memory, tensors))
            self.nbytes += made
            self.whole.change(made)

    def apply(self, *, anew: bool = False) -> None:
        """Holds back its pending steps, or lets them go. Call it when there are new ones."""
        if self.whole.least or anew:
            steps = list(_open_steps(self.job))
            # A model's own call, or a stream under way, may occupy an instance that others need.
            # And a sequence's requests must keep their order.
            goes_on = (
                self.nbytes >= self.whole.least
                or self.job.parents
                or self.job.sequence_id
                or any(step.stream and not step.pending for step in steps)
            )
            for step in steps:
                step.owner.hold_back(step, not goes_on)


class Backpressure:
    """One ensemble's. For the loop only."""

    def __init__(self, account: Account) -> None:
        self.least = 0
        """What a request must hold to go on."""
        self._account = account
        self._shares: dict[Job, Share] = {}
        self._total = self._total_at_review = 0

    def share_of(self, job: Job) -> Share:
        """A step that is an ensemble itself adds to its caller's."""
        nesting = nesting_of(job)
        if is_ensemble_step(nesting.parents):
            nesting.share = nesting_of(nesting.parents[0]).share
        else:
            nesting.share = self._shares[job] = Share(self, job)
        return cast("Share", nesting.share)

    def leave(self, job: Job) -> None:
        nesting_of(job).share = None  # It points back at the job.
        if share := self._shares.pop(job, None):
            self.change(-share.nbytes)

    def change(self, count: int) -> None:
        budget = self._account.budget
        self._account.add(count)
        budget.between_steps += count
        self._total += count
        is_over = 2 * budget.between_steps > budget.limit and 32 * self._total > budget.limit
        # Those held back have under half of the total, so the others' ending always moves it.
        has_moved = 4 * abs(self._total - self._total_at_review) > self._total_at_review
        if has_moved if self.least else is_over:
            self._total_at_review = self._total
            self.least = self._total // (2 * len(self._shares) or 1) if is_over else 0
            for share in self._shares.values():
                share.apply(anew=True)
