"""What belongs to the process and not to a server: signals, the exit, limits and the collector."""

import asyncio
import atexit
import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NoReturn

from tritoncore.cli import stop_signals

# How long past its own deadline the engine has for failing the last requests and closing ports.
_GRACE_SECS = 1.5
_CLEAN_UP_SECS = 3
_OPEN_FILES = 65536

logger = logging.getLogger(__name__)


class Shutdown:
    """Turns the first signal to stop into `requested`, and sees that the process then ends.

    The handlers are Python's and not the loop's, and the deadline has a thread of its own, so both
    work while a backend blocks the loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, timeout: float) -> None:
        self.requested = asyncio.Event()
        self._loop = loop
        self._timeout = timeout
        self._signalled = False
        self._status = 0
        # Unlike a lock or a new thread, this queue is safe to use in a signal handler.
        self._deadlines: SimpleQueue[float] = SimpleQueue()
        threading.Thread(target=self._enforce, name="exit-deadline", daemon=True).start()
        for number in stop_signals():
            signal.signal(number, self._on_signal)

    def fail(self) -> None:
        """Starts the clock for a shutdown that an error caused."""
        self._status = 1
        self._allow(self._timeout + _GRACE_SECS)

    def exit(self) -> NoReturn:
        """Unlike `sys.exit`, does not wait for a thread that is stuck in a model."""
        self._allow(_CLEAN_UP_SECS)
        atexit._run_exitfuncs()
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(self._status)

    def _on_signal(self, number: int, _: object) -> None:
        if self._signalled:
            if number == signal.SIGHUP:
                return  # A terminal that closes sends it twice, and systemd adds it to SIGTERM.
            os._exit(128 + number)
        self._signalled = True
        self._allow(self._timeout + _GRACE_SECS)
        self._loop.call_soon_threadsafe(self.requested.set)

    def _allow(self, seconds: float) -> None:
        self._deadlines.put(time.monotonic() + seconds)

    def _enforce(self) -> None:
        deadline = self._deadlines.get()
        with suppress(Empty):
            while True:
                left = min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
                deadline = min(deadline, self._deadlines.get(timeout=left))
        logger.warning("exiting with work unfinished: the time for the shutdown has run out")
        logging.shutdown()
        os._exit(self._status)


def raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 is fewer connections than a busy server has."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def freeze_existing_objects() -> None:
    """Spares later collections everything that exists now. Such cycles are never freed."""
    gc.collect(1)
    gc.freeze()
    # Above what the requests in flight add up to, so that steady traffic starts no collection.
    gc.set_threshold(5000, 10, 10)
