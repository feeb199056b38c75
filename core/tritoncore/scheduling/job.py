"""One accepted request, from acceptance to its end.

A job has three faces: the backend's `Request`, the caller's `Call`, and the record that metrics
and traces read. It is *finished* once a final response has been given, on whatever thread, and
*ended* once the loop has delivered that. Only `_end` counts a request, and it runs once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from threading import get_ident
from time import monotonic_ns
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tritoncore.backend.request import Request
from tritoncore.errors import Code, ServingError, as_serving_error
from tritoncore.messages import InferRequest, InferResponse, OnResponse, Parameters, Window
from tritoncore.metrics import FailureReason
from tritoncore.scheduling.flow import Flow
from tritoncore.scheduling.stalls import StallWatch
from tritoncore.tensors import Tensor, size_in_bytes

if TYPE_CHECKING:
    from tritoncore.metrics.tracing import Trace
    from tritoncore.scheduling.ensemble import StepTimes
    from tritoncore.scheduling.instance import Execution
    from tritoncore.scheduling.model import ServedModel
    from tritoncore.scheduling.ordering import ResponseOrder


_HOST_TYPES = frozenset([np.ndarray])


def ignore(response: InferResponse) -> None:
    """The reader of a job that has none."""


def detached(raised: BaseException) -> ServingError:
    """Without its traceback, whose frames would keep the request's tensors alive."""
    error = as_serving_error(raised)
    return ServingError(error.message, error.code)


class Child(Protocol):
    """A nested request, as its parents see it."""

    parents: Sequence[Job]

    def cancel(self) -> None: ...


