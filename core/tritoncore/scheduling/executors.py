"""The two places where `execute` can run: the instance's own thread, or tasks on the loop."""

import asyncio
import inspect
import logging
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias

from tritoncore.backend.batch import Batch
from tritoncore.backend.fitting import InstanceLifetime
from tritoncore.backend.hooks import Instance
from tritoncore.errors import ServingError, as_serving_error
from tritoncore.scheduling.execution import Execution
from tritoncore.scheduling.mailbox import Mailbox

logger = logging.getLogger(__name__)

Enter: TypeAlias = Callable[[], InstanceLifetime]
Begin: TypeAlias = Callable[[Execution], Batch]
Conclude: TypeAlias = Callable[[Execution, BaseException | None], None]
"""Called once for each execution, with what it raised."""


class _ForLoop(NamedTuple):
    lifetime: AbstractAsyncContextManager[Instance]


class InstanceThread:
    """Every instance is opened and closed on a thread of its own. A plain `execute` runs there.

    If its hook gives an async context manager, the loop takes that over and the thread ends.
    """

    def __init__(self, name: str, begin: Begin, conclude: Conclude) -> None:
        self._name = name
        self._begin = begin
        self._conclude = conclude
        self._inbox: SimpleQueue[Execution | None] = SimpleQueue()
        self._closed: Future[None] = Future()
        self._ident = 0
        self._on_loop = AsyncExitStack()

    async def open(self, enter: Enter) -> Instance:
        opened: Future[Any] = Future()
        opened.set_running_or_notify_cancel()
        self._closed.set_running_or_notify_cancel()
        # A daemon, so that a stuck model cannot keep the process from exiting.
        threading.Thread(
            target=self._live, args=(enter, opened), name=f"instance {self._name}", daemon=True
        ).start()
        try:
            instance: Instance = await asyncio.wrap_future(opened)
            if isinstance(instance, _ForLoop):
                instance = await self._on_loop.enter_async_context(instance.lifetime)
                if not inspect.iscoroutinefunction(instance.execute):
                    await self._on_loop.aclose()
                    raise ServingError("an instance that opens on the loop needs an async execute")
            return instance
        except BaseException:
            self.stop()
            raise

    def start(self, execution: Execution) -> None:
        self._inbox.put(execution)

    def stop(self) -> None:
        self._inbox.put(None)

    async def wait_closed(self) -> None:
        await asyncio.wrap_future(self._closed)
        try:
            await self._on_loop.aclose()
        except Exception:
            logger.exception("Instance '%s' failed to close", self._name)

    def stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames().get(self._ident)))

    def _live(self, enter: Enter, opened: Future[Any]) -> None:
        self._ident = threading.get_ident()
        try:
            lifetime = enter()
            if not isinstance(lifetime, AbstractContextManager):
                opened.set_result(_ForLoop(lifetime))
                return
            with lifetime as instance:
                execute = instance.execute
                opened.set_result(instance)
                while (execution := self._inbox.get()) is not None:
                    try:
                        execute(self._begin(execution))
                    except BaseException as raised:
                        self._conclude(execution, raised)
                    else:
                        self._conclude(execution, None)
        except BaseException as error:
            if not opened.done():
                opened.set_exception(
                    error if isinstance(error, Exception) else as_serving_error(error)
                )
            else:
                logger.exception("Instance '%s' failed to close", self._name)
        finally:
            self._closed.set_result(None)


class LoopTasks:
    """Runs an `async def execute`, with a task for each execution. Tasks are kept for reuse."""

    def __init__(
        self, mailbox: Mailbox, execute: Callable[[Batch], Any], begin: Begin, conclude: Conclude
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._mailbox = mailbox
        self._execute = execute
        self._begin = begin
        self._conclude = conclude
        self._inbox: deque[Execution] = deque()
        self._tasks: list[asyncio.Task[None]] = []
        self._sleeping: list[asyncio.Future[None]] = []
        self._looking = 0
        """Tasks that are neither asleep nor executing, and so are about to look in the inbox."""

    def start(self, execution: Execution) -> None:
        self._inbox.append(execution)
        if threading.get_ident() == self._mailbox.loop_thread:
            self.wake_tasks()
        else:
            self._mailbox.post(self.wake_tasks)

    def wake_tasks(self, expected: int = 0) -> None:
        """Enough for the inbox, and for `expected` executions that may be there by next turn."""
        while self._looking < len(self._inbox) + expected:
            self._looking += 1
            if not self._sleeping:
                self._tasks.append(self._loop.create_task(self._work()))
            elif not (sleeper := self._sleeping.pop()).done():
                sleeper.set_result(None)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        # A cancelled task's traceback points back here, and a model must not wait for a collection.
        self._tasks.clear()
        while self._inbox:
            self._conclude(self._inbox.popleft(), ServingError("the model was unloaded"))

    async def _work(self) -> None:
        task = asyncio.current_task()
        while True:
            self._looking -= 1
            if not self._inbox:
                self._sleeping.append(sleeper := self._loop.create_future())
                await sleeper
                continue
            execution = self._inbox.popleft()
            try:
                await self._execute(self._begin(execution))
            except GeneratorExit:
                raise
            except BaseException as raised:
                # A backend may also raise CancelledError, for something that it was awaiting.
                if task and task.cancelling():
                    self._conclude(execution, ServingError("the model was unloaded"))
                    raise
                self._looking += 1
                self._conclude(execution, raised)
            else:
                self._looking += 1
                self._conclude(execution, None)
