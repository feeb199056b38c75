"""One request through an ensemble that has a decoupled step.

A tensor is either made once, and then serves every call of the steps that read it, or is a stream.
A step with several streams among its inputs takes them pairwise, in order. A response that
lacks a tensor leaves a gap in its stream, which skips the later steps but keeps its place.

A decoupled step's response counts as read only when all that was made from it has been: each
value carries a lease on the responses that it came from. So the client's pace reaches the first
producer, and the queues between steps stay within the window.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tritoncore.errors import ServingError
from tritoncore.messages import InferResponse, Parameters, Window
from tritoncore.scheduling.ensembles.backpressure import Share
from tritoncore.scheduling.ensembles.plan import Plan, Step
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.nesting import fail_with_steps
from tritoncore.scheduling.waiting import WaitingCall
from tritoncore.tensors import Tensor


@dataclass(eq=False, slots=True)
class _Lease:
    """Starts with one holder, and calls back when the last has let go."""

    _on_free: Callable[[], None]
    holders: int = 1

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._on_free()


def _release_all(leases: Iterable[_Lease]) -> None:
    for lease in leases:
        lease.release()


class _Value(NamedTuple):
    tensor: Tensor | None
    parameters: Parameters | None = None
    lease: _Lease | None = None
    """None for a tensor that is made once."""


_Answer = tuple[dict[str, Tensor], Parameters | None]


@dataclass(eq=False, slots=True)
class _Call:
    lease: _Lease | None
    job: Job | WaitingCall | None = None
    answer: _Answer | None = None
    """Kept until the earlier calls have ended, as several instances may answer out of order."""

    def note_read(self, final: bool) -> None:
        if self.job and not final:
            self.job.mark_read()
        self.release()

    def release(self) -> None:
        """The call holds its inputs' leases until it ends, and so does each unread response."""
        if self.lease:
            self.lease.release()


@dataclass(eq=False, slots=True)
class _Node:
    """A step, or with `step` None, the ensemble's own outputs."""

    step: Step | None
    ports: dict[str, deque[_Value]]
    calls: deque[_Call] = field(default_factory=deque)
    exhausted: bool = False
    """It will not be called again."""
    closed: bool = False


class StreamingRun:
    def __init__(self, job: Job, plan: Plan, window: Window, share: Share) -> None:
        self._share = share
        self._job = job
        self._window = window
        self._inputs = plan.inputs
        self._nodes = [_Node(step, {name: deque() for name in step.reads}) for step in plan.steps]
        self._nodes.append(_Node(None, {name: deque() for name in job.wanted}))
        self._ended_tensors = set(plan.inputs)

    def start(self) -> None:
        for name in self._inputs:
            self._publish(name, _Value(self._job.inputs.get(name)))
        self._advance()

    def _publish(self, name: str, value: _Value) -> None:
        for node in self._nodes:
            if name in node.ports and not node.exhausted:
                node.ports[name].append(value)
                if value.lease:
                    value.lease.holders += 1

    def _advance(self) -> None:
        job = self._job
        try:
            while not job.cancelled and any([self._advance_node(node) for node in self._nodes]):  # noqa: C419
                pass
        except ServingError as error:
            fail_with_steps(job, error)
        if job.cancelled or not any(node.calls for node in self._nodes):
            job.respond()
        else:
            self._share.apply()

    def _advance_node(self, node: _Node) -> bool:
        """Returns whether it did something that other nodes may have been waiting for."""
        while not node.exhausted and all(node.ports.values()):
            self._call_with_next_values(node)
        if any(not port and name in self._ended_tensors for name, port in node.ports.items()):
            node.exhausted = True
            for port in node.ports.values():
                _release_all(value.lease for value in port if value.lease)
                port.clear()
        if node.step is None:
            return False
        changed = False
        while node.calls and (answer := node.calls[0].answer):
            call, changed = node.calls.popleft(), True
            self._publish_answer(node.step, answer, call.lease)
            call.release()
        if node.exhausted and not (node.calls or node.closed):
            node.closed = changed = True
            self._ended_tensors.update(node.step.outputs.values())
        return changed

    def _call_with_next_values(self, node: _Node) -> None:
        values = {
            name: port.popleft() if port[0].lease else port[0] for name, port in node.ports.items()
        }
        leases = [value.lease for value in values.values() if value.lease]
        node.exhausted = not leases
        is_gap = leases and all(value.tensor is None for value in values.values() if value.lease)
        tensors = {name: value.tensor for name, value in values.items()}
        if node.step:
            call = _Call(_Lease(partial(_release_all, leases)) if leases else None)
            if is_gap:
                call.answer = {}, None
            else:
                on_response = partial(self._on_response, node, node.step, call)
                call.job = node.step.call(self._job, tensors, on_response, self._window)
            node.calls.append(call)
        elif is_gap:
            _release_all(leases)
        else:
            outputs = {name: tensor for name, tensor in tensors.items() if tensor is not None}
            parameters = {k: v for e in values.values() for k, v in (e.parameters or {}).items()}
            self._job.send_nowait(
                self._job.owner.signature.mend_outputs(outputs),
                parameters or None,
                partial(_release_all, leases),
            )

    def _on_response(self, node: _Node, step: Step, call: _Call, response: InferResponse) -> None:
        job = self._job
        if job.finished_ns:
            return
        if response.error:
            fail_with_steps(job, step.blame(job, response.error))
            return
        answer = response.outputs, response.parameters
        if call.job and call.job.stream:
            if call.lease:
                call.lease.holders += 1
            lease = _Lease(partial(call.note_read, response.final))
            if response.outputs:
                self._publish_answer(step, answer, lease)
            lease.release()
            if response.final:
                node.calls.remove(call)
                call.release()
        else:
            call.answer = answer
        self._advance()

    def _publish_answer(self, step: Step, answer: _Answer, lease: _Lease | None) -> None:
        outputs, parameters = answer
        if lease is None:
            self._share.charge(outputs.values())
        for name, target in step.outputs.items():
            self._publish(target, _Value(outputs.get(name), parameters, lease))
