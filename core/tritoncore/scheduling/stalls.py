"""Cancels a stream whose reader has stopped, since its model may be holding an instance."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tritoncore.scheduling.job import Job


class StallWatch:
    """For the loop only."""

    __slots__ = ("_timeout", "_timer")

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None

    def start(self, job: Job) -> None:
        """Call it whenever a response goes to the reader."""
        if self._timer is None:
            self._check(job, -1)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self, job: Job, reads_before: int) -> None:
        self._timer = None
        if job.flow is None or not job.flow.unread:
            return
        reads, reader, excused = job.flow.reads, "its reader", False
        if job.parents and (ensemble := job.parents[0]).steps and ensemble.flow:
            reads += ensemble.flow.reads
            reader = "the rest of the ensemble"
            excused = not job.flow.is_filling or _is_under_way(ensemble)
        if reads == reads_before and not excused:
            job.cancel(
                f"the request was cancelled because {reader} took no response for "
                f"{self._timeout:g} s (--stalled-reader-timeout-secs)"
            )
        else:
            self._timer = job.model.runtime.loop.call_later(self._timeout, self._check, job, reads)


def _is_under_way(ensemble: Job) -> bool:
    """Whether it waits for its own reader, or has a step that is free to work."""
    return bool(ensemble.flow and ensemble.flow.unread) or any(
        isinstance(step, type(ensemble))
        and not (step.pending or (step.flow and step.flow.is_filling))
        for step in ensemble.children or ()
    )
