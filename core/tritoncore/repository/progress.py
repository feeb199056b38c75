"""A load from its request to its end: what it waits for, and how it is ended early. Loop only."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

from tritoncore.backend.loading import Loading
from tritoncore.errors import Code, ServingError
from tritoncore.repository.revision import Override
from tritoncore.repository.threads import in_thread
from tritoncore.sources import Fingerprint

logger = logging.getLogger("tritoncore.repository")

T = TypeVar("T")
Spawn: TypeAlias = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]

PATIENCE_SECS = 3.0
"""A load is not ended before it is this old, so that quick ones simply take their turns."""
LONG_SECS = 30.0
"""A load is logged when it has taken this long, and again each time that the age doubles."""


class LoadEnded(ServingError):
    """Not a fault of the model: something that came later has made its load pointless."""


class Progress(Loading):
    def __init__(self, name: str, override: Override | None, spawn: Spawn) -> None:
        super().__init__()
        self.override = override
        self.files: Fingerprint | None = None
        """None until they have been read."""
        self.threads: set[int] = set()
        """Those that work for it at the moment."""
        self._name = name
        self._spawn = spawn
        self._loop = asyncio.get_running_loop()
        self._began = time.monotonic()
        self._doing = "waiting for an earlier load or unload of it"
        self._reason: asyncio.Future[str] = self._loop.create_future()
        self._timers = [self._loop.call_later(LONG_SECS, self._report)]

    def close(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def end_soon(self, reason: str) -> None:
        if self._timers:  # Otherwise it is over.
            left = self._began + PATIENCE_SECS - time.monotonic()
            self._timers.append(self._loop.call_later(max(left, 0), self.end_now, reason))

    def end_now(self, reason: str) -> None:
        if not self.ended:
            self._reason.set_result(reason)
            self.end()

    def refuse_if_ended(self) -> None:
        if self.ended:
            raise LoadEnded(f"the load was ended, as {self._reason.result()}", Code.UNAVAILABLE)

    async def wait(
        self, doing: str, work: Awaitable[T], undo: Callable[[T], Awaitable[object]] | None = None
    ) -> T:
        """Raises as soon as the load is ended.

        A thread cannot be stopped, so the work then goes on alone, and `undo` gets its result.
        """

        async def run() -> T:
            return await work

        async def discard() -> None:
            with suppress(Exception):
                result = await task
                if undo:
                    await undo(result)

        self._doing = doing
        task: asyncio.Task[T] = self._spawn(run())
        either: list[asyncio.Future[Any]] = [task, self._reason]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.ended:
            self._spawn(discard())
            self.refuse_if_ended()
        return task.result()

    async def in_thread(self, function: Callable[..., T], *args: object) -> T:
        """On a thread whose stack is logged if the load is long."""

        def run() -> T:
            self.threads.add(thread := threading.get_ident())
            try:
                return function(*args)
            finally:
                self.threads.discard(thread)

        return await in_thread(run)

    @contextmanager
    def cancelling_task(self, log_stack: Callable[[], object]) -> Iterator[None]:
        """For work that a closing instance will stop. If the load is ended, the block raises."""
        task = asyncio.current_task()
        assert task is not None
        try:
            with self.waiting_for_child(kill=task.cancel, log_stack=log_stack):
                yield
        except asyncio.CancelledError:
            self.refuse_if_ended()
            raise

    def _report(self) -> None:
        age = time.monotonic() - self._began
        self._timers.append(self._loop.call_later(age, self._report))
        logger.warning(
            "model '%s' has been loading for %.0f s, and is %s", self._name, age, self._doing
        )
        if not self.log_stacks():
            frames = sys._current_frames()
            for thread in self.threads.copy() & frames.keys():
                stack = "".join(traceback.format_stack(frames[thread]))
                logger.warning("the load of model '%s' is at:\n%s", self._name, stack)
