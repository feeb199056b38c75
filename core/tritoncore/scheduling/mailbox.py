"""Carries calls from any thread to the loop, in order, with one wake-up for each burst."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any, TypeVarTuple

logger = logging.getLogger(__name__)
Arguments = TypeVarTuple("Arguments")


class Mailbox:
    """Make it on the loop's thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop_thread = get_ident()
        self._loop = loop
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._scheduled = False

    def post(self, callback: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        self._calls.append((callback, arguments))
        if self._scheduled:
            return
        self._scheduled = True
        if get_ident() == self.loop_thread:
            self._loop.call_soon(self._make_calls)
        else:
            # A model's own threads may outlive the loop.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._make_calls)

    def _make_calls(self) -> None:
        self._scheduled = False
        calls = self._calls
        # Only those already here, so that a quick producer cannot keep the loop from its sockets.
        for _ in range(len(calls)):
            callback, arguments = calls.popleft()
            try:
                callback(*arguments)
            except Exception:
                logger.exception("%r failed", callback)
