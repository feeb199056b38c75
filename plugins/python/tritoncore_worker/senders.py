"""Response senders, and the credits that hold one back while its reader is behind."""

from __future__ import annotations

import gc
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

from triton_python_backend_utils import (
    InferenceResponse,
    InferenceResponseSender,
    TritonModelException,
)
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message

from .codec import discard, failure, weight
from .outputs import OutputPacker

if TYPE_CHECKING:
    from .executor import ServedRequest

_QUIET_SECS = 2.0
_DROPPED = (
    "the model dropped this request's response sender without sending "
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL"
)


def running_loop() -> Any:
    """This thread's event loop, if one is running. A plain model never pays to import asyncio."""
    events = sys.modules.get("asyncio.events")
    return events and events._get_running_loop()


class SenderState:
    """One request's state. It is apart from the sender, so that a dropped sender is noticed."""

    def __init__(self, key: int, window: tuple[int, int] | None) -> None:
        self.key = key
        self.window = window
        self.cancelled = False
        self.lock = threading.Lock()
        # The sender writes the first pair and the reading thread the second.
        self.sent = self.sent_bytes = 0
        self.read = self.read_bytes = 0

    def has_room(self) -> bool:
        """An event loop serves other requests too, so only the byte limit blocks it."""
        assert self.window is not None
        return self.cancelled or (
            self.sent - self.read < self.window[0] and self.has_room_in_bytes()
        )

    def has_room_in_bytes(self) -> bool:
        assert self.window is not None
        return self.cancelled or self.sent_bytes - self.read_bytes < self.window[1]


class Senders:
    """Makes the senders, and holds the state of those that have not ended, by key."""

    def __init__(self, channel: Channel, packer: OutputPacker) -> None:
        self.channel = channel
        self.packer = packer
        self.open: dict[int, SenderState] = {}
        channel.handlers[wire.CREDIT] = self._credit

    def _credit(self, key: int, count: int, nbytes: int) -> None:
        if state := self.open.get(key):
            state.read += count
            state.read_bytes += nbytes

    def sender(self, request: ServedRequest, window: tuple[int, int] | None) -> Sender:
        state = self.open[request._key] = SenderState(request._key, window)
        state.cancelled = request._cancelled
        return Sender(self, state, request)

    def find_dropped_senders(self) -> NoReturn:
        """A sender in a reference cycle goes only in a collection, which an idle process skips."""
        before = collected = None
        while True:
            time.sleep(_QUIET_SECS)
            now = [(key, state.sent) for key, state in self.open.copy().items()]
            if now and now == before and now != collected:
                collected = now
                gc.collect()
            before = now


class Sender(InferenceResponseSender):
    """Without a window the model is not decoupled, and its first response ends the request."""

    def __init__(self, senders: Senders, state: SenderState, request: ServedRequest) -> None:
        self._senders = senders
        self._state = state
        self._wanted = request._outputs
        self._device_outputs = request._device_outputs
        self._sent_error = False

    def is_cancelled(self) -> bool:
        if not self._state.cancelled:
            self._senders.channel.poll()
        return self._state.cancelled

    @property
    def ended(self) -> bool:
        return self._state.key not in self._senders.open

    def detach(self) -> bool:
        """Takes the right to end the request. Only one caller ever gets it."""
        return self._senders.open.pop(self._state.key, None) is not None

    def abort(self, result: Message) -> None:
        """Ends the request for the model. What the model sends later is dropped."""
        self._state.cancelled = True
        if self.detach():
            self._senders.channel.send((wire.RESPONSE, self._state.key, result, True, 0))

    def _deliver(self, response: InferenceResponse | None, final: bool) -> None:
        state, senders = self._state, self._senders
        if state.window is None:
            self._answer(response)
        elif response is None:
            self._end(None)
        elif final:
            self._end(self._pack(response))
        elif response._error is not None:
            self._sent_error = True
            result = self._pack(response)
            senders.channel.post((wire.RESPONSE, state.key, result, False, 0))
        else:
            self._stream_one(response)

    def _pack(self, response: InferenceResponse) -> Message:
        return self._senders.packer.pack(response, self._wanted, self._device_outputs)

    def _stream_one(self, response: InferenceResponse) -> None:
        state, channel = self._state, self._senders.channel
        if not state.has_room():
            channel.wait(state.has_room_in_bytes if running_loop() else state.has_room)
        if state.cancelled:
            return
        result = self._pack(response)
        nbytes = weight(result[0])
        with state.lock:
            state.sent += 1
            state.sent_bytes += nbytes
        channel.post((wire.RESPONSE, state.key, result, False, nbytes))

    def _answer(self, response: InferenceResponse | None) -> None:
        if self.ended:
            if response is not None and not self._state.cancelled:
                raise TritonModelException("a model that is not decoupled sends only one response")
        elif response is None:
            raise TritonModelException(
                "a model that is not decoupled must send a response before its final flag"
            )
        else:
            self._end(self._pack(response))

    def _end(self, result: Message | None) -> None:
        if self.detach():
            self._senders.channel.post((wire.RESPONSE, self._state.key, result, True, 0))
        elif result:
            discard(result[0], self._senders.channel.outbound)

    def __del__(self) -> None:
        if self.detach():
            explained = self._state.window and (self._sent_error or self._state.cancelled)
            result = None if explained else failure(_DROPPED)
            self._senders.channel.defer((wire.RESPONSE, self._state.key, result, True, 0))
