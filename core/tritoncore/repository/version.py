"""One loaded copy of one version of a model, from its opening to its close. Loop only."""

import asyncio
import time
from copy import deepcopy

from tritoncore.config.schema import ModelConfig
from tritoncore.repository import folders
from tritoncore.repository.backend_model import BackendModel, Removal
from tritoncore.repository.backends import Backends
from tritoncore.repository.revision import Revision
from tritoncore.repository.services import WaitingFor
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
        self._draining: asyncio.Task[None] | None = None

    def can_become(self, revision: Revision) -> bool:
        """Whether it differs from `revision` in no more than `update` can change."""
        old, new = self.revision.files, revision.files
        return (
            self.served.ready
            and revision.store is self.revision.store
            and folders.files_of_version(old, self.number)
            == folders.files_of_version(new, self.number)
            and _fixed_part(self._asked) == _fixed_part(revision.config)
        )

    async def update(self, revision: Revision) -> list[Removal]:
        """Takes on new instance groups. The caller runs the removals of surplus instances."""
        removals = []
        if self._model and revision.config.instance_group != self._asked.instance_group:
            removals = await self._model.regroup(self.served, revision.config.instance_group)
        if revision.config.version_policy != self._asked.version_policy:
            config = deepcopy(self.served.config)
            config.version_policy.CopyFrom(revision.config.version_policy)
            self.served.config = config
        self._asked = revision.config
        return removals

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
    served = ServedModel(runtime, revision.name, number, config, namespace=namespace, labels=labels)
    return LoadedVersion(served, revision, None)


async def open_model(
    runtime: Runtime,
    namespace: str,
    revision: Revision,
    number: int,
    backends: Backends,
    waiting_for: WaitingFor,
) -> LoadedVersion:
    """Returns it with its instances warmed, or raises with everything closed again."""
    started = time.monotonic()
    model = await in_thread(BackendModel, runtime, backends, revision, number, waiting_for)
    copy = None
    try:
        copy = LoadedVersion(model.serve(namespace), revision, model)
        await model.add_instances(copy.served)
    except Exception:
        await (copy or model).close()
        raise
    copy.served.stats.load_duration_secs = time.monotonic() - started
    return copy


def _fixed_part(config: ModelConfig) -> ModelConfig:
    config = deepcopy(config)
    config.ClearField("instance_group")
    config.ClearField("version_policy")
    return config
