"""One child process from the server's side, from its start to its end. For the loop only."""

import asyncio
import itertools
import logging
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from tritoncore.backend import ModelContext, Services
from tritoncore.errors import Code, ServingError
from tritoncore.ipc.calls import Calls
from tritoncore.ipc.codec import unpack_error
from tritoncore.ipc.executions import Executions, Owner
from tritoncore.ipc.input_memory import InputMemory
from tritoncore.ipc.link import Link
from tritoncore.ipc.portable import wire
from tritoncore.ipc.process import ChildProcess, Launch
from tritoncore.ipc.services import ChildServices

T = TypeVar("T")

_GRACE_SECS = 0.5
"""How long a child that is of no more use has to print its stacks, or to exit by itself."""


class ChildEndedError(ServingError):
    """The process ended before it had answered a command."""


class Child:
    def __init__(
        self, process: ChildProcess, memory: InputMemory, services: Services, logger: logging.Logger
    ) -> None:
        self.process = process
        self.pid = process.pid
        self.usable = True
        self.on_lost: set[Callable[[], None]] = set()
        """Each is called once, as soon as the child can take no more work."""
        self.on_end: Callable[[str, set[Owner]], None] = lambda fate, executing: None
        """Is told what became of it, and whose requests it took with it."""
        self._logger = logger
        self._loop = loop = services.loop
        self.ended: asyncio.Future[str] = loop.create_future()
        """What became of it, once its process is gone and all that it held has failed."""
        self._verdict = ""
        self._handles_signals = False
        self._numbers = itertools.count(1)
        self._outcomes: dict[int, asyncio.Future[Any]] = {}

        self.link = link = Link(process, memory, loop, self._on_broken_link)
        self.executions = Executions(link, loop)
        self.services = ChildServices(link, services, logger)
        self.services.offered["report_fatal"] = self.replace
        self.calls = Calls(link, services, self.executions.parents)
        link.handlers[wire.STARTED] = self._on_started
        link.handlers[wire.OUTCOME] = self._on_outcome
        link.handlers[wire.LOG] = lambda level, text: logger.log(level, "%s", text)
        process.on_exit(self._report_exit)

    @staticmethod
    async def start(
        launch: Launch, memory: InputMemory, services: Services, logger: logging.Logger
    ) -> "Child":
        """What the process prints goes to `logger`."""
        starting = asyncio.ensure_future(
            asyncio.to_thread(ChildProcess, launch, memory.descriptor, logger)
        )
        try:
            return Child(await asyncio.shield(starting), memory, services, logger)
        except asyncio.CancelledError:
            await Child(await starting, memory, services, logger).kill()
            raise

    async def command(self, name: str, *arguments: object) -> Any:
        """Runs a step of a model's life, and raises if that fails or the process ends."""
        if not self.ended.done():
            number = next(self._numbers)
            self._outcomes[number] = answer = self._loop.create_future()
            try:
                self.link.send((wire.COMMAND, number, name, arguments))
                outcome = await answer
            finally:
                del self._outcomes[number]
            if outcome:
                value, error = outcome
                if error:
                    raise unpack_error(error)
                return value
        words = " | ".join(self.process.last_words)
        raise ChildEndedError(
            f"the model's process {self.ended.result()} before {name} finished"
            + (f"; its last output: {words}" if words else "")
        )

    def _on_outcome(self, number: int, value: Any, error: Any) -> None:
        if (answer := self._outcomes.get(number)) and not answer.done():
            answer.set_result((value, error))

    def _on_started(self) -> None:
        self._handles_signals = True

    def log_stacks(self) -> None:
        """Has it print where each of its threads is, which works even while one holds the GIL."""
        if self._handles_signals:
            self.process.signal(signal.SIGUSR2)
            self.link.send((wire.SHOW_TASKS,))

    async def finalize(self, timeout_secs: float) -> None:
        """Gives it a chance to clean up. The process is gone when this returns."""
        try:
            if self.usable:
                # One that is still executing has outlasted the drain, and may never listen.
                async with asyncio.timeout(1 if self.executions.running else timeout_secs):
                    await self.command("finalize")
                    await asyncio.shield(self.ended)
        except TimeoutError:
            self._logger.warning("process %d did not finalize in time, so it is killed", self.pid)
        except ServingError as error:
            self._logger.error("finalize failed: %s", error.message)
        finally:
            await self.kill()

    async def kill(self) -> None:
        self._verdict = self._verdict or "was stopped, because the model is being unloaded"
        self.process.signal(signal.SIGKILL)
        await asyncio.shield(self.ended)
        self.services.close_metrics()

    def replace(self, because: str) -> None:
        """It gets no more work, and is killed in a moment."""
        if self.usable:
            self._verdict = f"was replaced, because {because}"
            self._lose()

    def _on_broken_link(self, error: Exception) -> None:
        if not isinstance(error, EOFError | ConnectionError):
            self._logger.error("process %d sent a bad message", self.pid, exc_info=error)
            self.replace(f"it sent a bad message ({error!r})")
        self.calls.cancel_all()
        self._lose()

    def _lose(self) -> None:
        if self.usable:
            self.usable = False
            self._loop.call_later(_GRACE_SECS, self.process.signal, signal.SIGKILL)
            while self.on_lost:
                self.on_lost.pop()()

    def _report_exit(self, status: str) -> None:
        """On the thread that waits for the process."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._on_exit, status)

    def _on_exit(self, status: str) -> None:
        self.link.close()
        self._lose()
        self.calls.cancel_all()
        fate = self._verdict or status
        self.on_end(fate, self.executions.fail_all(fate))
        self.ended.set_result(fate)
        for answer in self._outcomes.values():
            if not answer.done():
                answer.set_result(None)


def on_loop(services: Services, work: Coroutine[Any, Any, T]) -> T:
    """For a loading thread."""
    return asyncio.run_coroutine_threadsafe(work, services.loop).result()


async def during_load(
    model: ModelContext, work: Callable[[], Coroutine[Any, Any, T]], log_stack: Callable[[], None]
) -> T:
    """Awaits a child on behalf of the model's load. Ending that load cancels `work`."""
    loading = model.loading
    with loading.waiting_for_child(kill=lambda: task.cancel(), log_stack=log_stack):
        task = asyncio.create_task(work())
        try:
            return await task
        except asyncio.CancelledError:
            if loading.ended:
                raise ServingError("the load was ended", Code.CANCELLED) from None
            raise
