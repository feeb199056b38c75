"""The tasks that load and unload models, and the limit on how many load at once. Loop only."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from tritoncore.errors import shutting_down
from tritoncore.repository.entry import Entry
from tritoncore.repository.progress import Progress
from tritoncore.repository.revision import Override

T = TypeVar("T")


class LoadTasks:
    def __init__(self, slots: int) -> None:
        self._slots = asyncio.Semaphore(max(1, slots))
        self.stopping = False
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def operate(self, entry: Entry, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        """For work under the entry's lock. It goes on if the result is cancelled or ignored."""
        task = self.spawn(work)
        entry.operations.add(task)
        task.add_done_callback(entry.operations.discard)
        result = asyncio.shield(task)
        # Failures are logged and kept on the entry, so nobody has to collect them.
        for future in (task, result):
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return result

    @contextmanager
    def progress(self, entry: Entry, override: Override | None) -> Iterator[Progress]:
        """A load's place among its entry's."""
        progress = Progress(entry.name, override, self.spawn)
        entry.loads.append(progress)
        try:
            yield progress
        finally:
            entry.loads.remove(progress)
            progress.close()

    @asynccontextmanager
    async def slot(self, progress: Progress) -> AsyncIterator[None]:
        async def release(_: object = None) -> None:
            self._slots.release()

        doing = "waiting for other models' loads to end (--model-load-thread-count)"
        await progress.wait(doing, self._slots.acquire(), release)
        try:
            yield
        finally:
            await release()

    @contextmanager
    def extra_slot(self) -> Iterator[None]:
        """Lets one more load run, for as long as a running one may be waiting for another."""
        self._slots.release()
        try:
            yield
        finally:
            self.spawn(self._slots.acquire())

    def refuse_if_stopping(self) -> None:
        if self.stopping:
            raise shutting_down()

    async def finish(self, timeout: float) -> bool:
        """Cancels what still runs after `timeout`, and says whether all had ended by then."""
        deadline = asyncio.get_running_loop().time() + timeout
        while self._running and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait(self._running, timeout=left)
        for task in self._running:
            task.cancel()
        return not self._running
