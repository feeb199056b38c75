"""One client's connection: what each frame means for it and for its calls."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from tritoncore_frontends.grpc.calls import Unary, logger
from tritoncore_frontends.grpc.direct import frames
from tritoncore_frontends.grpc.direct.calls import StreamCall, UnaryCall
from tritoncore_frontends.grpc.direct.frames import (
    CONNECTION_WINDOW,
    MAX_31_BITS,
    MAX_CALLS,
    Reason,
    Setting,
    Violation,
)
from tritoncore_frontends.grpc.direct.heads import Head, HeadReader, Refusal, Verdict
from tritoncore_frontends.grpc.direct.keeper import Keeper
from tritoncore_frontends.grpc.direct.parser import FrameParser, check_priority
from tritoncore_frontends.grpc.direct.sender import WRITE_BYTES, Sender
from tritoncore_frontends.grpc.direct.stream import Stream

if TYPE_CHECKING:
    from tritoncore_frontends.grpc.direct.transport import DirectTransport

_NO_DATA = memoryview(b"")
_SETTINGS_COST = 16


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport
    sender: Sender
    keeper: Keeper

    def __init__(self, site: "DirectTransport") -> None:
        self.site = site
        self.calls: dict[int, Stream] = {}
        self.last_stream_id = 0
        self._heads = HeadReader(site.route)
        self._parser = FrameParser(site.read_buffer, self)
        self._is_closed = False

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self.transport.set_write_buffer_limits(WRITE_BYTES)
        self.sender = Sender(self.transport, self.calls)
        self.keeper = Keeper(self)
        self.site.connections.add(self)
        self.sender.send(frames.GREETING)

    def get_buffer(self, sizehint: int) -> memoryview:
        # Closing a TLS connection reads from it, perhaps while another uses the shared buffer.
        return self.site.waste_buffer if self._is_closed else self._parser.room()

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
        if parser.data_bytes >= CONNECTION_WINDOW // 2:
            sender.send(frames.window_update(0, parser.data_bytes))
            parser.data_bytes = 0
        if parser.unfinished or self.keeper.is_timing_read:
            self.keeper.time_read(parser.unfinished, progressed)
        if parser.crowded and not self.transport.is_closing():
            # The loop would read on for a long time before it gave anyone else a turn.
            self.transport.pause_reading()
            self.site.loop.call_soon(self._read_on)
        sender.flush()

    def pause_writing(self) -> None:
        self.sender.paused = True
        self.keeper.time_write(paused=True)

    def resume_writing(self) -> None:
        self.sender.resume()
        self.keeper.time_write(paused=False)

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self.site.connections.discard(self)
        self.keeper.stop()
        self._cancel_calls()

    # What the parser calls.

    def on_headers(self, stream_id: int, block: bytes, last: int) -> None:
        head, timeout = self._heads.known.get(block) or self._heads.read(block)
        if stream_id <= self.last_stream_id or not stream_id & 1:
            self._on_trailers(stream_id, last)
            return
        self.last_stream_id = stream_id
        calls = self.calls
        if (
            type(head) is not Head
            or len(calls) >= MAX_CALLS
            or stream_id > self.keeper.last_accepted
        ):
            self.keeper.charge(len(block) // 256)
            self._refuse(stream_id, head, last)
            return
        call: Stream
        if isinstance(head.method, Unary):
            call = calls[stream_id] = UnaryCall(self, stream_id, head)
        else:
            call = calls[stream_id] = StreamCall(self, stream_id, head)
            call.start(head.method)
        if timeout is not None:
            call.deadline = self.site.loop.call_later(timeout, call.expire)
        if last:
            call.on_data(_NO_DATA, last)

    def on_data(self, stream_id: int, data: memoryview, last: int) -> None:
        if not (data or last):
            self.keeper.charge()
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
        self.keeper.charge()
        if kind == frames.RST_STREAM:
            self._check_was_opened(stream_id)
            if call := self.calls.get(stream_id):
                call.cancel()
        elif kind == frames.PING:
            self.keeper.on_ping(flags, payload)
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
            last = min(self.last_stream_id, self.keeper.last_accepted)
            self.sender.send(frames.go_away(last, violation.reason, str(violation)))
        self.sender.flush()
        if self.transport.is_closing():
            return
        self.keeper.linger()
        # Closing while the client still sends, if only window updates, would lose our last bytes.
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        elif violation:
            self.transport.close()

    def say_goodbye(self) -> None:
        if not self._is_closed:
            self.keeper.say_goodbye()

    def _cancel_calls(self) -> None:
        for call in list(self.calls.values()):
            call.cancel()

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _refuse(self, stream_id: int, verdict: Verdict, last: int) -> None:
        sender = self.sender
        if stream_id > self.keeper.last_accepted or isinstance(verdict, Head):
            self.keeper.charge()
            sender.send(frames.reset(stream_id, Reason.REFUSED_STREAM))
        elif isinstance(verdict, Refusal):
            sender.send_status(stream_id, verdict.status, verdict.details, verdict.http_status)
            if not last:
                sender.send(frames.reset(stream_id, Reason.NO_ERROR))
        else:
            self.keeper.charge()
            sender.send(frames.reset(stream_id, Reason.PROTOCOL_ERROR))

    def _on_trailers(self, stream_id: int, last: int) -> None:
        """gRPC's clients send none, so all that they can do is to end the request."""
        call = self.calls.get(stream_id)
        if call is None:
            raise Violation(f"stream {stream_id} cannot be opened after {self.last_stream_id}")
        if last:
            self.on_data(stream_id, _NO_DATA, last)
        else:
            self._reset(call, Reason.STREAM_CLOSED if call.client_ended else Reason.PROTOCOL_ERROR)

    def _reset(self, call: Stream, reason: Reason) -> None:
        self.keeper.charge()
        call.reset(reason)

    def _check_was_opened(self, stream_id: int) -> None:
        """Frames for a stream that has closed may have crossed its end, and are ignored."""
        if stream_id > self.last_stream_id or not stream_id & 1:
            raise Violation(f"stream {stream_id} was never opened")

    def _apply_settings(self, payload: bytes) -> None:
        self.keeper.charge(_SETTINGS_COST + (len(payload) + len(self.calls)) // 32)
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
