"""A model's open requests: the delivery of their responses, and the accounts at their ends."""

from collections.abc import Callable
from time import monotonic_ns

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferResponse
from tritoncore.metrics import ModelStats, RequestRecord
from tritoncore.scheduling.budget import Account
from tritoncore.scheduling.job import Job, ignore
from tritoncore.scheduling.nesting import Nesting, step_times_of
from tritoncore.scheduling.runtime import Runtime
from tritoncore.scheduling.stalls import watch_reader
from tritoncore.scheduling.stream import ResponseStream


class Ledger:
    """For the loop only. Warm-up requests, fillers and parts are not among `jobs`, nor counted."""

    def __init__(self, runtime: Runtime, stats: ModelStats) -> None:
        self.jobs: set[Job] = set()
        self.account = Account(runtime.budget)
        self.last_end_ns = monotonic_ns()
        self.on_end: Callable[[Job], None] | None = None
        self._runtime = runtime
        self._stats = stats

    def deliver(self, job: Job, response: InferResponse) -> None:
        """A final response ends the job, and whatever comes after that is dropped."""
        if job.ended_ns:
            return
        if job.trace:
            job.trace.record_outputs(response.outputs)
        if job.stream:
            self._note_streamed(job, job.stream, response)
            if not response.final:
                if not job.cancelled:
                    job.on_response(response)
                return

        job.ended_ns = monotonic_ns()
        if job.cancelled and job.failure_reason != "OTHER":
            response.outputs = {}
            response.error = ServingError(job.cancel_message, Code.CANCELLED)
            job.failure_reason = "CANCELED"
        if job in self.jobs:
            self._account(job, response.error is None)
        if self.on_end:
            self.on_end(job)
        if job.trace:
            job.trace.end(job, response.error)
        # These may point back at the job, and a cycle would keep its tensors until a collection.
        on_response, job.on_response = job.on_response, ignore
        job.cancel_callback = job.keep_state = None
        on_response(response)

    def release(self, job: Job) -> None:
        self.account.add(-job.nbytes)
        if job.window:
            self.account.budget.return_window(job.window)

    def _note_streamed(self, job: Job, stream: ResponseStream, response: InferResponse) -> None:
        if not stream.has_responded and (response.outputs or response.error):
            stream.has_responded = True
            if job in self.jobs:
                self._stats.record_first_response(monotonic_ns() - job.accepted_ns)
        if response.final:
            stream.close()
            return
        if response.error:
            stream.has_failed = True
        timeout = self._runtime.settings.stalled_reader_timeout_secs
        if timeout and stream.stall_timer is None and job in self.jobs:
            watch_reader(job, timeout)

    def _account(self, job: Job, succeeded: bool) -> None:
        self.jobs.remove(job)
        self.last_end_ns = job.ended_ns
        self.release(job)
        stats, nesting = self._stats, job.nesting
        stats.open -= 1
        if nesting:
            for siblings in nesting.sibling_sets:
                siblings.discard(job)
        if not succeeded or (job.stream and job.stream.has_failed):
            stats.record_failure(job.failure_reason, job.ended_ns - job.accepted_ns)
        else:
            stats.record_success(self._nested_record(job, nesting) if nesting else job)

    def _nested_record(self, job: Job, nesting: Nesting) -> RequestRecord:
        """An ensemble has its steps' times, and a step adds its own to its ensemble's."""
        record: RequestRecord = job
        if nesting.step_times:
            record = nesting.step_times.record(job)
            self._stats.record_execution(job.rows, *nesting.step_times.compute_ns)
        if nesting.parents and (of_ensemble := step_times_of(nesting.parents[0])):
            of_ensemble.add(record)
        return record
