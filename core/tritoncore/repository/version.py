"""One loaded copy of one version of a model, from its opening to its close. Loop only."""

import asyncio
import time
from copy import deepcopy

from tritoncore.config.options import TRAFFIC
from tritoncore.config.schema import ModelConfig
from tritoncore.repository import folders, warmup
from tritoncore.repository.backend_model import BackendModel, Removal
from tritoncore.repository.backends import Backends
from tritoncore.repository.changes import touches_version
from tritoncore.repository.progress import Progress
from tritoncore.repository.revision import Revision
from tritoncore.repository.services import LoadWaits
from tritoncore.repository.threads import in_thread
from tritoncore.scheduling import Runtime, ServedModel, drain


class LoadedVersion:
    def __init__(self, served: ServedModel, revision: Revision, model: BackendModel | None) -> None:
        """An ensemble has no `model`."""
        self.served = served
        self.number = int(served.version)
        self.revision = revision.hold()
        self._model = model
        self._asked = revision.config
        self._is_regrouping = False
        self._draining: asyncio.Task[None] | None = None

    def can_become(self, revision: Revision) -> bool:
        """Whether it differs from `revision` only in instances, versions and their shares."""
        return (
            self.served.ready
            and not self._is_regrouping
            and revision.store is self.revision.store
            and not touches_version(self.revision.files, revision.files, self.number)
            and _fixed_part(self._asked) == _fixed_part(revision.config)
        )

    def needs_instances(self, revision: Revision) -> bool:
        return self._model is not None and (
            revision.config.instance_group != self._asked.instance_group
            or self._model.has_stuck_instance
        )

    async def regroup(self, revision: Revision, progress: Progress) -> list[Removal]:
        """Takes on its instance groups. The caller runs the removals of surplus instances."""
        assert self._model is not None
        # If the load is ended this goes on alone, and the next load cannot build on this copy.
        self._is_regrouping = True
        try:
            groups = revision.config.instance_group
            removals = await self._model.regroup(self.served, groups, progress)
        finally:
            self._is_regrouping = False
        self._asked = revision.config
        return removals

    def take_policy(self, revision: Revision) -> None:
        """Its config shows the revision's choice of versions, and their shares."""
        config = deepcopy(self.served.config)
        config.version_policy.CopyFrom(revision.config.version_policy)
        config.parameters.pop(TRAFFIC, None)
        if TRAFFIC in revision.config.parameters:
            config.parameters[TRAFFIC].CopyFrom(revision.config.parameters[TRAFFIC])
        if config != self.served.config:
            self.served.config = config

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
        await asyncio.wait([self._draining or drain(self.served, 0)])
        if self._model:
            await self._model.close()
        await self.revision.release()


async def open_ensemble(
    runtime: Runtime, namespace: str, revision: Revision, number: int, decoupled: bool
) -> LoadedVersion:
    config = deepcopy(revision.config)
    if decoupled:
        config.model_transaction_policy.decoupled = True
    labels = await in_thread(folders.read_labels, revision.folder, config)
    samples = await in_thread(warmup.read_samples, revision.folder, config)
    served = ServedModel(runtime, revision.name, number, config, namespace=namespace, labels=labels)
    try:
        await warmup.run_samples(samples, served, None)
    except BaseException:
        served.close()
        raise
    return LoadedVersion(served, revision, None)


async def open_model(
    runtime: Runtime,
    namespace: str,
    revision: Revision,
    number: int,
    backends: Backends,
    waits: LoadWaits,
    progress: Progress,
) -> LoadedVersion:
    """Returns it with its instances warmed, or raises with everything closed again."""
    started = time.monotonic()
    model = await progress.in_thread(
        BackendModel, runtime, backends, revision, number, waits, progress
    )
    copy = None
    try:
        copy = LoadedVersion(model.serve(namespace), revision, model)
        await model.add_instances(copy.served, progress)
    except Exception:
        await (copy or model).close()
        raise
    copy.served.stats.load_duration_secs = time.monotonic() - started
    return copy


def _fixed_part(config: ModelConfig) -> ModelConfig:
    config = deepcopy(config)
    config.ClearField("instance_group")
    config.ClearField("version_policy")
    config.parameters.pop(TRAFFIC, None)
    return config
