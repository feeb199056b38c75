"""Business logic scripting: the worker's side of a model's calls to other models."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from triton_python_backend_utils import (
    TRITONSERVER_MEMORY_GPU,
    InferenceRequest,
    InferenceResponse,
    PreferredMemory,
    ResponseIterator,
)
from triton_python_backend_utils._cuda import DeviceArray
from triton_python_backend_utils._datatypes import BYTES
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message

from .codec import fetch_lent, pack_tensors, unpack_response, weight
from .devices import Lent
from .executor import origin
from .senders import running_loop

if TYPE_CHECKING:
    import asyncio


class _Call:
    def __init__(self, number: int, memory: PreferredMemory | None) -> None:
        self.number = number
        self.gpu = memory._device_id if memory and memory._type == TRITONSERVER_MEMORY_GPU else None
        self.thread = threading.get_ident()
        self.responses: deque[tuple[InferenceResponse, int]] = deque()
        """Each with its weight, which is 0 for the final one."""
        self.ended = False
        self.waiter: asyncio.Future[Any] | None = None
        # Responses at the front of the queue that the server already counts as read.
        self.prepaid = self.prepaid_bytes = 0

    def is_readable(self) -> bool:
        return bool(self.responses) or self.ended


class Calls:
    def __init__(self, channel: Channel, spill_bytes: int) -> None:
        self._channel = channel
        self._spill_bytes = spill_bytes
        self.uses_gpu = False
        """Whether a call's tensors stay on their GPU, unless it prefers otherwise."""
        self._numbers = itertools.count(1)
        self._open: dict[int, _Call] = {}
        self._streamed: dict[int, _Call] = {}
        channel.handlers[wire.CALL_RESPONSE] = self._receive

    def infer(self, request: InferenceRequest) -> InferenceResponse:
        call = self._start(request, False)
        self._channel.wait(call.is_readable)
        return self._place(call.responses.popleft()[0], call)

    def infer_into(self, request: InferenceRequest, future: asyncio.Future[Any]) -> None:
        call = self._start(request, False, future)
        loop = future.get_loop()
        self._channel.watch(loop)

        def on_done(_: object) -> None:
            self._channel.unwatch(loop)
            call.waiter = None
            self.abandon(call)

        future.add_done_callback(on_done)

    def stream(self, request: InferenceRequest) -> ResponseIterator:
        return _Responses(self, self._start(request, True))

    def _start(
        self, request: InferenceRequest, streamed: bool, waiter: asyncio.Future[Any] | None = None
    ) -> _Call:
        call = _Call(next(self._numbers), request._preferred_memory)
        fields = (
            request._model_name,
            "" if request._model_version < 0 else str(request._model_version),
            request._id,
            pack_tensors(request._inputs, self._channel.outbound, self.uses_gpu),
            request._outputs,
            request._parameters,
            request._correlation_id,
            request._flags,
            request._timeout,
            request._trace_parent,
            self.uses_gpu if request._preferred_memory is None else call.gpu is not None,
        )
        call.waiter = waiter
        self._open[call.number] = call
        if streamed:
            self._streamed[call.number] = call
        self._channel.send((wire.CALL, call.number, origin.get(), streamed, fields))
        return call

    def _receive(self, number: int, result: Message, final: bool, version: str) -> None:
        # Unpacked even if nobody wants it, since dropping the arrays is what frees their memory.
        response = unpack_response(result, self._channel.inbound)
        call = self._open.get(number)
        if call is None:
            return
        streamed = number in self._streamed
        call.responses.append((response, 0 if final else weight(result[0])))
        if final:
            call.ended = True
            self._forget(call)
        if (waiter := call.waiter) is not None:
            loop = waiter.get_loop()
            # Fetching a tensor from a GPU waits for the server, which a handler must not do.
            if loop is running_loop() and not Lent.tokens:
                self._wake_waiter(call, waiter, streamed)
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._wake_waiter, call, waiter, streamed)

    def _forget(self, call: _Call) -> bool:
        self._streamed.pop(call.number, None)
        return self._open.pop(call.number, None) is not None

    def cancel(self, call: _Call) -> None:
        if not call.ended:
            self._channel.send((wire.CALL_CANCEL, call.number, False))

    def abandon(self, call: _Call) -> None:
        """Safe in `__del__`."""
        if self._forget(call):
            self._channel.defer((wire.CALL_CANCEL, call.number, True))

    def wait(self, call: _Call) -> None:
        while not call.is_readable():
            self._channel.wait(lambda: call.is_readable() or self._owed(call))
            for other in self._owed(call):
                other.prepaid_bytes += other.responses[other.prepaid][1]
                other.prepaid += 1
                self._channel.post((wire.CALL_READ, other.number))

    def _owed(self, awaited: _Call) -> list[_Call]:
        """The thread's other streams that may take one more response off the server's hands.

        A thread that reads several streams in turn would otherwise wait for ever on a model that
        writes them in another order and has filled the window of one that comes later.
        """
        return [
            call
            for call in self._streamed.copy().values()
            if call.thread == awaited.thread
            and call is not awaited
            and call.prepaid < len(call.responses)
            and call.prepaid_bytes < self._spill_bytes
        ]

    async def wait_async(self, call: _Call) -> None:
        loop = running_loop()
        while not call.is_readable():
            call.waiter = waiter = loop.create_future()
            self._channel.watch(loop)
            try:
                if not call.is_readable():
                    self._channel.flush()
                    await waiter
            finally:
                call.waiter = None
                self._channel.unwatch(loop)

    def take(self, call: _Call) -> InferenceResponse | None:
        if not call.responses:
            return None
        response, nbytes = call.responses.popleft()
        if call.prepaid:
            call.prepaid -= 1
            call.prepaid_bytes -= nbytes
        elif nbytes:
            self._channel.post((wire.CALL_READ, call.number))
        return self._place(response, call)

    def _wake_waiter(self, call: _Call, waiter: asyncio.Future[Any], streamed: bool) -> None:
        if waiter.done():
            return
        try:
            waiter.set_result(None if streamed else self._place(call.responses.popleft()[0], call))
        except Exception as exception:
            waiter.set_exception(exception)

    def _place(self, response: InferenceResponse, call: _Call) -> InferenceResponse:
        if Lent.tokens:
            fetch_lent(response._tensors, self._channel.inbound, stay_on_gpu=True)
        if call.gpu is not None:
            for tensor in response._tensors:
                data = tensor._data
                if isinstance(data, DeviceArray) and data.device_id != call.gpu:
                    data = data.to_host()
                if isinstance(data, np.ndarray) and tensor._type != BYTES:
                    tensor._data = DeviceArray.from_host(data, call.gpu)
        return response


class _Responses(ResponseIterator):
    def __init__(self, calls: Calls, call: _Call) -> None:
        self._calls = calls
        self._call = call

    def __next__(self) -> InferenceResponse:
        self._calls.wait(self._call)
        if (response := self._calls.take(self._call)) is None:
            raise StopIteration
        return response

    async def __anext__(self) -> InferenceResponse:
        await self._calls.wait_async(self._call)
        if (response := self._calls.take(self._call)) is None:
            raise StopAsyncIteration
        return response

    def cancel(self) -> None:
        self._calls.cancel(self._call)

    def __del__(self) -> None:
        self._calls.abandon(self._call)
