"""One worker process from the server's side, from its start to its end. For the loop only."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tritoncore.backend import Code, ModelContext, ServingError
from tritoncore_python.calls import Calls
from tritoncore_python.executions import Executions
from tritoncore_python.input_memory import InputMemory
from tritoncore_python.link import Link, unpack_error
from tritoncore_python.process import Launch, WorkerProcess
from tritoncore_python.services import WorkerServices
from tritoncore_worker import wire

_GRACE_SECS = 0.5
"""How long a worker that is of no more use has to print its stacks, or to exit by itself."""


class Worker:
    def __init__(
        self, launch: Launch, process: WorkerProcess, memory: InputMemory, model: ModelContext
    ) -> None:
        self.launch = launch
        self.pid = process.pid
        self.usable = True
        self.on_lost: Callable[[], None] = lambda: None
        """Called once, as soon as the worker can take no more work."""
        self._process = process
        self._model = model
        self._loop = loop = model.backend.services.loop
        self.ended: asyncio.Future[str] = loop.create_future()
        """What became of it, once its process is gone and all that it held has failed."""
        self._verdict = ""
        self._outcome: asyncio.Future[tuple[Any, Any]] | None = None

        self.link = link = Link(process, memory, loop, self._on_broken_link)
        limit = model.execute_timeout_secs
        self.executions = Executions(link, loop, limit, partial(self._give_up, "execute", limit))
        self.services = WorkerServices(link, model.backend.services, model.logger)
        self._calls = Calls(link, model.backend.services, self.executions.parents)
        link.handlers[wire.OUTCOME] = self._on_outcome
        link.handlers[wire.LOG] = lambda level, text: model.logger.log(level, "%s", text)
        process.on_exit(self._report_exit)

    @staticmethod
    async def start(launch: Launch, memory: InputMemory, model: ModelContext) -> "Worker":
        starting = asyncio.ensure_future(
            asyncio.to_thread(WorkerProcess, launch, memory.descriptor, model.logger)
        )
        try:
            return Worker(launch, await asyncio.shield(starting), memory, model)
        except asyncio.CancelledError:
            await Worker(launch, await starting, memory, model).kill()
            raise

    async def command(self, name: str, argument: object = None, timeout_secs: float = 0) -> Any:
        """Runs one of the model's life-cycle methods, and raises if that fails or kills it."""
        self._outcome = outcome = self._loop.create_future()
        self.link.send((wire.COMMAND, name, argument))
        either: list[asyncio.Future[Any]] = [outcome, self.ended]
        step = "auto_complete_config" if name == "complete" else name
        await asyncio.wait(
            either, timeout=timeout_secs or None, return_when=asyncio.FIRST_COMPLETED
        )
        if not (outcome.done() or self.ended.done()):
            self._give_up(step, timeout_secs)
            await asyncio.shield(self.ended)
            raise ServingError(
                f"{step} ran past its timeout of {timeout_secs:g} s "
                "(tritoncore.initialize_timeout_secs); the log shows where it was"
            )
        if not outcome.done():
            words = " | ".join(self._process.last_words)
            raise ServingError(
                f"the model's process {self.ended.result()} before {step} finished"
                + (f"; its last output: {words}" if words else "")
            )
        value, error = outcome.result()
        if error:
            raise unpack_error(error)
        return value

    def _on_outcome(self, value: Any, error: Any) -> None:
        if self._outcome and not self._outcome.done():
            self._outcome.set_result((value, error))

    async def finalize(self, timeout_secs: float) -> None:
        """Gives the model a chance to clean up. The process is gone when this returns."""
        try:
            if self.usable:
                # One that is still executing has outlasted the drain, and may never listen.
                async with asyncio.timeout(1 if self.executions.running else timeout_secs):
                    await self.command("finalize")
                    await asyncio.shield(self.ended)
        except TimeoutError:
            self._model.logger.warning("the model did not finalize in time, so it is killed")
        except ServingError as error:
            self._model.logger.error("finalize failed: %s", error.message)
        finally:
            await self.kill()

    async def kill(self) -> None:
        self._verdict = self._verdict or "was stopped, because the model is being unloaded"
        self._process.signal(signal.SIGKILL)
        await asyncio.shield(self.ended)
        self.services.close_metrics()

    def _give_up(self, step: str, limit: float) -> None:
        if not self.usable:
            return
        self._verdict = f"was replaced, because {step} ran past its timeout of {limit:g} s"
        self._model.logger.error(
            "%s has run past its timeout of %g s; its stack follows", step, limit
        )
        self._process.signal(signal.SIGUSR2)
        self.link.send((wire.SHOW_TASKS,))
        self._lose()

    def _on_broken_link(self, error: Exception) -> None:
        if not isinstance(error, EOFError | ConnectionError):
            self._model.logger.error("the model's process sent a bad message", exc_info=error)
            self._verdict = f"was replaced, because it sent a bad message ({error!r})"
        self._calls.cancel_all()
        self._lose()

    def _lose(self) -> None:
        if self.usable:
            self.usable = False
            self._loop.call_later(_GRACE_SECS, self._process.signal, signal.SIGKILL)
            self.on_lost()

    def _report_exit(self, status: str) -> None:
        """On the thread that waits for the process."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._on_exit, status)

    def _on_exit(self, status: str) -> None:
        self.link.close()
        self._lose()
        self._calls.cancel_all()
        fate = self._verdict or status
        message = f"the process of model '{self._model.name}' {fate}"
        self.executions.fail_all(ServingError(message, Code.INTERNAL))
        self.ended.set_result(fate)
