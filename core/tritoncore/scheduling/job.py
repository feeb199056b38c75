"""One accepted request, as its backend (`Request`) and its caller (`Call`) use it.

A job is *finished* once it has been given a final response, on whatever thread, and *ended* once
the loop has delivered that. Policies see it as a `Ticket`.
"""

from collections.abc import Callable, Hashable, Sequence
from threading import get_ident
from time import monotonic_ns
from typing import Protocol

from numpy import ndarray

from tritoncore.backend.layout import BatchLayout
from tritoncore.backend.request import Request
from tritoncore.errors import Code, ServingError, as_serving_error
from tritoncore.messages import InferRequest, InferResponse, OnResponse, Parameters, Window
from tritoncore.metrics import FailureReason, RequestRecord
from tritoncore.metrics.tracing import Trace
from tritoncore.scheduling.execution import Execution
from tritoncore.scheduling.mailbox import Mailbox
from tritoncore.scheduling.nesting import Nesting, cancel_orphans
from tritoncore.scheduling.signature import Signature
from tritoncore.scheduling.stream import ResponseStream
from tritoncore.tensors import Tensor, size_in_memory


def ignore(response: InferResponse) -> None:
    """The reader of a job that has none."""


def detached(raised: BaseException) -> ServingError:
    """Without its traceback, whose frames would keep the request's tensors alive."""
    error = as_serving_error(raised)
    return ServingError(error.message, error.code)


class JobOwner(Protocol):
    """What a job needs of its model."""

    name: str
    version: str
    namespace: str
    is_iterative: bool
    signature: Signature
    layout: BatchLayout
    mailbox: Mailbox
    deliver: Callable[["Job", InferResponse], None]
    """Takes a response to the job's caller. On the loop."""
    withdraw: Callable[["Job"], None]
    """Drops a cancelled job, if it is still pending."""
    pad: Callable[[Sequence["Job"]], None] | None
    """Gives the requests of a batch one length."""
    hold_back: Callable[["Job", bool], None]
    """Keeps a pending job from starting, or lets it again."""


