"""Cancels a stream whose reader has stopped, since its model may be holding an instance."""

import asyncio

from tritoncore.scheduling.job import Job
from tritoncore.scheduling.nesting import children_of, is_ensemble_step


def watch_reader(job: Job, timeout: float, reads_before: int = -1) -> None:
    """Checks again after each timeout, for as long as responses are unread. For the loop only."""
    stream = job.stream
    assert stream is not None
    stream.stall_timer = None
    if not stream.unread:
        return
    reads, reader, excused = stream.reads, "its reader", False
    if is_ensemble_step(job.parents) and (ensemble := job.parents[0]).stream:
        reads += ensemble.stream.reads
        reader = "the rest of the ensemble"
        excused = not stream.is_filling or _is_under_way(ensemble)
    if reads == reads_before and not excused:
        job.cancel(
            f"the request was cancelled because {reader} took no response for "
            f"{timeout:g} s (--stalled-reader-timeout-secs)"
        )
    else:
        loop = asyncio.get_running_loop()
        stream.stall_timer = loop.call_later(timeout, watch_reader, job, timeout, reads)


def _is_under_way(ensemble: Job) -> bool:
    """Whether it waits for its own reader, or has a step that is free to work."""
    return bool(ensemble.stream and ensemble.stream.unread) or any(
        isinstance(step, Job) and not (step.pending or (step.stream and step.stream.is_filling))
        for step in children_of(ensemble)
    )
