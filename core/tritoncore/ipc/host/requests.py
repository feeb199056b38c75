"""Requests as a hosted backend sees them. Their methods do what the server's own do, by message."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from tritoncore.backend import Request
from tritoncore.devices.streams import check_devices_in_use
from tritoncore.errors import ServingError, as_serving_error
from tritoncore.ipc.codec import TYPE_NUMBERS, pack_error, pack_parameters
from tritoncore.ipc.host.devices import Devices
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message
from tritoncore.messages import Parameters, Window
from tritoncore.tensors import DeviceTensor, Tensor, size_in_bytes

_USUAL = (None, 0, 0, 0, "", False, ())


class Requests:
    """Holds those that have not ended. Whoever takes one out of `open` is the one to end it."""

    def __init__(self, channel: Channel, loop: asyncio.AbstractEventLoop) -> None:
        self.channel = channel
        self.loop = loop
        self.open: dict[int, HostedRequest] = {}
        self.devices = Devices(channel)
        self.codec = self.devices.codec
        self.may_use_gpus = False
        channel.handlers[wire.CANCEL] = self._cancel
        channel.handlers[wire.CREDIT] = self._credit

    def accept(self, packed: list[Message], details: list[Message]) -> list["HostedRequest"]:
        """Runs as the batch arrives, so that a cancellation right behind it finds its request."""
        requests = []
        for (key, request_id, tensors, outputs, parameters, rare), (rows, priority) in zip(
            packed, details, strict=True
        ):
            # A stream that was rescheduled is still open.
            request = self.open.get(key)
            if request is None:
                self.open[key] = request = HostedRequest(self, key, *(rare or _USUAL))
            request.id = request_id
            request.inputs = self.codec.unpack(tensors)
            request.outputs = outputs
            request.parameters = parameters or {}
            request.rows = rows
            request.priority = priority
            request.rescheduled = request.awaits_return = False
            requests.append(request)
        return requests

    def conclude(
        self, number: int, requests: list["HostedRequest"], times: Message | None, model: str
    ) -> None:
        """`execute` has returned."""
        results = [request.conclude(model) for request in requests]
        # The inputs are dropped first, so that the same message frees their shared memory.
        requests.clear()
        self.channel.send((wire.EXECUTED, number, results, times))

    def pack(self, tensors: dict[str, Any], stay_on_gpu: Container[str]) -> list[Message]:
        """Copies the values. It checks them all first, so that a refusal leaves nothing lent."""
        for name, value in tensors.items():
            if not is_plain(value):
                tensors[name] = _as_tensor(name, value)
        for name, value in tensors.items():
            if type(value) is not np.ndarray:
                filled = name in stay_on_gpu and self.devices.hand_over(value)
                tensors[name] = filled or value.to_host()
        return self.codec.pack(tensors)

    def _cancel(self, key: int) -> None:
        if request := self.open.get(key):
            request.cancel()

    def _credit(self, key: int, count: int, nbytes: int) -> None:
        if (request := self.open.get(key)) and request.credits:
            request.credits.repay(count)


def is_plain(value: Any) -> bool:
    """Whether it can be sent as it is."""
    return (
        type(value) is np.ndarray
        and value.dtype in TYPE_NUMBERS
        and not (value.dtype.hasobject and any(type(item) is not bytes for item in value.flat))
    )


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, DeviceTensor):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype in TYPE_NUMBERS:
        if not value.dtype.hasobject:
            return np.asarray(value)
        if all(isinstance(item, bytes) for item in value.flat):
            items: Any = value.flat
            return np.array([bytes(memoryview(item)) for item in items], object).reshape(
                value.shape
            )
    kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value)
    raise ServingError(
        f"the model gave {kind} for the tensor '{name}', which must be a NumPy array of one of "
        "the protocol's datatypes (for BYTES, an object array of bytes)"
    )


class _Credits:
    """A stream's unread responses. The server says when each has been read."""

    def __init__(self, window: Window, loop: asyncio.AbstractEventLoop) -> None:
        self._window = window
        self._loop = loop
        self._unread: deque[tuple[int, Callable[[], None] | None]] = deque()
        self._nbytes = 0
        self._is_open = True
        self._changed = threading.Condition()
        self._async_waiters: list[asyncio.Event] = []

    def _has_room(self) -> bool:
        window = self._window
        return not self._is_open or (
            len(self._unread) < window.count and self._nbytes < window.nbytes
        )

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(self._has_room)

    async def wait_for_room_async(self) -> None:
        while True:
            with self._changed:
                if self._has_room():
                    return
                self._async_waiters.append(event := asyncio.Event())
            await event.wait()

    def spend(self, nbytes: int, on_read: Callable[[], None] | None) -> bool:
        """False if nobody will read the response."""
        with self._changed:
            if self._is_open:
                self._unread.append((nbytes, on_read))
                self._nbytes += nbytes
            return self._is_open

    def repay(self, count: int) -> None:
        with self._changed:
            for _ in range(min(count, len(self._unread))):
                nbytes, on_read = self._unread.popleft()
                self._nbytes -= nbytes
                if on_read:
                    self._loop.call_soon_threadsafe(on_read)
            self._changed.notify_all()
            while self._async_waiters:
                self._loop.call_soon_threadsafe(self._async_waiters.pop().set)

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self.repay(len(self._unread))


