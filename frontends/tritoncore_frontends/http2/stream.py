"""One HTTP/2 stream: what unary and streaming calls share, from their headers to their status.

A stream's window is given back only for bytes that its handler has asked for, so a handler that
stops reading stops the client. Defaults are class attributes, which a small call never sets.
"""

import asyncio
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.common.compression import COMPRESSION_COST, FRAMINGS, Inflation, compress
from tritoncore_frontends.common.offload import BLOCKING
from tritoncore_frontends.http2 import frames
from tritoncore_frontends.http2.calls import (
    Incoming,
    Metadata,
    Outgoing,
    Scattered,
    Status,
    status_of,
)
from tritoncore_frontends.http2.frames import STREAM_WINDOW, Reason
from tritoncore_frontends.http2.headers import accepted_encoding, content_length, timeout_secs
from tritoncore_frontends.http2.messages import SMALL_BYTES, Assembler, too_large
from tritoncore_frontends.http2.port import Port
from tritoncore_frontends.http2.sender import Sender, SendingHalf

_INFLATE_STEP_BYTES = 4 << 20
_COMPRESS_FROM_BYTES = 128
# What the objects of a call, and of each of its headers, take in memory.
_CALL_BYTES, _HEADER_BYTES = 1024, 128
# After this many of one stream's messages the loop's other work gets a turn.
_MESSAGES_PER_TURN = 256


