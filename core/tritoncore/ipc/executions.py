"""The batches and streams that one child holds. For the server's loop only."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic_ns
from typing import Any, Protocol

from tritoncore.backend import Batch, Request, ServingError
from tritoncore.ipc.codec import unpack_error
from tritoncore.ipc.link import Link
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.wire import Message
from tritoncore.ipc.relay import Response, ResponseRelay


class Owner(Protocol):
    """The instance that an execution is for."""

    model_name: str
    timeout_secs: float
    uses_gpu: bool

    def on_overdue(self, execution: "Execution") -> None:
        """It has run past the timeout."""

    def on_abandoned(self, execution: "Execution") -> None:
        """It still runs, but nobody waits for it."""


class Execution:
    __slots__ = (
        *("batch", "owner", "first_key", "free", "frame_end"),
        *("results", "relays", "timers", "awaited", "answered", "is_abandoned"),
    )

    def __init__(
        self, batch: Batch, owner: Owner, first_key: int, free: asyncio.Future[bool]
    ) -> None:
        self.batch = batch
        self.owner = owner
        self.first_key = first_key
        self.free = free
        """Done when the child can take another batch. False if it died before reading this one."""
        self.frame_end = 0
        self.results: Sequence[Any] = ()
        self.relays: Sequence[ResponseRelay] = ()
        self.timers: tuple[asyncio.TimerHandle, ...] = ()
        """Cancelled when it ends."""
        self.awaited = 0
        """Requests of an ordinary model that a response sender has still to answer."""
        self.answered: tuple[int, ...] = ()
        """The keys of those that one has answered."""
        self.is_abandoned = False


class Executions:
    """An execution's number is the first of the keys that its requests get."""

    def __init__(self, link: Link, loop: asyncio.AbstractEventLoop) -> None:
        self.running: dict[int, Execution] = {}
        self.completed = 0
        self.report_each_read = False
        self._link = link
        self._loop = loop
        self._next_key = 1
        self._relays: dict[int, ResponseRelay] = {}
        self._relay_owners: dict[int, Owner] = {}
        self._rescheduled: dict[int, ResponseRelay] = {}  # By the `id` of the request.
        link.handlers[wire.EXECUTED] = self._executed
        link.handlers[wire.YIELDED] = self._yielded
        link.handlers[wire.RESPONSE] = self._response

    def start(self, batch: Batch, owner: Owner, details: Message = ()) -> Execution:
        """`details` are appended to the message."""
        number = self._next_key
        self._next_key += len(batch)
        execution = Execution(batch, owner, number, self._loop.create_future())
        decoupled = batch[0].window is not None
        keys: Sequence[int] = range(number, self._next_key)
        if decoupled:
            execution.relays = [self._relay_for(*pair) for pair in zip(keys, batch, strict=True)]
            keys = [relay.key for relay in execution.relays]
        pack, uses_gpu = self._link.pack, owner.uses_gpu
        packed = [
            (
                key,
                request.id,
                pack(request.inputs),
                tuple(request.outputs),
                request.parameters or None,
                _rare_fields(request, uses_gpu)
                if decoupled
                or request.sequence_id
                or request.sequence_start
                or request.sequence_end
                or request.timeout_us
                or request.trace_parent
                or (uses_gpu and (request.device_outputs or request.state_outputs))
                else None,
            )
            for key, request in zip(keys, batch, strict=False)
        ]
        self._link.send((wire.EXECUTE, number, packed) + details)  # noqa: RUF005 (quicker)
        execution.frame_end = self._link.bytes_sent
        batch.compute_start_ns = monotonic_ns()
        self.running[number] = execution
        if decoupled:
            for relay in execution.relays:
                self._relays[relay.key] = relay
                self._relay_owners[relay.key] = owner
                relay.request.on_cancel(partial(self._cancel_relay, relay, number))
        else:
            on_cancel = partial(self._cancel, number)
            for request in batch:
                request.on_cancel(on_cancel)
        if owner.timeout_secs:
            self._watch(execution)
        return execution

    def _relay_for(self, key: int, request: Request) -> ResponseRelay:
        relay = self._rescheduled.pop(id(request), None)
        return relay or ResponseRelay(key, request, self._link, self.report_each_read)

    def _cancel(self, number: int) -> None:
        if execution := self.running.get(number):
            for key, request in enumerate(execution.batch, number):
                if request.cancelled:
                    self._link.post((wire.CANCEL, key))
            self._review(execution)

    def _cancel_relay(self, relay: ResponseRelay, number: int) -> None:
        self._rescheduled.pop(id(relay.request), None)
        relay.cancel()
        if execution := self.running.get(number):
            self._review(execution)

    def _review(self, execution: Execution) -> None:
        if execution.relays:
            waiting = [relay.request for relay in execution.relays if not relay.ended]
        else:
            keyed = enumerate(execution.batch, execution.first_key)
            waiting = [request for key, request in keyed if key not in execution.answered]
        if waiting and not execution.is_abandoned and all(each.cancelled for each in waiting):
            execution.is_abandoned = True
            execution.owner.on_abandoned(execution)

    def call_off(self, execution: Execution, error: ServingError) -> None:
        """Fails its requests now, and tells the child that they are cancelled."""
        for relay in execution.relays:
            relay.cancel()
            self._close(relay, Response({}, None, error, True, 0))
        if not execution.relays:
            for key, request in enumerate(execution.batch, execution.first_key):
                self._link.post((wire.CANCEL, key))
                request.fail(error)

    def _watch(self, execution: Execution) -> None:
        timeout = execution.owner.timeout_secs
        execution.timers += (self._loop.call_later(timeout, self._check, execution),)

    def _check(self, execution: Execution) -> None:
        # Waiting for a slow reader is not being stuck.
        if any([relay.has_waited_for_reader() for relay in execution.relays]):  # noqa: C419
            self._watch(execution)
        else:
            execution.owner.on_overdue(execution)

    def _yielded(self, number: int) -> None:
        _release(self.running[number])

    def _executed(self, number: int, results: list[Any], times: Message | None = None) -> None:
        execution = self.running[number]
        if times:
            execution.batch.compute_start_ns, execution.batch.compute_end_ns = times
        else:
            execution.batch.compute_end_ns = monotonic_ns()
        execution.results = results
        self.completed += 1
        if not execution.relays:
            execution.awaited += results.count(None)
        if not execution.awaited:
            self._finish(execution)

    def _finish(self, execution: Execution) -> None:
        del self.running[execution.first_key]
        for timer in execution.timers:
            timer.cancel()
        # Before any response, so that the next batch is sent ahead of their delivery.
        _release(execution)
        unpack = self._link.unpack
        for index, result in enumerate(execution.results):
            request = execution.batch[index]
            if type(result) is tuple:
                tensors, parameters, error = result
                if error is None:
                    request.respond(unpack(tensors), parameters)
                else:
                    request.fail(unpack_error(error))
            elif result == wire.RESCHEDULE:
                self._reschedule(request, execution.relays[index] if execution.relays else None)

    def _reschedule(self, request: Request, relay: ResponseRelay | None) -> None:
        if relay and (relay.ended or request.cancelled):
            relay.cancel()
            self._close(relay, Response({}, None, None, True, 0))
            return
        try:
            request.reschedule()
        except ServingError as error:
            if relay:
                relay.cancel()
                self._close(relay, Response({}, None, error, True, 0))
            else:
                request.fail(error)
        else:
            if relay:
                self._rescheduled[id(request)] = relay

    def _response(self, key: int, result: Message | None, final: bool, nbytes: int) -> None:
        tensors, parameters, error = result or ([], None, None)
        response = Response(
            self._link.unpack(tensors), parameters, error and unpack_error(error), final, nbytes
        )
        if relay := self._relays.get(key):
            if final:
                self._close(relay, response)
            else:
                relay.add(response)
            return
        if execution := self._holding(key):
            self._answer(execution, key, response)

    def _holding(self, key: int) -> Execution | None:
        """The execution that has this request of an ordinary model."""
        for execution in self.running.values():
            if not execution.relays and 0 <= key - execution.first_key < len(execution.batch):
                return execution
        return None

    def _close(self, relay: ResponseRelay, last: Response) -> None:
        self._relay_owners.pop(relay.key, None)
        if self._relays.pop(relay.key, None) and not relay.ended:
            if self._rescheduled.pop(id(relay.request), None):
                relay.cancel()  # The child is keeping its sender for the next execution.
            relay.add(last)

    def _answer(self, execution: Execution, key: int, response: Response) -> None:
        request = execution.batch[key - execution.first_key]
        if response.error:
            request.fail(response.error)
        else:
            request.respond(response.outputs, response.parameters)
        execution.awaited -= 1
        execution.answered += (key,)
        if execution.results and not execution.awaited:
            self._finish(execution)
        elif any(each.cancelled for each in execution.batch):
            self._review(execution)

    def parents(self, number: int | None, keys: list[int]) -> Sequence[Request]:
        """The requests that a call from this execution is made for.

        A Python model's own thread does not say whom it works for, so it gets all that the child
        holds. A host names no execution, but each request.
        """
        if number is None:
            return [request for key in keys if (request := self._request(key))]
        if relays := [self._relays[key].request for key in keys if key in self._relays]:
            return relays
        if execution := self.running.get(number):
            return () if execution.relays else execution.batch
        if number:
            return ()
        batches = [each.batch for each in self.running.values() if not each.relays]
        return [
            *(request for batch in batches for request in batch),
            *(relay.request for relay in self._relays.values()),
        ]

    def _request(self, key: int) -> Request | None:
        if relay := self._relays.get(key):
            return relay.request
        execution = self._holding(key)
        return execution.batch[key - execution.first_key] if execution else None

    def fail_all(self, fate: str) -> set[Owner]:
        """For a child that has gone. Returns those for whom it was working."""

        def error(owner: Owner) -> ServingError:
            owners.add(owner)
            return ServingError(f"the process of model '{owner.model_name}' {fate}")

        owners: set[Owner] = set()
        for execution in list(self.running.values()):
            if execution.frame_end > self._link.bytes_read:
                self._take_back(execution)
        for key, relay in list(self._relays.items()):
            self._close(relay, Response({}, None, error(self._relay_owners[key]), True, 0))
        while self.running:
            execution = self.running.popitem()[1]
            for timer in execution.timers:
                timer.cancel()
            failure = error(execution.owner)
            if not execution.relays:
                for request in execution.batch:
                    request.fail(failure)
            _release(execution)
        return owners

    def _take_back(self, execution: Execution) -> None:
        """The model never saw it, so the next child may, unless it needs this one's state."""
        if execution.free.done() or any(request.sequence_id for request in execution.batch):
            return
        del self.running[execution.first_key]
        for relay in execution.relays:
            self._relays.pop(relay.key, None)
            self._relay_owners.pop(relay.key, None)
        for timer in execution.timers:
            timer.cancel()
        execution.free.set_result(False)


def _release(execution: Execution) -> None:
    if not execution.free.done():
        execution.free.set_result(True)


def _rare_fields(request: Request, uses_gpu: bool) -> Message:
    window = request.window
    return (
        window and (window.count, window.nbytes),
        request.sequence_id,
        request.sequence_start | request.sequence_end << 1,
        request.timeout_us,
        request.trace_parent,
        uses_gpu and request.device_outputs,
        tuple(request.state_outputs) if uses_gpu else (),
    )
