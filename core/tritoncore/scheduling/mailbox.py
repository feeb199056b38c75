"""Carries calls from any thread to the loop, in order, with one wake-up for each burst."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Mailbox:
    """Make it on the loop's thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop_thread = get_ident()
        self._loop = loop
        self._letters: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._scheduled = False

    def post(self, callback: Callable[[T], object], argument: T) -> None:
        self._letters.append((callback, argument))
        if self._scheduled:
            return
        self._scheduled = True
        if get_ident() == self.loop_thread:
            self._loop.call_soon(self._deliver)
        else:
            # A model's own threads may outlive the loop.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._scheduled = False
        letters = self._letters
        # Only those already here, so that a quick producer cannot keep the loop from its sockets.
        for _ in range(len(letters)):
            callback, argument = letters.popleft()
            try:
                callback(argument)
            except Exception:
                logger.exception("%r failed", callback)
