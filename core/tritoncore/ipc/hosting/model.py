"""One copy of a hosted model, and which host it is in for each of its devices."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from copy import deepcopy
from typing import Any, TypeVar

from tritoncore.backend import InstanceContext, ModelConfig, ModelContext
from tritoncore.backend.placement import place
from tritoncore.config.options import ModelOptions
from tritoncore.config.problems import ConfigError, Problem, Severity
from tritoncore.devices.gpus import inventory
from tritoncore.errors import ServingError
from tritoncore.ipc.child import Child, ChildEndedError
from tritoncore.ipc.hosting.host import CLOSE_SECS, succeeded
from tritoncore.ipc.hosting.pool import HostPool

T = TypeVar("T")


class Tenancy:
    """The model's stay in one host, for as long as it has users. Its number names it there."""

    def __init__(self, model: "HostedModel", key: Hashable, config: ModelConfig) -> None:
        self.key = key
        self.number = next(model.pool.numbers)
        self.host = model.pool.join(key, self.number, model)
        self.users = 0
        self.was_interrupted = False
        """A load was given up here, and may still be going on."""
        self.opened = asyncio.create_task(self._open(model, config))

    async def _open(self, model: "HostedModel", config: ModelConfig) -> Child:
        child = await self.host.ready()
        await model.enter(child, self.number, config)
        return child


class HostedModel:
    """Made on a loading thread, and then used on the loop."""

    def __init__(self, context: ModelContext, own_by_default: bool) -> None:
        self.context = context
        self.name = context.name
        self.services = context.backend.services
        self.pool: HostPool = context.backend.state
        self.options = options = ModelOptions.read(context.config, self.pool.settings)
        self.uses_backend_rule = False
        self.has_own_process = bool(options.memory_limit_bytes) or (
            options.process == "own" if options.process else own_by_default
        )
        self._given = deepcopy(context.config)
        self._completed: tuple[ModelConfig, str] | None = None
        """The config as the backend first completed it, and the state of the files then."""
        self._tenancies: dict[Hashable, Tenancy] = {}
        self._first: Tenancy | None = None
        """Where the config was completed. It is held until an instance holds it."""
        self._first_device = None
        if inventory().gpus:
            first, *_ = place(deepcopy(self._given), self.pool.traits, self.pool.settings)
            self._first_device = first.device_id

    async def open(self) -> None:
        async def keep(tenancy: Tenancy, child: Child) -> Tenancy:
            return tenancy

        self._first = await self._in_host(self._first_device, lambda: self._given, keep)
        assert self._completed
        self.context.config.CopyFrom(self._completed[0])

    async def close(self) -> None:
        first, self._first = self._first, None
        if first:
            await self.release(first)

    async def add_instance(
        self, instance: InstanceContext, work: Callable[[Tenancy, Child], Awaitable[T]]
    ) -> T:
        """Runs `work` in the instance's host. If that succeeds, the caller owes a `release`."""

        def config() -> ModelConfig:
            # So that the backend, in reading the model, touches no other GPU.
            narrowed = deepcopy(self._given)
            del narrowed.instance_group[:]
            narrowed.instance_group.append(instance.group)
            if instance.device_id is not None:
                narrowed.instance_group[0].gpus[:] = [instance.device_id]
            return narrowed

        result = await self._in_host(instance.device_id, config, work)
        if (first := self._first) and (first.users > 1 or not first.host.usable):
            self._first = None
            self.release_soon(first)
        return result

    async def _in_host(
        self,
        device: int | None,
        config: Callable[[], ModelConfig],
        work: Callable[[Tenancy, Child], Awaitable[T]],
    ) -> T:
        while True:
            key = self if self.has_own_process else device
            tenancy = self._tenancies.get(key)
            if not (tenancy and tenancy.host.usable):
                tenancy = self._tenancies[key] = Tenancy(self, key, config())
            tenancy.users += 1
            try:
                return await work(tenancy, await asyncio.shield(tenancy.opened))
            except BaseException as error:
                tenancy.was_interrupted |= isinstance(error, asyncio.CancelledError)
                await self.release(tenancy)
                if key is self or not isinstance(error, ChildEndedError):
                    raise
            # This load may or may not be what ended the host. Alone, it will show.
            self.isolate()

    async def enter(self, child: Child, number: int, config: ModelConfig) -> None:
        """Enters `tritoncore_model` in a host."""
        context = self.context
        if context.memory_limit_bytes:
            child.process.limit_memory(context.memory_limit_bytes)
        fields: dict[str, Any] = {
            name: getattr(context, name)
            for name in (
                *("name", "version", "auto_complete", "default_max_batch_size"),
                *("execute_timeout_secs", "memory_limit_bytes"),
            )
        }
        completed, files, problems = await child.command(
            "tritoncore_model", number, str(context.directory), config.SerializeToString(), fields
        )
        if problems:
            raise ConfigError(
                Problem(Severity(severity), message, fix, field=field)
                for severity, message, fix, field in problems
            )
        self._compare(ModelConfig.FromString(completed), files)

    def _compare(self, config: ModelConfig, files: str) -> None:
        self._completed = self._completed or (config, files)
        first, first_files = self._completed
        if files == first_files:
            return
        if (config.input, config.output) != (first.input, first.output):
            raise ServingError("its files have changed, and with them its tensors; load it again")
        self.context.logger.warning("its files have changed since its load, and are read anew")

    async def release(self, tenancy: Tenancy) -> None:
        await asyncio.shield(self.release_soon(tenancy))

    def release_soon(self, tenancy: Tenancy) -> Awaitable[None]:
        tenancy.users -= 1
        if not tenancy.users and self._tenancies.get(tenancy.key) is tenancy:
            del self._tenancies[tenancy.key]
        return self.pool.spawn(asyncio.sleep(0) if tenancy.users else self._leave(tenancy))

    async def _leave(self, tenancy: Tenancy) -> None:
        gently = tenancy.opened.done() and not tenancy.was_interrupted
        tenancy.opened.cancel()
        await asyncio.wait([tenancy.opened])
        wait_secs = CLOSE_SECS if gently and succeeded(tenancy.opened) else 0
        await tenancy.host.leave("leave_model", tenancy.number, wait_secs)
        await self.pool.leave(tenancy.key, tenancy.number, tenancy.host, gently=gently)

    def isolate(self) -> None:
        if not self.has_own_process:
            self.has_own_process = True
            self.context.logger.warning("it may have ended its host, so it gets one of its own")

    def log_stacks(self) -> None:
        for tenancy in self._tenancies.values():
            tenancy.host.log_stacks()