class HostedRequest(Request):
    __slots__ = (
        *("id", "inputs", "outputs", "parameters", "rows", "priority", "timeout_us", "window"),
        *("sequence_id", "sequence_start", "sequence_end", "device_outputs", "cancelled"),
        *("state_outputs", "trace_parent", "key", "credits", "rescheduled", "awaits_return"),
        *("_requests", "_on_cancel", "_result", "__weakref__"),
    )
    trace_parent: str
    state_outputs: tuple[str, ...]
    rescheduled: bool
    awaits_return: bool
    """It was rescheduled, and is in the server's queue."""

    def __init__(
        self,
        requests: Requests,
        key: int,
        window: tuple[int, int] | None,
        sequence_id: int | str,
        flags: int,
        timeout_us: int,
        trace_parent: str,
        device_outputs: bool,
        state_outputs: tuple[str, ...],
    ) -> None:
        self._requests = requests
        self.key = key
        self.window = Window(*window) if window else None
        self.credits = _Credits(self.window, requests.loop) if self.window else None
        self.sequence_id = sequence_id
        self.sequence_start = flags & 1 != 0
        self.sequence_end = flags & 2 != 0
        self.timeout_us = timeout_us
        self.trace_parent = trace_parent
        self.device_outputs = device_outputs
        self.state_outputs = state_outputs
        self.cancelled = False
        self._on_cancel: Callable[[], None] | None = None
        self._result: Message | None = None

    def respond(
        self, outputs: dict[str, Tensor] | None = None, parameters: Parameters | None = None
    ) -> None:
        if self._take():
            self._post(self._pack(outputs or {}, parameters), final=True)

    def respond_with_batch(self, outputs: dict[str, Tensor], are_plain: bool) -> None:
        """Given just the outputs that it wants. They were checked once, for the whole batch."""
        if self.credits:
            self.respond(outputs)
        elif self._take():
            try:
                if are_plain:
                    self._result = self._requests.codec.pack(outputs), None, None
                else:
                    self._result = self._pack(outputs, None)
            except Exception as error:
                self._result = [], None, pack_error(as_serving_error(error))

    def fail(self, error: ServingError, *, final: bool = True) -> None:
        if self._requests.may_use_gpus:
            # Before the answer, so that the caller's next request goes to the new host.
            check_devices_in_use()
        final = final or not self.credits
        if self._take() if final else self.key in self._requests.open:
            self._post(([], None, pack_error(error)), final=final)

    def send(self, outputs: dict[str, Tensor], parameters: Parameters | None = None) -> None:
        if asyncio._get_running_loop() is self._requests.loop:
            raise ServingError("send() would block the event loop; use `await send_async()`")
        self._stream().wait_for_room()
        self.send_nowait(outputs, parameters)

    async def send_async(
        self, outputs: dict[str, Tensor], parameters: Parameters | None = None
    ) -> None:
        await self._stream().wait_for_room_async()
        self.send_nowait(outputs, parameters)

    def send_nowait(
        self,
        outputs: dict[str, Tensor],
        parameters: Parameters | None = None,
        on_read: Callable[[], None] | None = None,
    ) -> None:
        credits, result = self._stream(), self._pack(outputs, parameters)
        if result[2] is None:
            sent = (outputs[name] for name, *_ in result[0])
            nbytes = wire.RESPONSE_OVERHEAD + sum(map(size_in_bytes, sent))
            # Even if it is not wanted, since only the server can free what was packed.
            is_wanted = credits.spend(nbytes, on_read)
            self._post(result, final=False, nbytes=nbytes)
        else:
            is_wanted = False
            self._post(result, final=False)
        if on_read and not is_wanted:
            self._requests.loop.call_soon_threadsafe(on_read)

    def on_cancel(self, callback: Callable[[], None]) -> None:
        self._on_cancel = callback
        if self.cancelled:
            self._requests.loop.call_soon_threadsafe(self._tell_backend)

    def reschedule(self) -> None:
        self.rescheduled = True

    def cancel(self) -> None:
        self.cancelled = True
        if self.credits:
            self.credits.close()
        self._requests.loop.call_soon_threadsafe(self._tell_backend)
        if self.awaits_return:
            self.respond()

    def conclude(self, model: str) -> Any:
        """Its entry in the message that `execute` has returned."""
        if self._result or self.key not in self._requests.open:
            return self._result
        if self.rescheduled:
            self.awaits_return = True
            return wire.RESCHEDULE if self.credits or self._take() else None
        if not self.credits:
            self.fail(ServingError(f"model '{model}' gave no response to the request"))
        return None

    def _tell_backend(self) -> None:
        callback, self._on_cancel = self._on_cancel, None
        if callback:
            callback()

    def _take(self) -> bool:
        if self._requests.open.pop(self.key, None) is None:
            return False
        if not self.cancelled:
            self._on_cancel = None  # It may refer to this request, and so keep its inputs.
        if self.credits:
            self.credits.close()
        return True

    def _stream(self) -> _Credits:
        if self.credits is None:
            raise ServingError("the model is not decoupled, so it cannot stream")
        return self.credits

    def _pack(self, outputs: dict[str, Tensor], parameters: Parameters | None) -> Message:
        try:
            wanted = {name: outputs[name] for name in self.outputs if name in outputs}
            given = pack_parameters(parameters)
            staying = wanted if self.device_outputs else self.state_outputs
            return self._requests.pack(wanted, staying), given, None
        except Exception as error:
            return [], None, pack_error(as_serving_error(error))

    def _post(self, result: Message, *, final: bool, nbytes: int = 0) -> None:
        self._requests.channel.post((wire.RESPONSE, self.key, result, final, nbytes))