class Stream(SendingHalf):
    is_open = True
    on_close: Callable[[], object] | None = None
    client_ended = 0
    deadline_ns = 0
    uncredited = 0
    """Bytes received for which the client's window has not been given back."""
    _task: asyncio.Task[None] | None = None
    """What reads or writes for the call, and ends with it."""
    _arrival: asyncio.Future[Incoming | None] | None = None
    """Pending while the handler waits for a message."""
    _assembler: Assembler | None = None
    _stall_timer: asyncio.TimerHandle | None = None
    _deadline_timer: asyncio.TimerHandle | None = None
    _length_left: int | None = None
    """Of a `content-length`."""
    _held = _held_for_headers = _messages = 0
    _has_headers = False
    _encoding = b""

    def __init__(self, port: Port, sender: Sender, id: int, method: Any, headers: Metadata) -> None:
        self.id = id
        self.metadata = headers
        self._port = port
        self._sender = sender
        self._method = method
        if port.compression_level:
            self._encoding = accepted_encoding(headers)
        if b"content-length" in headers:
            self._length_left = content_length(headers[b"content-length"])
        if b"grpc-timeout" in headers:
            secs = timeout_secs(headers[b"grpc-timeout"])
            self.deadline_ns = monotonic_ns() + int(secs * 1e9)
            self._deadline_timer = port.loop.call_later(secs, self.expire)

    def end_first_read(self) -> None:
        """Counts the headers of a call that still needs them after the read that opened it."""
        size = _CALL_BYTES + sum(_HEADER_BYTES + len(n) + len(v) for n, v in self.metadata.items())
        try:
            self._port.header_budget.hold_bytes(size)
            self._held_for_headers = size
        except ServingError as error:
            self.fail(error)

    # Receiving.

    def room(self) -> memoryview | None:
        return self._assembler.room() if self._assembler else None

    def on_data(self, data: memoryview, last: int) -> None:
        self.client_ended = last
        self.uncredited += len(data)
        if self._length_left is not None:
            self._length_left -= len(data)
            if self._length_left < 0 or (last and self._length_left):
                self.reset(Reason.PROTOCOL_ERROR)
                return
        if self.uncredited > STREAM_WINDOW:
            self.reset(Reason.FLOW_CONTROL_ERROR)
            return
        assembler, arrival = self._assembling(), self._arrival
        try:
            if arrival and not arrival.done():
                message, data = assembler.take(data)
                if message is not None or last:
                    arrival.set_result(message)
                self._invite_more(assembler)
            if data:
                assembler.put_by(data)
        except ServingError as error:
            self.fail(error)

    async def read(self) -> Incoming | None:
        assembler, message = self._assembling(), None
        self._messages += 1
        if not self._messages % _MESSAGES_PER_TURN:
            await asyncio.sleep(0)
        try:
            while message is None and assembler.waiting:
                message = assembler.take_waiting()
            self._invite_more(assembler)
            if message is None and not self.client_ended:
                self._arrival = self._port.loop.create_future()
                message, self._arrival = await self._arrival, None
            if self._stall_timer:
                self._stall_timer.cancel()
                self._stall_timer = None
            if message is None and assembler.is_partway:
                raise invalid("the call ended in the middle of a message")
            if message is None or not assembler.compressed:
                return message
            return await self._inflate(message)
        except ServingError as error:
            self.fail(error)
            raise

    def _assembling(self) -> Assembler:
        port = self._port
        self._assembler = self._assembler or Assembler(port.budget, port.memory, port.max_size)
        return self._assembler

    def _invite_more(self, assembler: Assembler) -> None:
        if self.is_open and not self.client_ended:
            if (taken := self.uncredited - assembler.waiting) >= STREAM_WINDOW // 2:
                self.uncredited -= taken
                self._sender.send(frames.window_update(self.id, taken))
            if assembler.is_partway and not self._stall_timer:
                self._watch_upload()

    async def _inflate(self, message: Incoming) -> Incoming:
        if self.metadata.get(b"grpc-encoding") not in FRAMINGS:
            raise invalid("the message is compressed, but the call names no grpc-encoding")
        inflation, limit = Inflation(message, "the message"), self._port.max_size
        output = inflation.output
        # Few bytes from the client must not make much work for the loop.
        is_whole = inflation.step(min(16 * len(message) + 1, SMALL_BYTES))
        while self.is_open and not is_whole and len(output) <= limit:
            self._hold(len(message) + len(output))
            is_whole = await self._port.zlib_threads.run(
                BLOCKING, inflation.step, _INFLATE_STEP_BYTES
            )
        if len(output) > limit:
            raise too_large(f"at least {len(output)} decompressed", limit)
        self._hold(0)
        return memoryview(output).toreadonly()

    def _watch_upload(self, filled_before: int = -1) -> None:
        filled, secs = self._assembler.filled if self._assembler else 0, self._port.read_timeout
        if filled == filled_before:
            self.end(Status.DEADLINE_EXCEEDED, f"no more of the message came for {secs:g} s")
        else:
            self._stall_timer = self._port.loop.call_later(secs, self._watch_upload, filled)

    # Sending.

    async def write(self, message: Outgoing) -> None:
        # Not before the first message, since headers stop a client from retrying the call.
        if not self._has_headers:
            self._has_headers = True
            self._sender.send_headers(self.id, self._encoding)
        if compressed := bool(self._encoding and len(message) >= _COMPRESS_FROM_BYTES):
            pieces = [message] if isinstance(message, bytes) else message.pieces
            cost, level = len(message) * COMPRESSION_COST, self._port.compression_level
            threads = self._port.zlib_threads
            pieces = await threads.run(cost, compress, pieces, self._encoding, level)
            message = Scattered(pieces, sum(map(len, pieces)))
        if self.is_open:
            await self._sender.send_message(self, message, compressed)

    # Ending.

    def end(self, status: Status, details: str = "") -> None:
        if not self.is_open:
            return
        if self.unsent:  # A status cannot follow half a message.
            self._sender.send(frames.reset(self.id, Reason.CANCEL))
        else:
            self._sender.send_status(self.id, status, details, 0 if self._has_headers else 200)
            if not self.client_ended:
                self._sender.send(frames.reset(self.id, Reason.NO_ERROR))
        self.close()

    def fail(self, error: ServingError) -> None:
        self.end(*status_of(error))

    def expire(self) -> None:
        self.end(Status.DEADLINE_EXCEEDED, "Deadline Exceeded")

    def reset(self, reason: Reason) -> None:
        self._sender.send(frames.reset(self.id, reason))
        self.close()

    def close(self) -> None:
        """Ends the call without a word to the client, and tells a handler that is still at work."""
        if not self.is_open:
            return
        self.is_open = False
        del self._sender.calls[self.id]
        if self._task:
            self._task.cancel()
        if self.metadata:
            self._drop_headers()
        if self._deadline_timer:
            self._deadline_timer.cancel()
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._assembler:
            self._assembler.clear()
        if self._held:
            self._hold(0)
        if self.unsent:
            self._sender.drop(self)
        if on_close := self.on_close:
            self.on_close = None
            on_close()

    def _drop_headers(self) -> None:
        self.metadata = {}
        if self._held_for_headers:
            self._port.header_budget.release_bytes(self._held_for_headers)

    def _hold(self, total: int) -> None:
        budget = self._port.budget
        budget.release_bytes(self._held)
        self._held = 0
        if total:
            budget.hold_bytes(total)
            self._held = total
