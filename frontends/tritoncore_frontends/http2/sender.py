"""All that a connection writes: flow control, header blocks, and one write for many frames.

Frames gather until `flush`, which runs at the end of a read, at once when the last open call
ends, and otherwise once for the loop's turn. A message waits in its stream while that one's
window, the connection's window or the socket is full, so it holds up no other stream.
"""

import asyncio
import fcntl
import math
import sys
import termios
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from struct import Struct
from typing import Any
from urllib.parse import quote

from tritoncore_frontends.http2.calls import UNESCAPED, Outgoing, Status
from tritoncore_frontends.http2.frames import (
    DATA,
    DEFAULT_FRAME_BYTES,
    DEFAULT_WINDOW,
    END_HEADERS,
    END_STREAM,
    HEADER,
    HEADERS,
    frame,
    literal,
)
from tritoncore_frontends.http2.messages import PREFIX, SMALL_BYTES

WRITE_BYTES = 1 << 20
"""How much to gather at most for one write, and to leave in the socket's buffer."""
# Only DATA can wait. A client that leaves this many bytes of other frames unread is cut off.
_MAX_UNREAD_BYTES = 16 << 20
_STATUS_200, _EMPTY_TABLE = b"\x88", b"\x20"
_CONTENT_TYPE, _OK = (b"content-type", b"application/grpc"), (b"grpc-status", b"0")
_ENCODINGS = literal(b"grpc-accept-encoding", b"identity,deflate,gzip")

# The first good call puts _CONTENT_TYPE and then _OK in the client's HPACK table, and nothing else
# ever goes there. From then on a reply's headers take two bytes, and its trailers one.
_TABLE_REFUSED, _TABLE_EMPTY, _TABLE_BEGUN, _TABLE_READY = range(4)
_SHORT_HEADERS, _SHORT_TRAILERS = _STATUS_200 + b"\xbf", b"\xbe"
_pack_opening = Struct(">IBI2sIBIxI").pack
_pack_closing = Struct(">IBI1s").pack
_pack_data = Struct(">IBIBI").pack
_LAST = END_HEADERS | END_STREAM


class SendingHalf:
    """What the sender knows of a stream."""

    id: int
    credit = 0
    """Its window, less the initial one, which the client's settings may change at any time."""
    unsent = 0
    pieces: deque[memoryview] | None = None
    framed: asyncio.Future[None] | None = None
    """Set when the last of the pieces has been."""


