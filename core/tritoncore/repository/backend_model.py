"""One version of a model as its backend holds it: the model's context, and its instances."""

import asyncio
import logging
import threading
from collections.abc import Coroutine, Iterable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeAlias, cast

from tritoncore.backend import InstanceContext, Services
from tritoncore.backend.fitting import InstanceLifetime, instance_lifetime
from tritoncore.backend.loading import Loading
from tritoncore.backend.placement import Placement, place
from tritoncore.config import apply_defaults
from tritoncore.config.schema import ModelInstanceGroup
from tritoncore.devices.heap import release_free_memory
from tritoncore.repository import folders, warmup
from tritoncore.repository.backends import Backends
from tritoncore.repository.initial_state import read_initial_state
from tritoncore.repository.progress import Progress
from tritoncore.repository.revision import Revision
from tritoncore.repository.services import LoadWaits, ModelServices
from tritoncore.repository.threads import finish_all, in_thread
from tritoncore.scheduling import InstanceRunner, Runtime, ServedModel, remove_instance

logger = logging.getLogger("tritoncore.repository")

STUCK_SECS = 0.5
"""A load replaces an instance that has run on for this long after all its callers left."""

Removal: TypeAlias = Coroutine[Any, Any, None]
"""Lets an instance finish its work, and closes it."""


class BackendModel:
    """Made on a loading thread, where it enters `tritoncore_model`, and then used on the loop."""

    def __init__(
        self,
        runtime: Runtime,
        backends: Backends,
        revision: Revision,
        number: int,
        waits: LoadWaits,
        progress: Progress,
    ) -> None:
        self._runtime = runtime
        self._backend = backend = backends.open(revision.config)
        self._services = ModelServices(backend.context.services, waits)
        self._runners: dict[str, tuple[Placement, InstanceRunner]] = {}
        self._stack = ExitStack()
        folder, settings = revision.folder, runtime.settings
        self._context = context = backend.model_context(
            revision.name, folder / str(number), revision.config, settings
        )
        context.backend = replace(backend.context, services=cast("Services", self._services))
        context.loading = progress
        # A missing GPU or label file is found before the slow part.
        place(deepcopy(context.config), backend.traits, settings)
        folders.read_labels(folder, context.config)
        try:
            if (lifetime := backend.hooks.tritoncore_model(model=context)) is not None:
                with revision.locating_errors():
                    context.state = self._stack.enter_context(lifetime)
            config = context.config
            apply_defaults(config, revision.name)
            revision.validate(config, complete=True)
            self._placements = place(config, backend.traits, settings)
            self._samples = warmup.read_samples(folder, config)
            rule, measure = backend.batching(context)
            self._parts: dict[str, Any] = {
                "labels": folders.read_labels(folder, config),
                "batch_rule": rule,
                "batch_measure": measure,
                "allocator": backend.hooks.tritoncore_allocator(model=context),
                "initial_state": read_initial_state(config, folder),
            }
        except BaseException:
            self._leave_model()
            raise

    def serve(self, namespace: str) -> ServedModel:
        name, version, config = self._context.name, self._context.version, self._context.config
        return ServedModel(self._runtime, name, version, config, namespace=namespace, **self._parts)

    async def close(self) -> None:
        try:
            await finish_all(runner.close() for _, runner in self._runners.values())
        except Exception:
            logger.exception("model '%s' failed to close", self._context.name)
        finally:
            await in_thread(self._leave_model)

    def _leave_model(self) -> None:
        try:
            self._stack.close()
        except BaseException:
            logger.exception("model '%s' failed to close", self._context.name)
        # The contexts are in reference cycles, and a model's memory must not wait for those.
        self._context.state, self._parts = None, {}
        release_free_memory()

    @property
    def has_stuck_instance(self) -> bool:
        return any(_is_stuck(runner) for _, runner in self._runners.values())

    async def regroup(
        self, served: ServedModel, groups: Iterable[ModelInstanceGroup], progress: Progress
    ) -> list[Removal]:
        """Opens the instances that are new, or stuck. If one fails, all stays as it was."""
        config = deepcopy(self._context.config)
        del config.instance_group[:]
        config.instance_group.extend(groups)
        placements = await in_thread(place, config, self._backend.traits, self._runtime.settings)
        kept = {
            new.name: self._runners[new.name]
            for new in placements
            if new.name in self._runners
            and _same_instance(self._runners[new.name][0], new)
            and not _is_stuck(self._runners[new.name][1])
        }

        before, previous = (self._context.config, self._placements), self._runners
        self._context.config, self._placements, self._runners = config, placements, dict(kept)
        try:
            await self.add_instances(served, progress)
        except Exception:
            added = [runner for name, (_, runner) in self._runners.items() if name not in kept]
            (self._context.config, self._placements), self._runners = before, previous
            await asyncio.gather(*(self._remove(served, runner) for runner in added))
            raise
        served.config = config
        return [
            self._remove(served, old) for name, (_, old) in previous.items() if name not in kept
        ]

    async def _remove(self, served: ServedModel, runner: InstanceRunner) -> None:
        timeout = 0 if _is_stuck(runner) else self._runtime.settings.model_drain_timeout_secs
        await remove_instance(served, runner, timeout)
        try:
            await runner.close()
        except Exception:
            logger.exception("an instance of model '%s' failed to close", served.name)
        await in_thread(release_free_memory)

    async def add_instances(self, served: ServedModel, progress: Progress) -> None:
        """Opens and warms those that are missing. None takes requests until all are ready."""
        missing = [each for each in self._placements if each.name not in self._runners]
        progress.refuse_if_ended()
        self._services.load_is_waiting, self._context.loading = True, progress
        try:
            await finish_all(self._open_instance(served, each, progress) for each in missing)
        finally:
            # An instance that restarts later is no part of this load.
            self._services.load_is_waiting, self._context.loading = False, Loading()
        progress.refuse_if_ended()
        for placement in missing:
            if not placement.group.passive:
                served.add_instance(self._runners[placement.name][1])

    async def _open_instance(
        self, served: ServedModel, placement: Placement, progress: Progress
    ) -> None:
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
            threads=max(1, self._backend.context.cpu_budget // len(self._placements)),
            health=runner,
        )

        threads: set[int] = set()

        def lifetime() -> InstanceLifetime:
            threads.add(threading.get_ident())
            progress.threads |= threads
            return instance_lifetime(self._backend.hooks, context)

        try:
            await runner.open(lifetime)
            self._runners[placement.name] = placement, runner
            if self._samples and not placement.group.passive:
                with progress.cancelling_task(runner.log_stack):
                    await warmup.run_samples(self._samples, served, runner)
        finally:
            progress.threads -= threads


def _is_stuck(runner: InstanceRunner) -> bool:
    return runner.abandoned_secs > STUCK_SECS


def _same_instance(old: Placement, new: Placement) -> bool:
    groups = deepcopy(old.group), deepcopy(new.group)
    for group in groups:
        group.ClearField("count")
        group.ClearField("gpus")
    return groups[0] == groups[1] and old.device_id == new.device_id
