"""The batches and streams that one worker holds. For the server's loop only."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic_ns
from typing import Any

from tritoncore.backend import Batch, Request, ServingError
from tritoncore_python.link import Link, unpack_error
from tritoncore_python.relay import Response, ResponseRelay
from tritoncore_worker import wire
from tritoncore_worker.wire import Message


class Execution:
    __slots__ = ("awaited", "batch", "first_key", "frame", "free", "relays", "results", "timer")

    def __init__(self, batch: Batch, first_key: int, free: asyncio.Future[bool]) -> None:
        self.batch = batch
        self.first_key = first_key
        self.free = free
        """Done when the worker can take another batch. False if it died before reading this one."""
        self.frame = 0
        self.results: Sequence[Any] = ()
        self.relays: Sequence[ResponseRelay] = ()
        self.timer: asyncio.TimerHandle | None = None
        self.awaited = 0
        """Requests of an ordinary model that a response sender has still to answer."""


class Executions:
    """An execution's number is the first of the keys that its requests get."""

    def __init__(
        self,
        link: Link,
        loop: asyncio.AbstractEventLoop,
        timeout_secs: float,
        on_timeout: Callable[[], None],
    ) -> None:
        self.running: dict[int, Execution] = {}
        self.completed = 0
        self.uses_gpu = False
        self._link = link
        self._loop = loop
        self._timeout_secs = timeout_secs
        self._on_timeout = on_timeout
        self._next_key = 1
        self._relays: dict[int, ResponseRelay] = {}
        self._rescheduled: dict[int, ResponseRelay] = {}  # By the `id` of the request.
        link.handlers[wire.EXECUTED] = self._executed
        link.handlers[wire.YIELDED] = self._yielded
        link.handlers[wire.RESPONSE] = self._response

    def start(self, batch: Batch) -> Execution:
        number = self._next_key
        self._next_key += len(batch)
        execution = Execution(batch, number, self._loop.create_future())
        decoupled = batch[0].window is not None
        keys: Sequence[int] = range(number, self._next_key)
        if decoupled:
            execution.relays = [self._relay_for(*pair) for pair in zip(keys, batch, strict=True)]
            keys = [relay.key for relay in execution.relays]
        pack = self._link.pack
        packed = [
            (
                key,
                request.id,
                pack(request.inputs),
                tuple(request.outputs),
                request.parameters or None,
                _rare_fields(request, self.uses_gpu)
                if decoupled
                or request.sequence_id
                or request.sequence_start
                or request.sequence_end
                or request.timeout_us
                or request.trace_parent
                or (self.uses_gpu and request.device_outputs)
                else None,
            )
            for key, request in zip(keys, batch, strict=False)
        ]
        self._link.send((wire.EXECUTE, number, packed))
        execution.frame = self._link.frames_sent
        batch.compute_start_ns = monotonic_ns()
        self.running[number] = execution
        if decoupled:
            for relay in execution.relays:
                self._relays[relay.key] = relay
                relay.request.on_cancel(partial(self._cancel_relay, relay))
        else:
            on_cancel = partial(self._cancel, number)
            for request in batch:
                request.on_cancel(on_cancel)
        if self._timeout_secs:
            self._watch(execution)
        return execution

    def _relay_for(self, key: int, request: Request) -> ResponseRelay:
        assert request.window is not None
        relay = self._rescheduled.pop(id(request), None)
        return relay or ResponseRelay(key, request, request.window, self._link)

    def _cancel(self, number: int) -> None:
        if execution := self.running.get(number):
            for key, request in enumerate(execution.batch, number):
                if request.cancelled:
                    self._link.post((wire.CANCEL, key))

    def _cancel_relay(self, relay: ResponseRelay) -> None:
        self._rescheduled.pop(id(relay.request), None)
        relay.cancel()

    def _watch(self, execution: Execution) -> None:
        execution.timer = self._loop.call_later(self._timeout_secs, self._check, execution)

    def _check(self, execution: Execution) -> None:
        # Waiting for a slow reader is not being stuck.
        if any([relay.has_waited_for_reader() for relay in execution.relays]):  # noqa: C419
            self._watch(execution)
        else:
            self._on_timeout()

    def _yielded(self, number: int) -> None:
        _release(self.running[number])

    def _executed(self, number: int, results: list[Any]) -> None:
        execution = self.running[number]
        execution.batch.compute_end_ns = monotonic_ns()
        execution.results = results
        self.completed += 1
        if not execution.relays:
            execution.awaited += results.count(None)
        if not execution.awaited:
            self._finish(execution)

    def _finish(self, execution: Execution) -> None:
        del self.running[execution.first_key]
        if execution.timer:
            execution.timer.cancel()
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
        for execution in self.running.values():
            if not execution.relays and 0 <= key - execution.first_key < len(execution.batch):
                self._answer(execution, execution.batch[key - execution.first_key], response)
                return

    def _close(self, relay: ResponseRelay, last: Response) -> None:
        if self._relays.pop(relay.key, None) and not relay.ended:
            if self._rescheduled.pop(id(relay.request), None):
                relay.cancel()  # The worker is keeping its sender for the next execution.
            relay.add(last)

    def _answer(self, execution: Execution, request: Request, response: Response) -> None:
        if response.error:
            request.fail(response.error)
        else:
            request.respond(response.outputs, response.parameters)
        execution.awaited -= 1
        if execution.results and not execution.awaited:
            self._finish(execution)

    def parents(self, number: int, keys: list[int]) -> Sequence[Request]:
        """The requests that a call from this execution is made for.

        A model's own thread does not say whom it works for, so it gets all that the worker holds.
        """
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

    def fail_all(self, error: ServingError) -> None:
        for execution in list(self.running.values()):
            if execution.frame >= self._link.first_unread_frame:
                self._take_back(execution)
        for relay in list(self._relays.values()):
            self._close(relay, Response({}, None, error, True, 0))
        while self.running:
            execution = self.running.popitem()[1]
            if execution.timer:
                execution.timer.cancel()
            if not execution.relays:
                for request in execution.batch:
                    request.fail(error)
            _release(execution)

    def _take_back(self, execution: Execution) -> None:
        """The model never saw it, so the next worker may, unless it needs this one's state."""
        if execution.free.done() or any(request.sequence_id for request in execution.batch):
            return
        del self.running[execution.first_key]
        for relay in execution.relays:
            self._relays.pop(relay.key, None)
        if execution.timer:
            execution.timer.cancel()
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
    )