class Sender:
    def __init__(self, transport: asyncio.Transport, calls: dict[int, Any]) -> None:
        self.calls = calls
        self.window = self.initial_window = DEFAULT_WINDOW
        self.max_frame = DEFAULT_FRAME_BYTES
        self.due = False
        """Whether a flush is sure to follow."""
        self.has_sent = False
        """Set by each call's headers and data. The rules for pings reset it."""
        self.paused = False
        self.last_large_write = -math.inf
        self.on_idle: Callable[[], None] | None = None
        """Called after a flush that leaves no call open."""
        self._loop = asyncio.get_running_loop()
        self._transport = transport
        self._frames: list[bytes | memoryview] = []
        self._gathered = self._unread = 0
        self._has_views = False
        self._table = _TABLE_EMPTY
        # Those that wait for the connection rather than for their own window, oldest first.
        self._queue: OrderedDict[int, SendingHalf] = OrderedDict()

    def send(self, data: bytes) -> None:
        self._frames.append(data)
        if self.paused:
            self._unread += len(data)
            if self._unread > _MAX_UNREAD_BYTES:
                self._transport.abort()
        self.flush_soon()

    def try_reply(self, stream: SendingHalf, message: Outgoing) -> bool:
        """Frames a whole reply in one step, unless something is in its way."""
        size = len(message) + 5
        if (
            size > self.max_frame
            or size > self.window
            or size > self.initial_window + stream.credit
            or self._table != _TABLE_READY
            or self.paused
        ):
            return False
        self.window -= size
        self.has_sent = True
        id = stream.id
        opening = _pack_opening(
            2 << 8 | HEADERS, END_HEADERS, id, _SHORT_HEADERS, size << 8, 0, id, size - 5
        )
        closing = _pack_closing(1 << 8 | HEADERS, _LAST, id, _SHORT_TRAILERS)
        if isinstance(message, bytes):
            self._frames += opening, message, closing
        else:
            self._frames += opening, *message.pieces, closing
            self._has_views = True
        if size > DEFAULT_FRAME_BYTES:
            # A large one gains nothing by sharing a write, and its client can start on it.
            self._write()
        return True

    def send_headers(self, stream_id: int, encoding: bytes) -> None:
        teach = self._table == _TABLE_EMPTY
        if teach:
            self._table = _TABLE_BEGUN
        block = _STATUS_200 + literal(*_CONTENT_TYPE, indexed=teach) + _ENCODINGS
        if encoding:
            block += literal(b"grpc-encoding", encoding)
        self._send_block(stream_id, END_HEADERS, block)

    def send_status(self, stream_id: int, status: Status, details: str, http_status: int) -> None:
        """Trailers. A call that has sent no headers gives an `http_status`, and others 0."""
        teach = self._table == _TABLE_BEGUN and status is Status.OK
        if teach:
            self._table = _TABLE_READY
        block = literal(_OK[0], b"%d" % status, indexed=teach)
        if details:
            # HTTP/2 forbids a space at either end of a value.
            text = quote(details, UNESCAPED).strip(" ")
            block += literal(b"grpc-message", text.encode())
        if http_status:
            opening = literal(b":status", b"%d" % http_status) + literal(*_CONTENT_TYPE)
            block = opening + _ENCODINGS + block
        self._send_block(stream_id, _LAST, block)

    def give_up_table(self) -> None:
        """The client has shrunk its HPACK table, so every block from now on empties it."""
        self._table = _TABLE_REFUSED

    def _send_block(self, stream_id: int, flags: int, block: bytes) -> None:
        self.has_sent = True
        if self._table == _TABLE_REFUSED:
            block = _EMPTY_TABLE + block
        self.send(frame(HEADERS, flags, stream_id, block))

    async def send_message(self, stream: SendingHalf, message: Outgoing, compressed: bool) -> None:
        """Returns once it has all been framed. Large pieces are not copied."""
        size = len(message) + 5
        if (
            type(message) is bytes
            and size <= DEFAULT_FRAME_BYTES
            and size <= self.window
            and size <= self.initial_window + stream.credit
            and self._gathered < WRITE_BYTES
            and not self.paused
        ):
            self._frames += _pack_data(size << 8, 0, stream.id, compressed, size - 5), message
            self.window -= size
            stream.credit -= size
            self._gathered += size
            self.has_sent = True
            self.flush_soon()
            return
        prefix = PREFIX.pack(compressed, size - 5)
        pieces = [message] if isinstance(message, bytes) else message.pieces
        stream.pieces = deque(memoryview(each) for each in (prefix, *pieces))
        stream.unsent, stream.framed = size, self._loop.create_future()
        self.push(stream)
        await stream.framed

    def push(self, stream: SendingHalf) -> None:
        """Frames as much of the stream's message as there is room for."""
        while stream.unsent and (pieces := stream.pieces):
            own_window = self.initial_window + stream.credit
            if own_window <= 0:
                return
            if self.paused or self.window <= 0:
                self._queue[stream.id] = stream
                return
            size = min(stream.unsent, own_window, self.window, self.max_frame)
            self._frames.append(HEADER.pack(size << 8 | DATA, 0, stream.id))
            self._has_views |= stream.unsent > SMALL_BYTES
            self.has_sent = True
            self.window -= size
            stream.credit -= size
            stream.unsent -= size
            self._gathered += size
            while size:
                piece = pieces.popleft()
                if len(piece) > size:
                    pieces.appendleft(piece[size:])
                    piece = piece[:size]
                self._frames.append(piece)
                size -= len(piece)
            if self._gathered >= WRITE_BYTES:
                self._write()
            if not stream.unsent and stream.framed and not stream.framed.done():
                stream.framed.set_result(None)
            self.flush_soon()

    def drop(self, stream: SendingHalf) -> None:
        """Forgets the rest of its message."""
        stream.unsent, stream.pieces = 0, None
        self._queue.pop(stream.id, None)

    def undelivered_bytes(self) -> int:
        """Wherever they wait, the kernel included."""
        count = self._transport.get_write_buffer_size()
        with suppress(OSError, ValueError, TypeError):  # The socket may be closing.
            queued = fcntl.ioctl(
                self._transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4)
            )
            count += int.from_bytes(queued, sys.byteorder)
        return count + sum(each.unsent for each in self.calls.values())

    def resume(self) -> None:
        self.paused, self._unread = False, 0
        self.flush_soon()

    def flush_soon(self) -> None:
        if not self.due:
            self.due = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self.due = True
        while self._queue and self.window > 0 and not self.paused:
            self.push(self._queue.popitem(last=False)[1])
        self.due = False
        if self._frames:
            self._write()
        if self.on_idle and not self.calls:
            self.on_idle()

    def _write(self) -> None:
        frames, has_views = self._frames, self._has_views
        self._frames, self._gathered, self._has_views = [], 0, False
        if self._transport.is_closing():
            return
        if has_views:
            self.last_large_write = self._loop.time()
            self._transport.writelines(frames)
        else:
            self._transport.write(b"".join(frames))
