"""Cuts a connection's bytes into frames, and checks all that can be checked without its state.

Every connection reads into one shared buffer, so a view of it is valid only during the call that
it is passed to. DATA is passed on as it arrives; the rest of a long frame is read straight into
its message. Other frames are short, and are passed on whole.
"""

from struct import Struct
from typing import Protocol

from tritoncore_frontends.http2 import frames
from tritoncore_frontends.http2.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    MAX_31_BITS,
    WINDOW_UPDATE,
    Reason,
    Violation,
)

BUFFER_BYTES = 128 << 10
# Well above the limit on a header list, so that a call just over that fails alone.
_MAX_BLOCK_BYTES = 64 << 10
_MAX_CONTINUATIONS = 32
# For less than this, a read of its own costs more than a copy.
_IN_PLACE_FROM_BYTES = 32 << 10
_STRETCH_BYTES = 2 << 20
_EXACT_SIZES = {frames.PRIORITY: 5, frames.RST_STREAM: 4, frames.PING: 8, WINDOW_UPDATE: 4}
_read_header = frames.HEADER.unpack_from
_read_word = Struct(">I").unpack_from


class Listener(Protocol):
    def on_headers(self, stream_id: int, block: bytes, last: int) -> None: ...

    def on_data(self, stream_id: int, data: memoryview, last: int) -> None: ...

    def on_padding(self, stream_id: int, size: int) -> None: ...

    def on_window_update(self, stream_id: int, increment: int) -> None: ...

    def on_control(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        """Any other frame. One of an unknown type comes without its payload."""

    def room_for(self, stream_id: int) -> memoryview | None:
        """Where the stream's next bytes belong, if that is known."""


class FrameParser:
    def __init__(self, buffer: memoryview, listener: Listener) -> None:
        self.data_bytes = 0
        """Counts what flow control counts. The listener resets it."""
        self.unfinished = True
        """Whether the client is partway through its preface, a header block or a short frame."""
        self.crowded = False
        """Whether much has been read at a stretch, and more is likely to be waiting."""
        self._buffer = buffer
        self._listener = listener
        self._kept = b""
        self._in_place: memoryview | None = None
        self._read_in_place = 0
        self._prefaced = False
        # The type that the next frame must have, if any.
        self._expected: int | None = frames.SETTINGS
        # The header block being continued.
        self._fragments: list[bytes] = []
        self._block_stream = self._block_last = 0
        # The frame being passed on in pieces: what is left of its data, and then to be skipped.
        self._data_stream = self._data_last = self._data_left = self._skip = 0

    def room(self) -> memoryview:
        """Where to put the next bytes. `parse` must follow before another connection reads."""
        if self._kept:
            self._buffer[: len(self._kept)] = self._kept
            return self._buffer[len(self._kept) :]
        self._in_place = None
        if self._data_left >= _IN_PLACE_FROM_BYTES and (
            room := self._listener.room_for(self._data_stream)
        ):
            self._in_place = room[: self._data_left]
            return self._in_place
        return self._buffer

    def parse(self, count: int) -> bool:
        """Takes `count` new bytes. Returns whether they got any further than a frame's start."""
        if self._in_place is not None:
            data, self._in_place = self._in_place[:count], None
            self._continue_frame(data)
            stretches, self._read_in_place = divmod(self._read_in_place + count, _STRETCH_BYTES)
            self.crowded = stretches > 0
            return True
        buffer, listener = self._buffer, self._listener
        position, end = 0, count + len(self._kept)
        if self._data_left or self._skip:
            position = self._continue_frame(buffer[:end])
        elif not self._prefaced:
            position = self._read_preface(end)

        while position + 9 <= end and self._prefaced:
            word, flags, stream_id = _read_header(buffer, position)
            kind, start = word & 0xFF, position + 9
            stop = start + (word >> 8)
            stream_id &= MAX_31_BITS
            # First the frames of an ordinary call, when they are whole and plain.
            if stop <= end and self._expected is None:
                if kind == HEADERS and flags | END_STREAM == END_HEADERS | END_STREAM:
                    if stop - start <= _MAX_BLOCK_BYTES:
                        block = buffer[start:stop].tobytes()
                        listener.on_headers(stream_id, block, flags & END_STREAM)
                        position = stop
                        continue
                elif kind == DATA and flags <= END_STREAM:
                    self.data_bytes += stop - start
                    listener.on_data(stream_id, buffer[start:stop], flags)
                    position = stop
                    continue
                elif word == 4 << 8 | WINDOW_UPDATE:
                    listener.on_window_update(stream_id, _read_word(buffer, start)[0] & MAX_31_BITS)
                    position = stop
                    continue
            used = self._read_frame(kind, flags, stream_id, word >> 8, buffer[start:end])
            if used is None:
                break
            position = start + used

        self._kept = buffer[position:end].tobytes() if position < end else b""
        self.unfinished = position < end or self._expected is not None
        self.crowded = end == BUFFER_BYTES and self._data_left < _IN_PLACE_FROM_BYTES
        return position > 0

    def _read_preface(self, end: int) -> int:
        if not frames.PREFACE.startswith(self._buffer[: min(end, len(frames.PREFACE))]):
            raise Violation("this port speaks gRPC, which needs HTTP/2")
        self._prefaced = end >= len(frames.PREFACE)
        return len(frames.PREFACE) if self._prefaced else 0

    def _read_frame(
        self, kind: int, flags: int, stream_id: int, size: int, arrived: memoryview
    ) -> int | None:
        """Returns how much of `arrived` it took, or None if the frame has to wait for more."""
        self._check(kind, flags, stream_id, size)
        if kind == DATA:
            return self._start_data(flags, stream_id, size, arrived)
        if kind > frames.CONTINUATION:
            self._listener.on_control(kind, flags, stream_id, b"")
            self._skip = size
            return self._continue_frame(arrived)
        if len(arrived) < size:
            return None
        payload, self._expected = arrived[:size].tobytes(), None
        if kind == HEADERS:
            self._block_stream, self._block_last = stream_id, flags & END_STREAM
            self._add_fragment(_bare_fragment(flags, stream_id, payload), flags)
        elif kind == frames.CONTINUATION:
            self._add_fragment(payload, flags)
        elif kind == WINDOW_UPDATE:
            self._listener.on_window_update(stream_id, int.from_bytes(payload) & MAX_31_BITS)
        else:
            self._listener.on_control(kind, flags, stream_id, payload)
        return size

    def _check(self, kind: int, flags: int, stream_id: int, size: int) -> None:
        if self._expected == frames.SETTINGS and (kind != frames.SETTINGS or flags & frames.ACK):
            raise Violation("the preface must end with SETTINGS")
        if self._expected == frames.CONTINUATION:
            if kind != frames.CONTINUATION or stream_id != self._block_stream:
                raise Violation("a header block was interrupted")
        elif kind in (frames.CONTINUATION, frames.PUSH_PROMISE):
            raise Violation(f"a frame of type {kind} is out of place")
        of_connection = kind in (frames.SETTINGS, frames.PING, frames.GOAWAY)
        if kind < WINDOW_UPDATE and of_connection == bool(stream_id):
            raise Violation(f"a frame of type {kind} cannot be on stream {stream_id}")
        if (
            size > frames.MAX_FRAME_BYTES
            or size != _EXACT_SIZES.get(kind, size)
            or (kind == frames.SETTINGS and (size % 6 or (size and flags & frames.ACK)))
            or (kind == frames.GOAWAY and size < 8)
            or (kind == DATA and flags & frames.PADDED and not size)
        ):
            raise Violation(f"a frame of type {kind} has {size} bytes", Reason.FRAME_SIZE_ERROR)
        if (
            DATA < kind <= frames.CONTINUATION
            and size + sum(map(len, self._fragments)) > _MAX_BLOCK_BYTES
        ):
            raise Violation(
                f"headers and control frames may take {_MAX_BLOCK_BYTES} bytes",
                Reason.ENHANCE_YOUR_CALM,
            )

    def _add_fragment(self, fragment: bytes, flags: int) -> None:
        self._fragments.append(fragment)
        if flags & END_HEADERS:
            block, self._fragments = b"".join(self._fragments), []
            self._listener.on_headers(self._block_stream, block, self._block_last)
        elif len(self._fragments) > _MAX_CONTINUATIONS:
            raise Violation("a header block has too many frames", Reason.ENHANCE_YOUR_CALM)
        else:
            self._expected = frames.CONTINUATION

    def _start_data(self, flags: int, stream_id: int, size: int, arrived: memoryview) -> int | None:
        lead = 0
        if flags & frames.PADDED:
            if not arrived:
                return None
            lead, self._skip = 1, arrived[0]
            if self._skip >= size:
                raise Violation("a frame's padding is longer than the frame")
            self._listener.on_padding(stream_id, lead + self._skip)
        self.data_bytes += size
        self._data_stream, self._data_last = stream_id, flags & END_STREAM
        self._data_left = size - lead - self._skip
        if not self._data_left:
            self._listener.on_data(stream_id, arrived[:0], self._data_last)
        return lead + self._continue_frame(arrived[lead:])

    def _continue_frame(self, arrived: memoryview) -> int:
        if data := arrived[: self._data_left]:
            self._data_left -= len(data)
            last = 0 if self._data_left else self._data_last
            self._listener.on_data(self._data_stream, data, last)
        skipped = min(self._skip, len(arrived) - len(data))
        self._skip -= skipped
        return len(data) + skipped


def _bare_fragment(flags: int, stream_id: int, payload: bytes) -> bytes:
    """A HEADERS frame's payload, less its padding and its priority."""
    start = 1 if flags & frames.PADDED else 0
    stop = len(payload) - int.from_bytes(payload[:start])
    if flags & frames.HAS_PRIORITY:
        check_priority(stream_id, payload[start:])
        start += 5
    if start > stop:
        raise Violation("a frame's padding or priority is longer than the frame")
    return payload[start:stop]


def check_priority(stream_id: int, payload: bytes) -> None:
    if int.from_bytes(payload[:4]) & MAX_31_BITS == stream_id:
        raise Violation("a stream cannot depend on itself")
