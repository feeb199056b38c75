"""One client's connection: what each frame means for it and for its calls."""

import asyncio
from contextlib import suppress
from typing import cast

from tritoncore.errors import ServingError
from tritoncore_frontends.http2 import frames
from tritoncore_frontends.http2.call_streams import BidirectionalStream, UnaryStream
from tritoncore_frontends.http2.calls import Unary, logger, status_of
from tritoncore_frontends.http2.frames import (
    CONNECTION_WINDOW,
    MAX_31_BITS,
    MAX_CALLS,
    Reason,
    Setting,
    Violation,
)
from tritoncore_frontends.http2.headers import (
    FieldDecoder,
    Fields,
    Malformed,
    Refusal,
    check_headers,
)
from tritoncore_frontends.http2.lifetime import Lifetime
from tritoncore_frontends.http2.parser import FrameParser, check_priority
from tritoncore_frontends.http2.port import Port
from tritoncore_frontends.http2.sender import WRITE_BYTES, Sender
from tritoncore_frontends.http2.stream import Stream

_NO_DATA = memoryview(b"")
_SETTINGS_COST = 16


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport
    sender: Sender
    lifetime: Lifetime

    def __init__(self, port: Port, connections: set["Connection"]) -> None:
        self.calls: dict[int, Stream] = {}
        self.last_stream_id = 0
        self._port = port
        self._connections = connections
        self._fields = FieldDecoder()
        self._parser = FrameParser(port.read_buffer, self)
        self._just_opened: list[Stream] = []
        self._is_closed = False

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self.transport.set_write_buffer_limits(WRITE_BYTES)
        self.sender = Sender(self.transport, self.calls)
        self.lifetime = Lifetime(self._port, self)
        self._connections.add(self)
        self.sender.send(frames.GREETING)

    def get_buffer(self, sizehint: int) -> memoryview:
        # Closing a TLS connection reads from it, perhaps while another uses the shared buffer.
        return self._port.waste_buffer if self._is_closed else self._parser.room()

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_closed:
            return
        parser, sender = self._parser, self.sender
        sender.due = True
        try:
            progressed = parser.parse(nbytes)
        except Violation as violation:
            self.close(violation)
            return
        for call in self._just_opened:
            if call.metadata:
                call.end_first_read()
        if self._port.is_leaving and self.last_stream_id:
            self.lifetime.say_goodbye()
        self._just_opened.clear()
        if parser.data_bytes >= CONNECTION_WINDOW // 2:
            sender.send(frames.window_update(0, parser.data_bytes))
            parser.data_bytes = 0
        if parser.unfinished or self.lifetime.is_timing_read:
            self.lifetime.time_read(parser.unfinished, progressed)
        if parser.crowded and not self.transport.is_closing():
            # The loop would read on for a long time before it gave anyone else a turn.
            self.transport.pause_reading()
            self._port.loop.call_soon(self._read_on)
        sender.flush()

    def pause_writing(self) -> None:
        self.sender.paused = True
        self.lifetime.time_write(paused=True)

    def resume_writing(self) -> None:
        self.sender.resume()
        self.lifetime.time_write(paused=False)

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._connections.discard(self)
        self.lifetime.stop()
        self._cancel_calls()

    # What the parser calls.

    def on_headers(self, stream_id: int, block: bytes, last: int) -> None:
        fields = self._fields.decode(block)
        if stream_id <= self.last_stream_id or not stream_id & 1:
            self._on_trailers(stream_id, fields, last)
            return
        self.last_stream_id = stream_id
        port, calls, sender = self._port, self.calls, self.sender
        if len(calls) >= MAX_CALLS or stream_id > self.lifetime.last_accepted:
            self.lifetime.charge(1 + len(block) // 256)
            sender.send(frames.reset(stream_id, Reason.REFUSED_STREAM))
            return
        try:
            headers = check_headers(fields)
            method = port.route(headers[b":path"], headers)
            kind = UnaryStream if type(method) is Unary else BidirectionalStream
            call = calls[stream_id] = kind(port, sender, stream_id, method, headers)
        except (Malformed, Refusal, ServingError) as error:
            self.lifetime.charge(len(block) // 256)
            self._refuse(stream_id, error, last)
            return
        self._just_opened.append(call)
        if last:
            call.on_data(_NO_DATA, last)

    def on_data(self, stream_id: int, data: memoryview, last: int) -> None:
        if not (data or last):
            self.lifetime.charge()
        call = self.calls.get(stream_id)
        if call is None:
            self._check_was_opened(stream_id)
        elif call.client_ended:
            self._reset(call, Reason.STREAM_CLOSED)
        else:
            call.on_data(data, last)

    def on_padding(self, stream_id: int, size: int) -> None:
        if call := self.calls.get(stream_id):
            call.uncredited += size

    def room_for(self, stream_id: int) -> memoryview | None:
        call = self.calls.get(stream_id)
        return call.room() if call else None

    def on_window_update(self, stream_id: int, increment: int) -> None:
        sender = self.sender
        if not stream_id:
            sender.window += increment
            if not increment:
                raise Violation("a window update must be above 0")
            if sender.window > MAX_31_BITS:
                raise Violation("the connection's window overflows", Reason.FLOW_CONTROL_ERROR)
        elif call := self.calls.get(stream_id):
            call.credit += increment
            if not increment:
                self._reset(call, Reason.PROTOCOL_ERROR)
            elif sender.initial_window + call.credit > MAX_31_BITS:
                self._reset(call, Reason.FLOW_CONTROL_ERROR)
            elif call.unsent:
                sender.push(call)
        else:
            self._check_was_opened(stream_id)

    def on_control(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        self.lifetime.charge()
        if kind == frames.RST_STREAM:
            self._check_was_opened(stream_id)
            if call := self.calls.get(stream_id):
                call.close()
        elif kind == frames.PING:
            self.lifetime.on_ping(flags, payload)
        elif kind == frames.SETTINGS and not flags & frames.ACK:
            self._apply_settings(payload)
        elif kind == frames.PRIORITY:
            check_priority(stream_id, payload)
        # A client's GOAWAY only bars streams that a server would open.

    def close(self, violation: Violation | None = None) -> None:
        """Cancels the open calls, writes what has been framed, and reads no more frames."""
        if self._is_closed:
            return
        self._is_closed = True
        self._cancel_calls()
        if violation:
            peer = self.transport.get_extra_info("peername")
            logger.debug("closing the gRPC connection from %s: %s", peer, violation)
            last = min(self.last_stream_id, self.lifetime.last_accepted)
            self.sender.send(frames.go_away(last, violation.reason, str(violation)))
        self.sender.flush()
        if self.transport.is_closing():
            return
        self.lifetime.linger()
        # Closing while the client still sends, if only window updates, would lose our last bytes.
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        elif violation:
            self.transport.close()

    def _cancel_calls(self) -> None:
        self._just_opened.clear()
        for call in list(self.calls.values()):
            call.close()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _refuse(self, stream_id: int, error: Malformed | Refusal | ServingError, last: int) -> None:
        if isinstance(error, Malformed):
            self.lifetime.charge()
            self.sender.send(frames.reset(stream_id, Reason.PROTOCOL_ERROR))
            return
        answer = error.answer if isinstance(error, Refusal) else (*status_of(error), 200)
        self.sender.send_status(stream_id, *answer)
        if not last:
            self.sender.send(frames.reset(stream_id, Reason.NO_ERROR))

    def _on_trailers(self, stream_id: int, fields: Fields, last: int) -> None:
        """gRPC's clients send none, so all that they can do is to end the request."""
        call = self.calls.get(stream_id)
        if call is None:
            if fields and fields[0][0].startswith(b":"):
                raise Violation(f"stream {stream_id} cannot be opened after {self.last_stream_id}")
            self.lifetime.charge()
            self._check_was_opened(stream_id)
        elif last:
            self.on_data(stream_id, _NO_DATA, last)
        else:
            self._reset(call, Reason.STREAM_CLOSED if call.client_ended else Reason.PROTOCOL_ERROR)

    def _reset(self, call: Stream, reason: Reason) -> None:
        self.lifetime.charge()
        call.reset(reason)

    def _check_was_opened(self, stream_id: int) -> None:
        """Frames for a stream that has closed may have crossed its end, and are ignored."""
        if stream_id > self.last_stream_id or not stream_id & 1:
            raise Violation(f"stream {stream_id} was never opened")

    def _apply_settings(self, payload: bytes) -> None:
        self.lifetime.charge(_SETTINGS_COST + (len(payload) + len(self.calls)) // 32)
        sender = self.sender
        for setting, value in frames.SETTING.iter_unpack(payload):
            if setting == Setting.INITIAL_WINDOW_SIZE:
                if value > MAX_31_BITS:
                    raise Violation("the initial window overflows", Reason.FLOW_CONTROL_ERROR)
                sender.initial_window = value
            elif setting == Setting.MAX_FRAME_SIZE:
                if not frames.DEFAULT_FRAME_BYTES <= value < 1 << 24:
                    raise Violation(f"{value} cannot be the largest frame size")
                sender.max_frame = min(value, WRITE_BYTES)
            elif setting == Setting.HEADER_TABLE_SIZE and value < frames.DEFAULT_TABLE_BYTES:
                sender.give_up_table()
            elif setting == Setting.ENABLE_PUSH and value > 1:
                raise Violation("ENABLE_PUSH must be 0 or 1")
        sender.send(frames.frame(frames.SETTINGS, frames.ACK, 0))
        for call in list(self.calls.values()):
            if sender.initial_window + call.credit > MAX_31_BITS:
                raise Violation("a stream's window overflows", Reason.FLOW_CONTROL_ERROR)
            if call.unsent:
                sender.push(call)
