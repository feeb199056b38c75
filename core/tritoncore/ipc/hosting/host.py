"""One host process from the server's side. For the loop only."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from tritoncore.backend import BackendContext, InstanceHealth, Services
from tritoncore.errors import ServingError
from tritoncore.ipc.child import Child
from tritoncore.ipc.executions import Owner
from tritoncore.ipc.input_memory import InputMemory
from tritoncore.ipc.portable import wire
from tritoncore.ipc.process import Launch

CLOSE_SECS = 30
"""How long the server waits for a host to leave one of a backend's hooks."""
_ANSWER_SECS = 1
_MOST_NAMES = 20


class Tenant(Protocol):
    """A copy of a model."""

    name: str
    services: Services

    def isolate(self) -> None: ...


class Host:
    """Making one starts its process, and enters `tritoncore_backend` there."""

    def __init__(self, backend: BackendContext, launch: Launch, memory: InputMemory) -> None:
        self.child: Child | None = None
        self.tenants: dict[int, Tenant] = {}
        self.instances: dict[int, tuple[Owner, InstanceHealth, Tenant]] = {}
        self.opened = asyncio.create_task(self._open(launch, memory))
        """Gives the fields of the `Backend`, less its state."""
        self._backend = backend
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def usable(self) -> bool:
        has_failed = self.opened.done() and not succeeded(self.opened)
        return not has_failed and (self.child is None or self.child.usable)

    async def _open(self, launch: Launch, memory: InputMemory) -> Any:
        backend = self._backend
        self.child = child = await Child.start(launch, memory, backend.services, backend.logger)
        child.on_end = self._on_end
        child.executions.report_each_read = True
        child.calls.services_of = self._services_of
        child.link.handlers[wire.LOG] = self._log
        child.link.handlers[wire.HEALTH] = self._on_health
        child.services.offered |= {
            "load_model": lambda model, *what: self._services_of(model).load_model(*what),
            "unload_model": lambda model, *what: self._services_of(model).unload_model(*what),
        }
        return await child.command("tritoncore_backend", dict(backend.config))

    async def ready(self) -> Child:
        await asyncio.shield(self.opened)
        assert self.child
        return self.child

    async def close(self, *, gently: bool) -> None:
        self.opened.cancel()
        await asyncio.wait([self.opened])
        if child := self.child:
            child.on_end = lambda *_: None
            await (
                child.finalize(CLOSE_SECS) if gently and succeeded(self.opened) else child.kill()
            )

    async def leave(self, command: str, number: int, wait_secs: float) -> None:
        """Has it leave a model's or an instance's hook, now or once that is possible."""
        if not (self.child and self.child.usable):
            return
        if not wait_secs:
            self.child.link.send((wire.COMMAND, 0, command, (number,)))
            return
        try:
            async with asyncio.timeout(wait_secs):
                await self.child.command(command, number)
        except TimeoutError:
            self._backend.logger.warning("%s is still busy, and is left behind", self._describe())
        except ServingError:
            pass  # Its end has been logged.

    def log_stacks(self) -> None:
        if self.child:
            self._tasks.add(task := asyncio.create_task(self._log_stacks(self.child)))
            task.add_done_callback(self._tasks.discard)

    async def _log_stacks(self, child: Child) -> None:
        try:
            with suppress(ServingError):
                async with asyncio.timeout(_ANSWER_SECS):
                    stacks = await child.command("stacks")
                self._backend.logger.warning("%s is busy at:\n%s", self._describe(), stacks)
        except TimeoutError:  # Something holds the GIL.
            child.log_stacks()

    def _services_of(self, model: int) -> Services:
        return self.tenants[model].services if model in self.tenants else self._backend.services

    def _log(self, level: int, text: str, name: str, file: str, line: int) -> None:
        logger = logging.getLogger(name)
        if logger.isEnabledFor(level):
            record = logger.makeRecord(name, level, file, line, "%s", (text,), None)
            record.process = self.child.pid if self.child else None
            logger.handle(record)

    def _on_health(self, instance: int, method: str, arguments: tuple[Any, ...]) -> None:
        if instance in self.instances and self.usable:
            report: Callable[..., None] = getattr(self.instances[instance][1], method)
            report(*arguments)

    def _on_end(self, fate: str, executing: set[Owner]) -> None:
        message = f"{self._describe()} {fate}"
        if executing:
            message += f" while executing {_listed({owner.model_name for owner in executing})}"
        if self.tenants:
            message += f"; it held {_listed({tenant.name for tenant in self.tenants.values()})}"
        self._backend.logger.error("%s", message)
        for owner, _, tenant in self.instances.values():
            if owner in executing:
                tenant.isolate()

    def _describe(self) -> str:
        assert self.child
        return f"host process {self.child.pid} of the backend '{self._backend.name}'"


def succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def _listed(names: set[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in sorted(names)[:_MOST_NAMES])
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"the model{'s' * (len(names) > 1)} {shown}{more}"
