"""`preserve_ordering`: responses leave in the order in which their requests were entered here."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from tritoncore.config.schema import ModelConfig, ModelQueuePolicy
from tritoncore.messages import InferResponse
from tritoncore.scheduling.budget import Account
from tritoncore.scheduling.job import Job
from tritoncore.tensors import size_in_memory


def is_fixed_on_arrival(config: ModelConfig, max_unfinished: int) -> bool:
    """Whether the order is known as requests arrive, so that they may start in any other.

    DELAY changes it later. Under a cap on unfinished requests, those that are held here
    could keep an earlier one from ever starting.
    """
    batching = config.dynamic_batching
    policies = batching.default_queue_policy, *batching.priority_queue_policy.values()
    delays = any(policy.timeout_action == ModelQueuePolicy.DELAY for policy in policies)
    return batching.preserve_ordering and not (delays or max_unfinished)


class ResponseOrder:
    """For the loop only, except that any thread may read `is_full`."""

    def __init__(
        self, deliver: Callable[[Job, InferResponse], None], on_arrival: bool, account: Account
    ) -> None:
        self.on_arrival = on_arrival
        """Whether requests are entered as they arrive, or else as they start."""
        self.is_full = False
        """Whether so much waits for a request which has started that no other should start."""
        self.on_room: Callable[[], None] = lambda: None
        self._deliver = deliver
        self._account = account
        self._nbytes = 0
        self._held: OrderedDict[Job, list[InferResponse]] = OrderedDict()

    def enter(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if not job.ended_ns:
                self._held.setdefault(job, [])

    def offer(self, job: Job, response: InferResponse) -> None:
        if job not in self._held:
            self._deliver(job, response)
            return
        self._held[job].append(response)
        self._count(response, 1)
        # A request that never ran has only an error to give. With a stream that is filling, the
        # model would soon wait for room, and then might never finish the earlier requests.
        if job.execution is None or (job.stream and job.stream.is_filling):
            self._release(job)
        while self._held and self._release(next(iter(self._held))):
            pass
        was_full = self.is_full
        self.is_full = (
            2 * self._nbytes > self._account.budget.limit and not next(iter(self._held)).pending
        )
        if was_full and not self.is_full:
            self.on_room()

    def _count(self, response: InferResponse, sign: int) -> None:
        nbytes = sign * sum(map(size_in_memory, response.outputs.values()))
        self._nbytes += nbytes
        self._account.add(nbytes)

    def _release(self, job: Job) -> bool:
        """Returns whether the job has ended."""
        responses, self._held[job] = self._held[job], []
        for response in responses:
            self._count(response, -1)
            self._deliver(job, response)
        if job.ended_ns:
            del self._held[job]
        return bool(job.ended_ns)
