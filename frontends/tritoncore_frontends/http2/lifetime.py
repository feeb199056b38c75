"""How long a connection may live: keep-alive, its age, time limits, floods, and saying goodbye."""

import asyncio
import math
import random
from collections.abc import Callable
from typing import Protocol

from tritoncore_frontends.http2 import frames
from tritoncore_frontends.http2.frames import ACK, MAX_31_BITS, PING, Reason, Violation
from tritoncore_frontends.http2.port import Port
from tritoncore_frontends.http2.sender import Sender

_KEEP_ALIVE, _GOODBYE = b"are you?", b"good bye"
# gRPC's rule for pings on a connection that has no call, unless those are permitted.
_IDLE_PING_SECS = 7200
# Frames that get no work done draw on an allowance, which lets a client cancel every call at once.
_ALLOWANCE = frames.MAX_CALLS + 4096
_ALLOWANCE_PER_SEC = 4096
_LINGER_SECS = 30.0


class Closable(Protocol):
    """What a `Lifetime` needs of its connection."""

    transport: asyncio.Transport
    sender: Sender
    last_stream_id: int

    def close(self, violation: Violation | None = None) -> None: ...


class Lifetime:
    def __init__(self, port: Port, connection: Closable) -> None:
        self.is_timing_read = False
        self.last_accepted = MAX_31_BITS
        """The client has been told that streams after this one will not be served."""
        self._connection = connection
        self._port = port
        self._options = options = port.options
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._allowance, self._allowance_time = float(_ALLOWANCE), self._port.loop.time()
        self._pings_sent = self._strikes = 0
        self._last_ping = -math.inf
        self._is_leaving = False
        self.time_read(unfinished=True, progressed=True)
        self._plan_ping()
        if age := options.grpc_max_connection_age:
            # Spread out, so that clients that came together do not all come back together.
            self._set("age", age / 1000 * random.uniform(0.9, 1.1), self._retire)

    def charge(self, cost: int = 1) -> None:
        now = self._port.loop.time()
        earned = (now - self._allowance_time) * _ALLOWANCE_PER_SEC
        self._allowance, self._allowance_time = (
            min(self._allowance + earned, _ALLOWANCE) - cost,
            now,
        )
        if self._allowance < 0:
            raise Violation("too many resets and control frames", Reason.ENHANCE_YOUR_CALM)

    def time_read(self, unfinished: bool, progressed: bool) -> None:
        """The preface, and each frame of a header block, must arrive within the time limit."""
        if not unfinished:
            self._clear("read")
        elif progressed or not self.is_timing_read:
            late = Violation("the preface or the headers took too long", Reason.ENHANCE_YOUR_CALM)
            self._set("read", self._port.read_timeout, lambda: self._connection.close(late))
        self.is_timing_read = unfinished

    def time_write(self, paused: bool) -> None:
        if paused and self._port.write_timeout:
            self._abort_when_stuck("write", self._port.write_timeout)
        else:
            self._clear("write")

    def on_ping(self, flags: int, payload: bytes) -> None:
        if not flags & ACK:
            self._judge_ping()
            self._connection.sender.send(frames.frame(PING, ACK, 0, payload))
        elif payload == _KEEP_ALIVE and "answer" in self._timers:
            self._clear("answer")
            self._plan_ping()
        elif payload == _GOODBYE and self._is_leaving:
            self._stop_accepting()

    def say_goodbye(self) -> None:
        """Asks for no new calls. Those on their way are served, and a ping finds the last."""
        if not self._is_leaving:
            self._is_leaving = True
            goodbye = frames.go_away(MAX_31_BITS) + frames.frame(PING, 0, 0, _GOODBYE)
            self._connection.sender.send(goodbye)
            self._set("goodbye", self._options.grpc_keepalive_timeout / 1000, self._stop_accepting)

    def linger(self) -> None:
        """Leaves the client time to read our last bytes, and to close first."""
        self._is_leaving = True
        self.stop()
        self._abort_when_stuck("linger", _LINGER_SECS)

    def stop(self) -> None:
        for name in list(self._timers):
            self._clear(name)

    def _stop_accepting(self) -> None:
        connection = self._connection
        self._clear("goodbye")
        self.last_accepted = min(self.last_accepted, connection.last_stream_id)
        connection.sender.on_idle = connection.close
        connection.sender.send(frames.go_away(self.last_accepted))

    def _retire(self) -> None:
        self.say_goodbye()
        if grace := self._options.grpc_max_connection_age_grace:
            over = Violation("max_age", Reason.NO_ERROR)
            self._set("age", grace / 1000, lambda: self._connection.close(over))

    def _judge_ping(self) -> None:
        options, now = self._options, self._port.loop.time()
        self._notice_data()
        interval = options.grpc_http2_min_recv_ping_interval_without_data / 1000
        if not (self._connection.sender.calls or options.grpc_keepalive_permit_without_calls):
            interval = _IDLE_PING_SECS
        self._strikes += now < self._last_ping + interval
        self._last_ping = now
        if 0 < options.grpc_http2_max_ping_strikes < self._strikes:
            # Clients know these words, and ping less often when they reconnect.
            raise Violation("too_many_pings", Reason.ENHANCE_YOUR_CALM)

    def _notice_data(self) -> None:
        if self._connection.sender.has_sent:
            self._connection.sender.has_sent = False
            self._pings_sent = self._strikes = 0
            self._last_ping = -math.inf

    def _plan_ping(self) -> None:
        if period := self._options.grpc_keepalive_time:
            self._set("ping", period / 1000, self._ping)

    def _ping(self) -> None:
        options, sender = self._options, self._connection.sender
        self._notice_data()
        is_spent = 0 < options.grpc_http2_max_pings_without_data <= self._pings_sent
        if is_spent or not (sender.calls or options.grpc_keepalive_permit_without_calls):
            self._plan_ping()
            return
        self._pings_sent += 1
        sender.send(frames.frame(PING, 0, 0, _KEEP_ALIVE))
        self._set("answer", options.grpc_keepalive_timeout / 1000, self._connection.transport.abort)

    def _abort_when_stuck(self, name: str, secs: float, before: float = math.inf) -> None:
        transport = self._connection.transport
        unsent = transport.get_write_buffer_size()
        if unsent < before:
            self._set(name, secs, lambda: self._abort_when_stuck(name, secs, unsent))
        else:
            transport.abort()

    def _set(self, name: str, secs: float, action: Callable[[], None]) -> None:
        self._clear(name)
        self._timers[name] = self._port.loop.call_later(secs, action)

    def _clear(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
