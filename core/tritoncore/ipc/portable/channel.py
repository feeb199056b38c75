"""The child's end of the sockets, shared by all its threads.

Whoever waits, reads. A thread that needs something from the server (a batch, a credit, a call's
response) becomes the reader if there is none, and handles every message that arrives, for others
too. So no wait depends on another thread's progress, and a batch reaches `execute` without a
switch of threads. Handlers therefore run on any thread, one at a time, and must not block.
"""

from __future__ import annotations

import itertools
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from . import wire
from .arena import Inbound, Outbound
from .wire import Message

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# Messages are held back only in a sustained burst, and then only briefly.
_BURST_GAP_SECS = 200e-6
_BURST_START = 8
_BURST_MESSAGES = 24
_LINGER_SECS = 1e-3
_QUEUE_MESSAGES = 256


class Channel:
    def __init__(
        self, reader: int, writer: int, inbound: int, outbound: int, *, writable_inputs: bool
    ) -> None:
        self._reader = socket.socket(fileno=reader)
        self._writer = socket.socket(fileno=writer)
        self.inbound = Inbound(inbound, self._flush_soon, writable_inputs)
        self.outbound = Outbound(outbound)
        self.handlers: dict[int, Callable[..., None]] = {
            wire.RELEASE: self.outbound.reclaim,
            wire.ANSWER: self._answered,
        }
        self._questions = itertools.count(1)
        self._answers: dict[int, tuple[Any, Any]] = {}

        self._frames = wire.FrameReader(self._reader)
        self._reading = threading.Lock()
        self._followers: dict[Any, Callable[[], object]] = {}
        self._watching: dict[AbstractEventLoop, int] = {}

        self._outbox: deque[Message] = deque()
        self._writing = threading.RLock()
        self._flushing = False
        self._burst = 0
        self._last_post = 0.0
        self._flush_due = False
        self._alarm: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._flush_late, name="tritoncore-flush", daemon=True).start()

    def send(self, message: Message) -> None:
        self._outbox.append(message)
        self.flush()

    def post(self, message: Message) -> None:
        """Sends at once, unless many are coming: then several share one write."""
        self._outbox.append(message)
        self._burst = self._burst + 1 if time.monotonic() - self._last_post < _BURST_GAP_SECS else 0
        if self._burst < _BURST_START or len(self._outbox) >= _BURST_MESSAGES:
            self.flush()
        elif not self._flush_due:
            self._flush_soon()
        self._last_post = time.monotonic()

    def queue(self, message: Message) -> None:
        """Like `defer`, but a thread that outruns the server has to wait for it."""
        self.defer(message)
        if len(self._outbox) >= _QUEUE_MESSAGES:
            self.flush()

    def defer(self, message: Message) -> None:
        """Sends with the next message, or shortly. It takes no lock, so `__del__` may call it."""
        self._outbox.append(message)
        self._flush_soon()

    def ask(self, service: str, arguments: Message) -> tuple[Any, Any]:
        """Waits for the server's answer, a value and an error. A handler must not call it."""
        number = next(self._questions)
        self.send((wire.ASK, number, service, arguments))
        self.wait(lambda: number in self._answers)
        return self._answers.pop(number)

    def _answered(self, number: int, value: Any, error: Any) -> None:
        self._answers[number] = value, error

    def flush(self) -> None:
        with self._writing:
            if self._flushing:  # A model's finalizer or signal handler has interrupted a flush.
                self._flush_soon()
                return
            self._flushing = True
            try:
                self._write_outbox()
            except ConnectionError:
                os._exit(0)
            finally:
                self._flushing = False

    def _write_outbox(self) -> None:
        outbox = self._outbox
        messages = [outbox.popleft() for _ in range(len(outbox))]
        if self.inbound.released:
            # First, so that what the other messages set off can reuse the blocks.
            messages.insert(0, (wire.RELEASE, self.inbound.take_released()))
        if messages:
            self._writer.sendall(wire.frame(messages))

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._alarm.put(None)

    def _flush_late(self) -> None:
        while True:
            self._alarm.get()
            time.sleep(_LINGER_SECS)
            self._flush_due = False
            self.flush()

    def wait(self, ready: Callable[[], object]) -> None:
        """Returns once `ready()` is true. Only a message may make it so."""
        if self._outbox:
            self.flush()
        while not ready():
            if self._reading.acquire(False):
                try:
                    while not ready():
                        self._read(0)
                finally:
                    self._stop_reading()
            else:
                self._follow(ready)
        if self._followers and not self._reading.locked():
            self._wake_one()  # This thread may have been woken to read, and now will not.

    def poll(self) -> None:
        """Handles what has arrived, unless another thread is reading."""
        if self._reading.acquire(False):
            try:
                self._read(socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
            finally:
                self._stop_reading()

    def _read(self, flags: int) -> None:
        try:
            messages = self._frames.read(flags)
        except (EOFError, ConnectionError):
            os._exit(0)
        for message in messages:
            self.handlers[message[0]](*message[1:])
        if self._followers:
            for gate, ready in self._followers.copy().items():
                if ready():
                    self._wake(gate)

    def _stop_reading(self) -> None:
        self._reading.release()
        if self._followers:
            self._wake_one()

    def _follow(self, ready: Callable[[], object]) -> None:
        gate = threading.Lock()
        gate.acquire()
        self._followers[gate] = ready
        # Checked after registering, so that a reader who leaves now cannot miss this thread.
        if self._reading.locked() and not ready():
            gate.acquire()
        self._followers.pop(gate, None)

    def _wake(self, gate: Any) -> bool:
        if self._followers.pop(gate, None) is None:
            return False
        gate.release()
        return True

    def _wake_one(self) -> None:
        any(map(self._wake, self._followers.copy()))

    def watch(self, loop: AbstractEventLoop) -> None:
        """Makes an event loop read too, until a matching `unwatch`. Call both on that loop."""
        count = self._watching.get(loop, 0)
        if not count:
            for closed in [each for each in self._watching.copy() if each.is_closed()]:
                self._watching.pop(closed, None)
            loop.add_reader(self._reader.fileno(), self.poll)
        self._watching[loop] = count + 1

    def unwatch(self, loop: AbstractEventLoop) -> None:
        count = self._watching.pop(loop, 0) - 1
        if count > 0:
            self._watching[loop] = count
        elif not loop.is_closed():
            loop.remove_reader(self._reader.fileno())