class Job(Request, RequestRecord):
    __slots__ = (
        # What `Request` promises. They are copies, since a slot is quicker than a property.
        *("inputs", "outputs", "parameters", "priority", "timeout_us", "window", "trace_parent"),
        *("sequence_id", "sequence_start", "sequence_end", "device_outputs", "cancelled"),
        "trace_state",
        # Its way through the scheduler.
        *("deadline_ns", "later_steps_ns", "length"),
        *("owner", "on_response", "wanted", "nbytes", "batching_key", "pending", "rescheduled"),
        *("execution", "cancel_callback", "cancel_message", "failure_reason", "__weakref__"),
        # Parts that most jobs lack.
        *("stream", "nesting", "trace", "keep_state", "unpadded", "cut_back"),
    )
    trace_parent: str
    trace_state: str

    def __init__(
        self,
        owner: JobOwner,
        request: InferRequest,
        outputs: Sequence[str],
        rows: int,
        on_response: OnResponse,
        window: Window | None,
    ) -> None:
        """It has a window only if its model is decoupled."""
        self.owner = owner
        self.id = request.id
        self.inputs = request.inputs
        self.outputs = self.wanted = outputs
        self.parameters = request.parameters
        self.rows = rows
        self.priority = request.priority
        self.timeout_us = request.timeout_us
        self.sequence_id = request.sequence_id
        self.sequence_start = request.sequence_start
        self.sequence_end = request.sequence_end
        self.device_outputs = request.device_outputs
        self.deadline_ns = request.deadline_ns
        self.nbytes = self.later_steps_ns = 0
        self.window = window
        self.on_response = on_response
        self.accepted_ns = monotonic_ns()
        self.started_ns = self.compute_start_ns = self.compute_end_ns = 0
        self.finished_ns = self.ended_ns = 0
        self.pending = False
        """Guarded by the runtime's lock."""
        self.cancelled = self.rescheduled = self.cache_hit = False
        self.gpu_uuid = self.trace_parent = self.trace_state = ""
        self.failure_reason: FailureReason = "BACKEND"
        self.batching_key: Hashable = None
        self.length = 1
        self.unpadded: dict[str, Tensor] | None = None
        self.cut_back: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None
        self.execution: Execution | None = None
        self.cancel_callback: Callable[[], None] | None = None
        self.cancel_message = "the request was cancelled"
        self.stream = None if window is None else ResponseStream(window)
        self.nesting: Nesting | None = None
        self.trace: Trace | None = None
        self.keep_state: Callable[[dict[str, Tensor]], None] | None = None
        """Sees all that the model gives, on the model's thread, before any of it is dropped."""

    @property
    def parents(self) -> Sequence["Job"]:
        return self.nesting.parents if self.nesting else ()

    @property
    def state_outputs(self) -> Sequence[str]:
        return self.outputs[len(self.wanted) :]

    def has_device_inputs(self) -> bool:
        for tensor in self.inputs.values():  # noqa: SIM110 - a generator takes twice as long
            if type(tensor) is not ndarray:
                return True
        return False

    # The backend's side, on any thread.

    def respond(
        self, outputs: dict[str, Tensor] | None = None, parameters: Parameters | None = None
    ) -> None:
        if not self.finished_ns:
            self._finish(self._response(outputs, parameters, True))

    def fail(self, error: ServingError, *, final: bool = True) -> None:
        if self.finished_ns:
            return
        failures = self.execution.failures if self.execution else None
        if failures is not None and self.failure_reason == "BACKEND":
            failures.setdefault(self, error)
            return
        response = InferResponse(self.owner.name, self.owner.version, self.id, {}, None, error)
        if final or self.stream is None:
            self._finish(response)
        else:
            response.final = False
            self._send(response, None, wait=False)

    def refuse(self, error: ServingError, reason: FailureReason) -> None:
        """Fails the request for a cause that lies outside its backend."""
        if not self.finished_ns:
            self.failure_reason = reason
            self.fail(error)

    def send(self, outputs: dict[str, Tensor], parameters: Parameters | None = None) -> None:
        if get_ident() == self.owner.mailbox.loop_thread:
            raise ServingError("send() would block the event loop; use `await send_async()`")
        self._send(self._response(outputs, parameters, False), None, wait=True)

    async def send_async(
        self, outputs: dict[str, Tensor], parameters: Parameters | None = None
    ) -> None:
        if self.stream:
            await self.stream.wait_for_room()
        self.send_nowait(outputs, parameters)

    def send_nowait(
        self,
        outputs: dict[str, Tensor],
        parameters: Parameters | None = None,
        on_read: Callable[[], None] | None = None,
    ) -> None:
        self._send(self._response(outputs, parameters, False), on_read, wait=False)

    def on_cancel(self, callback: Callable[[], None]) -> None:
        self.cancel_callback = callback
        if self.cancelled:
            self.owner.mailbox.post(self._tell_backend)

    def reschedule(self) -> None:
        if not self.owner.is_iterative:
            raise ServingError(
                f"model '{self.owner.name}' rescheduled a request, which needs "
                "`sequence_batching { iterative_sequence: true }` in its config",
                Code.INVALID_ARGUMENT,
            )
        self.rescheduled = True

    def _response(
        self, outputs: dict[str, Tensor] | None, parameters: Parameters | None, final: bool
    ) -> InferResponse:
        owner = self.owner
        shown, error = {}, None
        if outputs:
            try:
                if self.keep_state:
                    self.keep_state(outputs)
                if self.cut_back:
                    outputs = self.cut_back(outputs)
                shown = owner.signature.present(outputs, self.wanted, self.device_outputs)
            except Exception as raised:
                error = detached(raised)
        return InferResponse(owner.name, owner.version, self.id, shown, parameters, error, final)

    def _send(
        self, response: InferResponse, on_read: Callable[[], None] | None, wait: bool
    ) -> None:
        owner = self.owner
        if self.stream is None:
            raise ServingError(f"model '{owner.name}' is not decoupled, so it cannot stream")
        nbytes = sum(map(size_in_memory, response.outputs.values()))
        if self.stream.add(nbytes, on_read, wait):
            owner.mailbox.post(owner.deliver, self, response)
        elif on_read:
            owner.mailbox.post(on_read)

    def _finish(self, response: InferResponse) -> None:
        self.finished_ns = now = monotonic_ns()
        execution = self.execution
        batch = None if execution is None else execution.batch
        if batch and self.started_ns <= batch.compute_start_ns <= batch.compute_end_ns <= now:
            self.compute_start_ns = batch.compute_start_ns
            self.compute_end_ns = batch.compute_end_ns
        else:
            self.compute_start_ns = self.started_ns = self.started_ns or now
            self.compute_end_ns = now
        owner = self.owner
        owner.mailbox.post(owner.deliver, self, response)

    # The caller's side, on the loop.

    def cancel(self, message: str = "") -> None:
        if self.cancelled or self.ended_ns:
            return
        self.cancelled = True
        self.cancel_message = message or self.cancel_message
        self.owner.withdraw(self)
        if self.stream:
            self.stream.discard()
        self._tell_backend()
        cancel_orphans(self)

    def abandon(self, error: ServingError) -> None:
        """Ends the request with this error now, and tells whatever still works on it to stop."""
        if not self.finished_ns:
            self.refuse(error, "OTHER")
            self.cancel(error.message)

    def mark_read(self) -> None:
        if self.stream:
            self.stream.mark_read()

    def _tell_backend(self) -> None:
        callback, self.cancel_callback = self.cancel_callback, None
        if callback:
            callback()