class Job(Request):
    # Slots are the quickest to read. What few jobs have is left to the dict, and made on demand.
    __slots__ = (
        *("__dict__", "__weakref__", "_cancel_callback", "model", "on_response", "wanted"),
        *("id", "inputs", "outputs", "parameters", "rows", "priority", "timeout_us", "window"),
        *("sequence_id", "sequence_start", "sequence_end", "device_outputs", "cancelled"),
        *("accepted_ns", "started_ns", "compute_start_ns", "compute_end_ns", "finished_ns"),
        *("ended_ns", "pending", "rescheduled", "cache_hit", "counted", "gpu_uuid", "lane"),
        *("nbytes", "batching_key", "execution", "flow", "order", "trace", "parents", "steps"),
        *("keep_outputs", "trace_parent"),
    )
    trace_parent: str
    lane: int
    failure_reason: FailureReason = "BACKEND"
    children: set[Child] | None = None
    families: Sequence[set[Child]] = ()
    _cancel_message = "the request was cancelled"
    _stall_watch: StallWatch | None = None
    _responded = False
    _failed = False

    def __init__(
        self,
        model: ServedModel,
        request: InferRequest,
        outputs: Sequence[str],
        rows: int,
        on_response: OnResponse,
    ) -> None:
        self.model = model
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
        self.nbytes = request.nbytes
        self.on_response = on_response
        self.accepted_ns = monotonic_ns()
        self.started_ns = self.compute_start_ns = self.compute_end_ns = 0
        self.finished_ns = self.ended_ns = 0
        self.pending = False
        """Guarded by the runtime's lock."""
        self.cancelled = self.rescheduled = self.cache_hit = False
        self.counted = True
        self.gpu_uuid = self.trace_parent = ""
        self.window = None
        self.batching_key: Hashable = None
        self.execution: Execution | None = None
        self.flow: Flow | None = None
        self.order: ResponseOrder | None = None
        self.trace: Trace | None = None
        self.parents: Sequence[Job] = ()
        self.steps: StepTimes | None = None
        """Only an ensemble's request has them."""
        self.keep_outputs: Callable[[dict[str, Tensor]], None] | None = None
        """Sees all that the model gives, on the model's thread, before any of it is dropped."""
        self._cancel_callback: Callable[[], None] | None = None

    def open_stream(self, window: Window, stall_timeout: float) -> None:
        self.window = window
        self.flow = Flow(window)
        if stall_timeout:
            self._stall_watch = StallWatch(stall_timeout)

    def has_device_inputs(self) -> bool:
        return not _HOST_TYPES.issuperset(map(type, self.inputs.values()))

    # The backend's side, on any thread.

    def respond(
        self, outputs: dict[str, Tensor] | None = None, parameters: Parameters | None = None
    ) -> None:
        if not self.finished_ns:
            self._finish(self._response(outputs, parameters, True))

    def fail(self, error: ServingError, *, final: bool = True) -> None:
        if self.finished_ns:
            return
        model = self.model
        if final or self.flow is None:
            self._finish(InferResponse(model.name, model.version, self.id, {}, None, error))
        else:
            response = InferResponse(model.name, model.version, self.id, {}, None, error, False)
            self._stream(response, None, wait=False)

    def refuse(self, error: ServingError, reason: FailureReason) -> None:
        """Fails the request for a cause that lies outside its backend."""
        if not self.finished_ns:
            self.failure_reason = reason
            self.fail(error)

    def send(self, outputs: dict[str, Tensor], parameters: Parameters | None = None) -> None:
        if get_ident() == self.model.mailbox.loop_thread:
            raise ServingError("send() would block the event loop; use `await send_async()`")
        self._stream(self._response(outputs, parameters, False), None, wait=True)

    async def send_async(
        self, outputs: dict[str, Tensor], parameters: Parameters | None = None
    ) -> None:
        if self.flow:
            await self.flow.wait_for_room()
        self.send_nowait(outputs, parameters)

    def send_nowait(
        self,
        outputs: dict[str, Tensor],
        parameters: Parameters | None = None,
        on_read: Callable[[], None] | None = None,
    ) -> None:
        self._stream(self._response(outputs, parameters, False), on_read, wait=False)

    def on_cancel(self, callback: Callable[[], None]) -> None:
        self._cancel_callback = callback
        if self.cancelled:
            self.model.mailbox.post(Job._tell_backend, self)

    def reschedule(self) -> None:
        if not self.model.config.sequence_batching.iterative_sequence:
            raise ServingError(
                f"model '{self.model.name}' rescheduled a request, which needs "
                "`sequence_batching { iterative_sequence: true }` in its config",
                Code.INVALID_ARGUMENT,
            )
        self.rescheduled = True

    def _response(
        self, outputs: dict[str, Tensor] | None, parameters: Parameters | None, final: bool
    ) -> InferResponse:
        model = self.model
        shown, error = {}, None
        if outputs:
            try:
                if self.keep_outputs:
                    self.keep_outputs(outputs)
                shown = model.signature.present(outputs, self.wanted, self.device_outputs)
            except Exception as raised:
                error = detached(raised)
        return InferResponse(model.name, model.version, self.id, shown, parameters, error, final)

    def _stream(
        self, response: InferResponse, on_read: Callable[[], None] | None, wait: bool
    ) -> None:
        if self.flow is None:
            raise ServingError(f"model '{self.model.name}' is not decoupled, so it cannot stream")
        nbytes = sum(map(size_in_bytes, response.outputs.values()))
        if self.flow.add(nbytes, on_read, wait):
            self.model.mailbox.post(self._arrive, response)
        elif on_read:
            self.model.mailbox.post(lambda callback: callback(), on_read)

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
        self.model.mailbox.post(self._arrive, response)

    # The caller's side, on the loop.

    def cancel(self, message: str = "") -> None:
        if self.cancelled or self.ended_ns:
            return
        self.cancelled = True
        if message:
            self._cancel_message = message
        self.model.scheduler.withdraw(self)
        if self.flow:
            self.flow.discard()
        self._tell_backend()
        for child in tuple((self.execution or self).children or ()):
            if self in child.parents and all(p.cancelled or p.ended_ns for p in child.parents):
                child.cancel()

    def abandon(self, error: ServingError) -> None:
        """Ends the request with this error now, and tells whatever still works on it to stop."""
        if not self.finished_ns:
            self.refuse(error, "OTHER")
            self.cancel(error.message)

    def fail_with_children(self, error: ServingError) -> None:
        """Fails an ensemble's request, and cancels the steps that are still under way."""
        self.fail(error)
        for child in tuple(self.children or ()):
            child.cancel()

    def mark_read(self) -> None:
        if self.flow:
            self.flow.mark_read()

    def _tell_backend(self) -> None:
        callback, self._cancel_callback = self._cancel_callback, None
        if callback:
            callback()

    def _arrive(self, response: InferResponse) -> None:
        if self.order:
            self.order.offer(self, response)
        else:
            self.deliver(response)

    def deliver(self, response: InferResponse) -> None:
        if self.ended_ns:
            return
        if self.flow and not self._responded and (response.outputs or response.error):
            self._responded = True
            if self.counted:
                self.model.stats.record_first_response(monotonic_ns() - self.accepted_ns)
        if self.trace:
            self.trace.record_outputs(response.outputs)
        if response.final:
            self._end(response)
        elif not self.cancelled:
            if response.error:
                self._failed = True
            if self._stall_watch:
                self._stall_watch.start(self)
            self.on_response(response)

    def _end(self, response: InferResponse) -> None:
        self.ended_ns = monotonic_ns()
        if self.cancelled and self.failure_reason != "OTHER":
            response.outputs = {}
            response.error = ServingError(self._cancel_message, Code.CANCELLED)
            self.failure_reason = "CANCELED"
        succeeded = response.error is None
        if self.flow:
            self.flow.close()
            succeeded &= not self._failed
            if self._stall_watch:
                self._stall_watch.stop()
        if self.parents:
            for family in self.families:
                family.discard(self)
        if self.counted:
            self.model.settle(self, succeeded)
        if self.trace:
            self.trace.end(self, response.error)
        # These may point back here, and a cycle would keep the tensors until the next collection.
        on_response, self.on_response = self.on_response, ignore
        self._cancel_callback = self.keep_outputs = None
        on_response(response)
