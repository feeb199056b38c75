"""`preserve_ordering`: responses leave in the order in which their requests were started."""

from collections import deque

from tritoncore.messages import InferResponse
from tritoncore.scheduling.job import Job


class ResponseOrder:
    def __init__(self) -> None:
        self._started: deque[Job] = deque()
        self._held: dict[Job, list[InferResponse]] = {}

    def enter(self, job: Job) -> None:
        """Called under the runtime's lock, on any thread."""
        if job.order is None:
            job.order = self
            self._started.append(job)

    def offer(self, job: Job, response: InferResponse) -> None:
        if job.ended_ns:
            return
        self._held.setdefault(job, []).append(response)
        if job.flow and job.flow.is_filling:
            # Its model would soon wait for room, and then might never finish the earlier requests.
            self._release(job)
        while self._started:
            first = self._started[0]
            self._release(first)
            if not first.ended_ns:
                return
            self._started.popleft()

    def _release(self, job: Job) -> None:
        for response in self._held.pop(job, ()):
            job.deliver(response)
