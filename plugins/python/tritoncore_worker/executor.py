"""Turns a batch into a call of `execute`, and what that returns into results."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from triton_python_backend_utils import (
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE,
    InferenceRequest,
    InferenceResponse,
    Logger,
)
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message

from .codec import describe, failure, fetch_lent, format_traceback, unpack_tensors
from .devices import Lent, Staying
from .outputs import OutputPacker
from .senders import Sender, Senders

origin: ContextVar[tuple[int, list[int]]] = ContextVar("origin", default=(0, []))
"""The execution that this code runs for, and its streams' keys. They are a call's parents."""

_new = object.__new__


class ServedRequest(InferenceRequest):
    """A request from the server."""

    _executor: Executor
    _key: int
    _cancelled = False
    _returned = False
    _device_outputs: Staying = False
    _sender: Sender | None = None

    def get_response_sender(self) -> Sender:
        if self._sender is None:
            self._sender = self._executor.senders.sender(self, None)
            if self._returned:
                self._sender.detach()
        return self._sender

    def is_cancelled(self) -> bool:
        if self._sender is not None:
            return self._sender.is_cancelled()
        if not self._cancelled:
            self._executor.channel.poll()
        return self._cancelled


class Executor:
    def __init__(
        self,
        execute: Callable[..., Any],
        config: dict[str, Any],
        folder: str,
        device_inputs: bool,
        channel: Channel,
    ) -> None:
        self.channel = channel
        self._execute = execute
        self._name = config.get("name", "")
        self._folder = folder
        self._device_inputs = device_inputs
        self._decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        # Whether an iterative request comes back is known only when `execute` has returned.
        self.overlaps = self._decoupled and not config.get("sequence_batching", {}).get(
            "iterative_sequence"
        )
        self._packer = OutputPacker(config, channel.outbound)
        self.senders = Senders(channel, self._packer)
        self._batches: dict[int, list[ServedRequest]] = {}
        self._rescheduled: dict[int, Sender] = {}
        channel.handlers[wire.CANCEL] = self._cancel
        if self._decoupled:
            threading.Thread(target=self.senders.find_dropped_senders, daemon=True).start()

    def accept(self, number: int, packed: list[Message]) -> None:
        """Runs as the batch arrives, so that a cancellation right behind it finds its request."""
        arena = self.channel.inbound
        requests = []
        for key, request_id, tensors, outputs, parameters, rare in packed:
            request = _new(ServedRequest)
            request._executor = self
            request._key = key
            request._id = request_id
            request._inputs = unpack_tensors(tensors, arena)
            request._outputs = outputs
            request._parameters = parameters
            if rare:
                self._add_rare_fields(request, *rare)
            requests.append(request)
        self._batches[number] = requests

    def _add_rare_fields(
        self, request: ServedRequest, window: tuple[int, int] | None, *fields: Any
    ) -> None:
        (
            request._correlation_id,
            request._flags,
            request._timeout,
            request._trace_parent,
            takes_all,
            states,
        ) = fields
        request._device_outputs = takes_all or states
        if window:
            sender = self._rescheduled.pop(request._key, None)
            request._sender = sender or self.senders.sender(request, window)

    def _cancel(self, key: int) -> None:
        if not self._decoupled:
            for requests in self._batches.copy().values():
                for request in requests:
                    if request._key == key:
                        request._cancelled = True
        if state := self.senders.open.get(key):
            state.cancelled = True
        self._rescheduled.pop(key, None)

    def _call(self, number: int) -> Any:
        requests = self._batches[number]
        if Lent.tokens:
            for request in requests:
                fetch_lent(request._inputs, self.channel.inbound, self._device_inputs)
        origin.set((number, [request._key for request in requests] if self._decoupled else []))
        return self._execute(requests[:])

    def run(self, number: int, resolve: Callable[[Awaitable[Any]], Any]) -> None:
        try:
            returned = self._call(number)
            if type(returned) is not list and isinstance(returned, Awaitable):
                returned = resolve(returned)
            results = self._results(self._batches[number], returned)
        except BaseException as exception:
            results = self._fail_by(self._batches[number], exception)
        returned = None
        self._finish(number, results)

    async def run_async(self, number: int) -> None:
        try:
            results = self._results(self._batches[number], await self._call(number))
        except BaseException as exception:
            results = self._fail_by(self._batches[number], exception)
        self._finish(number, results)

    def _finish(self, number: int, results: list[Any]) -> None:
        # The inputs are dropped first, so that the same message frees their shared memory.
        del self._batches[number]
        self.channel.send((wire.EXECUTED, number, results))

    def is_running(self, number: int) -> bool:
        return number in self._batches

    def _results(self, requests: list[ServedRequest], returned: Any) -> list[Any]:
        is_list = isinstance(returned, (list, tuple))
        if self._decoupled:
            if returned is not None and not (is_list and not any(returned)):
                return self._fail(requests, "is decoupled, so execute must return None")
            return [self._release(request) for request in requests]
        if returned is None and all(map(_answers_otherwise, requests)):
            returned = [None] * len(requests)
        elif not is_list:
            kind = type(returned).__name__
            return self._fail(requests, f"returned {kind} from execute, not a list of responses")
        if len(returned) != len(requests):
            counts = f"{len(returned)} responses for {len(requests)} requests"
            return self._fail(requests, f"returned {counts} from execute")
        return list(map(self._result, requests, returned))

    def _result(self, request: ServedRequest, response: object) -> Any:
        request._returned = True
        sender = request._sender
        if request._release_flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE:
            if response is not None:
                return self._fail([request], "answered a request that it rescheduled")[0]
            return None if sender is not None and not sender.detach() else wire.RESCHEDULE
        if sender is not None and (response is None or not sender.detach()):
            return None
        if not isinstance(response, InferenceResponse):
            kind = type(response).__name__
            return self._complaint(
                f"returned {kind} from execute, not a pb_utils.InferenceResponse"
            )
        try:
            return self._packer.pack(response, request._outputs, request._device_outputs)
        except Exception as exception:
            return self._complaint(f"returned an output that cannot be sent: {exception!r}")

    def _release(self, request: ServedRequest) -> int | None:
        sender = request.get_response_sender()
        if request._release_flags != TRITONSERVER_REQUEST_RELEASE_RESCHEDULE or sender.ended:
            return None
        if not sender._state.cancelled:
            self._rescheduled[request._key] = sender
        return wire.RESCHEDULE

    def _complaint(self, problem: str) -> Message:
        message = f"model '{self._name}' {problem}"
        Logger.log_error(message)
        return failure(message)

    def _fail(self, requests: list[ServedRequest], problem: str) -> list[Any]:
        return self._end_all(requests, self._complaint(problem))

    def _fail_by(self, requests: list[ServedRequest], exception: BaseException) -> list[Any]:
        Logger.log_error(f"execute raised an exception\n{format_traceback(exception)}")
        message, code = describe(exception, self._folder)
        return self._end_all(requests, failure(f"model '{self._name}' raised {message}", code))

    def _end_all(self, requests: list[ServedRequest], result: Message) -> list[Any]:
        for request in requests:
            request._returned = True
            if request._sender is not None:
                request._sender.abort(result)
        return [result if request._sender is None else None for request in requests]


def _answers_otherwise(request: ServedRequest) -> bool:
    return (
        request._sender is not None
        or request._release_flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE
    )
