"""What the scheduler knows about a request that has ended."""

from dataclasses import dataclass
from itertools import accumulate


@dataclass(eq=False, slots=True)
class RequestRecord:
    """The times are from `time.monotonic_ns`, and in this order for a request that succeeded:

        accepted -queue- started -input- compute_start -infer- compute_end -output- finished  ended

    A request that failed has 0 for each point that it did not reach.
    """

    id: str
    rows: int
    accepted_ns: int
    started_ns: int
    compute_start_ns: int
    compute_end_ns: int
    finished_ns: int
    ended_ns: int
    gpu_uuid: str = ""
    """Of the instance that ran it; empty on the CPU."""
    cache_hit: bool = False


class StepTimes:
    """As in Triton, an ensemble's compute times are the sums of its steps', without their waits."""

    compute_ns = 0, 0, 0

    def add(self, step: RequestRecord) -> None:
        input_ns, infer_ns, output_ns = self.compute_ns
        self.compute_ns = (
            input_ns + step.compute_start_ns - step.started_ns,
            infer_ns + step.compute_end_ns - step.compute_start_ns,
            output_ns + step.finished_ns - step.compute_end_ns,
        )

    def record(self, whole: RequestRecord) -> RequestRecord:
        started, start, end, finished = accumulate(self.compute_ns, initial=whole.started_ns)
        return RequestRecord(
            whole.id, whole.rows, whole.accepted_ns, started, start, end, finished, whole.ended_ns
        )
