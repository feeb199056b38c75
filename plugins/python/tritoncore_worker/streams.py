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

from . import wire
from .channel import Channel
from .codec import discard, failure, weight
from .outputs import OutputPacker
from .wire import Message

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


class Stream:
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


class Streams:
    """The streams that have not ended, by key."""

    def __init__(self, channel: Channel, packer: OutputPacker) -> None:
        self.channel = channel
        self.packer = packer
        self.open: dict[int, Stream] = {}
        channel.handlers[wire.CREDIT] = self._credit

    def _credit(self, key: int, count: int, nbytes: int) -> None:
        if stream := self.open.get(key):
            stream.read += count
            stream.read_bytes += nbytes

    def sender(self, request: ServedRequest, window: tuple[int, int] | None) -> Sender:
        stream = self.open[request._key] = Stream(request._key, window)
        stream.cancelled = request._cancelled
        return Sender(self, stream, request)

    def find_dropped_senders(self) -> NoReturn:
        """A sender in a reference cycle goes only in a collection, which an idle process skips."""
        before = collected = None
        while True:
            time.sleep(_QUIET_SECS)
            now = [(key, stream.sent) for key, stream in self.open.copy().items()]
            if now and now == before and now != collected:
                collected = now
                gc.collect()
            before = now


class Sender(InferenceResponseSender):
    """Without a window the model is not decoupled, and its first response ends the request."""

    def __init__(self, streams: Streams, stream: Stream, request: ServedRequest) -> None:
        self._streams = streams
        self._stream = stream
        self._wanted = request._outputs
        self._device_outputs = request._device_outputs
        self._sent_error = False

    def is_cancelled(self) -> bool:
        if not self._stream.cancelled:
            self._streams.channel.poll()
        return self._stream.cancelled

    @property
    def ended(self) -> bool:
        return self._stream.key not in self._streams.open

    def detach(self) -> bool:
        """Takes the right to end the request. Only one caller ever gets it."""
        return self._streams.open.pop(self._stream.key, None) is not None

    def abort(self, result: Message) -> None:
        """Ends the request for the model. What the model sends later is dropped."""
        self._stream.cancelled = True
        if self.detach():
            self._streams.channel.send((wire.RESPONSE, self._stream.key, result, True, 0))

    def _deliver(self, response: InferenceResponse | None, final: bool) -> None:
        stream, streams = self._stream, self._streams
        if stream.window is None:
            self._answer(response)
        elif response is None:
            self._end(None)
        elif final:
            self._end(self._pack(response))
        elif response._error is not None:
            self._sent_error = True
            result = self._pack(response)
            streams.channel.post((wire.RESPONSE, stream.key, result, False, 0))
        else:
            self._stream_one(response)

    def _pack(self, response: InferenceResponse) -> Message:
        return self._streams.packer.pack(response, self._wanted, self._device_outputs)

    def _stream_one(self, response: InferenceResponse) -> None:
        stream, channel = self._stream, self._streams.channel
        if not stream.has_room():
            channel.wait(stream.has_room_in_bytes if running_loop() else stream.has_room)
        if stream.cancelled:
            return
        result = self._pack(response)
        nbytes = weight(result[0])
        with stream.lock:
            stream.sent += 1
            stream.sent_bytes += nbytes
        channel.post((wire.RESPONSE, stream.key, result, False, nbytes))

    def _answer(self, response: InferenceResponse | None) -> None:
        if self.ended:
            if response is not None and not self._stream.cancelled:
                raise TritonModelException("a model that is not decoupled sends only one response")
        elif response is None:
            raise TritonModelException(
                "a model that is not decoupled must send a response before its final flag"
            )
        else:
            self._end(self._pack(response))

    def _end(self, result: Message | None) -> None:
        if self.detach():
            self._streams.channel.post((wire.RESPONSE, self._stream.key, result, True, 0))
        elif result:
            discard(result[0], self._streams.channel.outbound)

    def __del__(self) -> None:
        if self.detach():
            explained = self._stream.window and (self._sent_error or self._stream.cancelled)
            result = None if explained else failure(_DROPPED)
            self._streams.channel.defer((wire.RESPONSE, self._stream.key, result, True, 0))
