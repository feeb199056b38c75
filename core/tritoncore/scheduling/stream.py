"""Back-pressure between a decoupled model and the reader of one request."""

import asyncio
from collections import deque
from collections.abc import Callable
from threading import Condition, Lock
from time import monotonic_ns

from tritoncore.messages import Window


class ResponseStream:
    """Counts unread responses. Any thread may add one; only the loop takes them away."""

    def __init__(self, window: Window) -> None:
        self.unread: deque[tuple[int, Callable[[], None] | None]] = deque()
        self.reads = 0
        self.has_responded = self.has_failed = False
        self.stall_timer: asyncio.TimerHandle | None = None
        self._window = window
        self._nbytes = 0
        self._lock = Lock()
        self._room: Condition | None = None
        self._async_room: asyncio.Event | None = None
        self._open = True
        self._blocked = 0
        self._resumed_ns = 0

    def _is_full(self) -> bool:
        window = self._window
        return self._open and (len(self.unread) >= window.count or self._nbytes >= window.nbytes)

    @property
    def is_filling(self) -> bool:
        """Half full. A backend that counts the window itself may stop a little short of full."""
        window = self._window
        return 2 * len(self.unread) >= window.count or 2 * self._nbytes >= window.nbytes

    def last_blocked_ns(self) -> int:
        """When a sender was last waiting for the reader."""
        return monotonic_ns() if self._blocked else self._resumed_ns

    def add(self, nbytes: int, on_read: Callable[[], None] | None, wait: bool) -> bool:
        """Returns False if nobody will read the response."""
        with self._lock:
            while wait and self._is_full():
                self._room = self._room or Condition(self._lock)
                self._blocked += 1
                self._room.wait()
                self._blocked -= 1
                self._resumed_ns = monotonic_ns()
            if self._open:
                self.unread.append((nbytes, on_read))
                self._nbytes += nbytes
            return self._open

    async def wait_for_room(self) -> None:
        while self._is_full():
            self._async_room = self._async_room or asyncio.Event()
            self._async_room.clear()
            await self._async_room.wait()

    def mark_read(self) -> None:
        with self._lock:
            if not self.unread:
                return
            nbytes, on_read = self.unread.popleft()
            self._nbytes -= nbytes
            self._wake()
        self.reads += 1
        if on_read:
            on_read()

    def close(self) -> None:
        """Frees every sender, and takes no more responses."""
        with self._lock:
            self._open = False
            self._wake()
        if self.stall_timer:
            self.stall_timer.cancel()

    def discard(self) -> None:
        self.close()
        while self.unread:
            self.mark_read()

    def _wake(self) -> None:
        if self._room:
            self._room.notify_all()
        if self._async_room:
            self._async_room.set()
