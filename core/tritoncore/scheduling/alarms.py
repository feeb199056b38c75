"""Wake-ups at a deadline, finer than the loop's own timers, which round to a millisecond."""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable
from threading import Lock

from tritoncore.policies.policy import NEVER


class _TimerFd:
    """Linux's timerfd, which the standard library has only from Python 3.13."""

    _ABSOLUTE = 1

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        # PyDLL keeps the GIL: these calls take less time than handing it over.
        self._libc = ctypes.PyDLL(None, use_errno=True)
        self._fd = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self._loop = loop
        self._setting = (ctypes.c_long * 4)()  # struct itimerspec: an interval, then a time
        # Nothing reads the descriptor: `ring` always arms it again, which clears it.
        loop.add_reader(self._fd, ring)

    def arm(self, deadline_ns: int) -> None:
        # The time 0 disarms it.
        self._setting[2], self._setting[3] = divmod(deadline_ns % NEVER, 10**9)
        self._libc.timerfd_settime(self._fd, self._ABSOLUTE, self._setting, None)

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        os.close(self._fd)


class _LoopTimer:
    """The portable fallback."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        self._loop = loop
        self._ring = ring
        self._deadline_ns = NEVER
        self._handle: asyncio.TimerHandle | None = None

    def arm(self, deadline_ns: int) -> None:
        self._deadline_ns = deadline_ns
        self._loop.call_soon_threadsafe(self._reset)

    def _reset(self) -> None:
        if self._handle:
            self._handle.cancel()
        if self._deadline_ns != NEVER:
            delay = (self._deadline_ns - time.monotonic_ns()) / 1e9
            self._handle = self._loop.call_later(delay, self._ring)

    def close(self) -> None:
        self.arm(NEVER)


class Alarms:
    """Any thread may set an alarm. Callbacks run on the loop, and must bear being early."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._lock = Lock()
        self._deadlines: dict[Callable[[], None], int] = {}
        self._armed_ns = NEVER
        self._timer = (_TimerFd if sys.platform == "linux" else _LoopTimer)(loop, self._ring)

    def set(self, callback: Callable[[], None], deadline_ns: int) -> None:
        """Calls back no later than the deadline, on the `monotonic_ns` clock."""
        with self._lock:
            if deadline_ns < self._deadlines.get(callback, NEVER):
                self._deadlines[callback] = deadline_ns
                if deadline_ns < self._armed_ns:
                    self._armed_ns = deadline_ns
                    self._timer.arm(deadline_ns)

    def clear(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._deadlines.pop(callback, None)

    def close(self) -> None:
        with self._lock:
            self._armed_ns = 0  # No later deadline arms the closed timer.
            self._timer.close()

    def _ring(self) -> None:
        now = time.monotonic_ns()
        with self._lock:
            due = [callback for callback, at in self._deadlines.items() if at <= now]
            for callback in due:
                del self._deadlines[callback]
            self._armed_ns = min(self._deadlines.values(), default=NEVER)
            self._timer.arm(self._armed_ns)
        for callback in due:
            callback()
