"""One loaded copy of one version of a model: its backend contexts and its instances."""

import asyncio
import logging
import time
from contextlib import AbstractContextManager, ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from tritoncore.backend import Instance, InstanceContext, ModelContext, Services
from tritoncore.config import apply_defaults
from tritoncore.config.schema import ModelConfig
from tritoncore.devices.placement import Placement, place
from tritoncore.errors import ServingError, as_serving_error
from tritoncore.repository import layout, warmup
from tritoncore.repository.backends import Backends, OpenBackend
from tritoncore.repository.initial_state import read_initial_state
from tritoncore.repository.revision import Revision
from tritoncore.repository.services import ModelServices, WaitingFor
from tritoncore.repository.threads import finish_all, in_thread
from tritoncore.scheduling import (
    InstanceRunner,
    Runtime,
    ServedModel,
    drain,
    remove_instance,
    warm_up,
)
from tritoncore.settings import Settings

if TYPE_CHECKING:
    from tritoncore.repository.entry import Entry

logger = logging.getLogger("tritoncore.repository")


class LoadedVersion:
    """Used on the loop. Call `close` whether or not opening succeeded."""

    served: ServedModel

    def __init__(
        self, runtime: Runtime, settings: Settings, entry: "Entry", revision: Revision, number: int
    ) -> None:
        self.entry = entry
        self.number = number
        self.revision = revision.hold()
        self._runtime = runtime
        self._settings = settings
        self._asked = revision.config
        self._stack = ExitStack()
        self._runners: dict[str, tuple[Placement, InstanceRunner]] = {}
        self._draining: asyncio.Task[None] | None = None
        self._samples: list[warmup.Sample] = []
        self.is_initializing = True
        """Whether a load is waiting for the model's code."""

    async def open_ensemble(self, *, decoupled: bool) -> None:
        config = deepcopy(self._asked)
        if decoupled:
            config.model_transaction_policy.decoupled = True
        labels = await in_thread(layout.read_labels, self.revision.folder, config)
        self._serve(config, labels=labels)

    async def open(self, backends: Backends, waiting_for: WaitingFor) -> None:
        started = time.monotonic()
        placements, options = await in_thread(self._open_model, backends, waiting_for)
        self._serve(self._context.config, **options)
        await self._add_instances(placements)
        self.served.stats.load_duration_secs = time.monotonic() - started

    def can_become(self, revision: Revision) -> bool:
        """Whether it differs from `revision` in no more than `update` can change."""
        old, new = self.revision.files, revision.files
        return (
            self.served.ready
            and revision.store is self.revision.store
            and layout.files_of_version(old, self.number)
            == layout.files_of_version(new, self.number)
            and _fixed_part(self._asked) == _fixed_part(revision.config)
        )

    async def update(self, revision: Revision) -> list[InstanceRunner]:
        """Takes on new instance groups, and returns the instances to `remove`."""
        surplus = []
        if revision.config.instance_group != self._asked.instance_group:
            surplus = await self._regroup(revision)
        if revision.config.version_policy != self._asked.version_policy:
            config = deepcopy(self.served.config)
            config.version_policy.CopyFrom(revision.config.version_policy)
            self.served.config = config
        self._asked = revision.config
        return surplus

    async def remove(self, runner: InstanceRunner, timeout: float) -> None:
        await remove_instance(self.served, runner, timeout)
        try:
            await runner.close()
        except Exception:
            logger.exception("an instance of model '%s' failed to close", self.entry.name)

    def start_draining(self, timeout: float) -> None:
        self._draining = drain(self.served, timeout)

    @property
    def is_draining(self) -> bool:
        return self._draining is not None and not self._draining.done()

    def stop_draining(self) -> None:
        """Fails whatever it still holds, without waiting for the deadline."""
        if self._draining:
            self._draining.cancel()

    async def close(self) -> None:
        if self._draining:
            await asyncio.wait([self._draining])
        elif hasattr(self, "served"):
            await drain(self.served, 0)
        try:
            try:
                await finish_all(runner.close() for _, runner in self._runners.values())
            finally:
                await in_thread(self._stack.close)
        except Exception:
            logger.exception("model '%s' failed to close", self.entry.name)
        await self.revision.release()

    def _forget_state(self) -> None:
        """The contexts are in reference cycles, and a model's memory must not wait for those."""
        self._context.state = None

    def _serve(self, config: ModelConfig, **options: Any) -> None:
        name, namespace = self.entry.name, self.entry.namespace
        self.served = ServedModel(
            self._runtime, name, self.number, config, namespace=namespace, **options
        )

    def _open_model(
        self, backends: Backends, waiting_for: WaitingFor
    ) -> tuple[list[Placement], dict[str, Any]]:
        """On a loading thread."""
        revision, config = self.revision, deepcopy(self._asked)
        self._backend: OpenBackend = backends.open(config)
        if not config.default_model_filename:
            config.default_model_filename = self._backend.traits.default_model_filename
        services = ModelServices(self._backend.context.services, waiting_for)
        self._context = context = ModelContext(
            backend=replace(self._backend.context, services=cast("Services", services)),
            name=revision.name,
            version=self.number,
            directory=revision.folder / str(self.number),
            config=config,
            auto_complete=not self._settings.disable_auto_complete_config,
            default_max_batch_size=self._backend.default_max_batch_size,
            execute_timeout_secs=revision.options.execute_timeout_secs,
            logger=logging.getLogger("tritoncore.model." + revision.name),
        )
        # A missing GPU or label file is found before the slow part.
        place(deepcopy(config), self._backend.traits, self._settings)
        layout.read_labels(revision.folder, config)

        self._stack.callback(self._forget_state)
        if (lifetime := self._backend.hooks.tritoncore_model(model=context)) is not None:
            with revision.locating_errors():
                context.state = self._stack.enter_context(lifetime)
        config = context.config
        apply_defaults(config, revision.name)
        revision.validate(config, complete=True)
        placements = place(config, self._backend.traits, self._settings)
        self._samples = warmup.read_samples(revision.folder, config)
        return placements, {
            "labels": layout.read_labels(revision.folder, config),
            "batch_rule": self._backend.batch_rule(context),
            "allocator": self._backend.hooks.tritoncore_allocator(model=context),
            "initial_state": read_initial_state(config, revision.folder),
        }

    async def _regroup(self, revision: Revision) -> list[InstanceRunner]:
        before, config = self._context.config, deepcopy(self._context.config)
        del config.instance_group[:]
        config.instance_group.extend(revision.config.instance_group)
        placements = await in_thread(place, config, self._backend.traits, self._settings)
        kept = {
            new.name
            for new in placements
            if new.name in self._runners and _same_instance(self._runners[new.name][0], new)
        }
        surplus = [runner for name, (_, runner) in self._runners.items() if name not in kept]
        previous = self._runners
        self._runners = {name: previous[name] for name in kept}
        self._context.config = config
        try:
            await self._add_instances(placements)
        except Exception:
            added = [runner for name, (_, runner) in self._runners.items() if name not in kept]
            self._runners, self._context.config = previous, before
            timeout = self._settings.model_drain_timeout_secs
            await asyncio.gather(*(self.remove(runner, timeout) for runner in added))
            self.is_initializing = False
            raise
        self.served.config = config
        return surplus

    async def _add_instances(self, placements: list[Placement]) -> None:
        """Opens and warms those that are missing. None takes requests until all are ready."""
        threads = max(1, self._backend.context.cpu_budget // len(placements))
        missing = [each for each in placements if each.name not in self._runners]
        self.is_initializing = True
        await finish_all(self._open_instance(each, threads) for each in missing)
        self.is_initializing = False
        for placement in missing:
            if not placement.group.passive:
                self.served.add_instance(self._runners[placement.name][1])

    async def _open_instance(self, placement: Placement, threads: int) -> None:
        runner = InstanceRunner(
            self._runtime,
            placement.name,
            placement.group,
            device_id=placement.device_id,
            gpu_uuid=placement.gpu_uuid,
            accepts_device_tensors=self._backend.traits.accepts_device_tensors,
        )
        context = InstanceContext(
            model=self._context,
            name=placement.name,
            group=placement.group,
            kind=placement.kind,
            device_id=placement.device_id,
            gpu_uuid=placement.gpu_uuid,
            model_file=self._context.directory / placement.model_filename,
            threads=threads,
            health=runner,
        )

        def lifetime() -> AbstractContextManager[Instance]:
            manager = self._backend.hooks.tritoncore_instance(instance=context)
            if not isinstance(manager, AbstractContextManager):
                raise ServingError(
                    f"tritoncore_instance of the backend '{self._backend.context.name}' must "
                    "return a context manager; put @contextlib.contextmanager under @hookimpl"
                )
            return manager

        await runner.open(lifetime)
        self._runners[placement.name] = placement, runner
        if not placement.group.passive:
            await self._warm_up(runner)

    async def _warm_up(self, runner: InstanceRunner) -> None:
        for sample in self._samples:
            try:
                for _ in range(sample.count):
                    await warm_up(
                        self.served, runner, sample.requests(self.entry.name, self.number)
                    )
            except Exception as error:
                cause = as_serving_error(error)
                message = f"warm-up sample '{sample.name}' failed: {cause.message}"
                raise ServingError(message, cause.code) from error


def _fixed_part(config: ModelConfig) -> ModelConfig:
    config = deepcopy(config)
    config.ClearField("instance_group")
    config.ClearField("version_policy")
    return config


def _same_instance(old: Placement, new: Placement) -> bool:
    groups = deepcopy(old.group), deepcopy(new.group)
    for group in groups:
        group.ClearField("count")
        group.ClearField("gpus")
    return groups[0] == groups[1] and old.device_id == new.device_id
