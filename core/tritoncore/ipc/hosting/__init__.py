"""The server's side of running a backend in host processes.

`HostedBackend` is a backend like any other to the repository. Its hooks have the real backend's
hooks entered in a host, so neither the repository nor the real backend knows of the other's place.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial

from tritoncore.backend import (
    API_VERSION,
    Allocator,
    Backend,
    BackendContext,
    Instance,
    InstanceContext,
    ModelContext,
    hookimpl,
)
from tritoncore.ipc.child import during_load, on_loop
from tritoncore.ipc.hosting.choice import default_process, module_to_import
from tritoncore.ipc.hosting.instance import HostedInstance
from tritoncore.ipc.hosting.model import HostedModel
from tritoncore.ipc.hosting.pool import HostPool
from tritoncore.plugins import Plugins
from tritoncore.settings import Settings


class HostedBackend:
    API_VERSION = API_VERSION

    def __init__(
        self, plugins: Plugins, name: str, given: Mapping[str, str], settings: Settings
    ) -> None:
        """`given` are the backend's `--backend-config` settings."""
        self._source = name, module_to_import(plugins, name)
        self._default_process = partial(default_process, plugins.load(name), given)
        self._settings = settings

    @hookimpl
    @contextmanager
    def tritoncore_backend(self, backend: BackendContext) -> Iterator[Backend]:
        pool = HostPool(backend, self._source, self._settings)
        try:
            yield on_loop(backend.services, pool.open())
        finally:
            on_loop(backend.services, pool.close())

    @hookimpl
    @contextmanager
    def tritoncore_model(self, model: ModelContext) -> Iterator[HostedModel]:
        own_by_default = self._default_process(model.config) == "own"
        hosted, services = HostedModel(model, own_by_default), model.backend.services
        try:
            on_loop(services, during_load(model, hosted.open, hosted.log_stacks))
            yield hosted
        finally:
            on_loop(services, hosted.close())

    @hookimpl
    def tritoncore_instance(
        self, instance: InstanceContext
    ) -> AbstractAsyncContextManager[Instance]:
        return HostedInstance(instance, instance.model.state).running()

    @hookimpl
    def tritoncore_batch_rule(self, model: ModelContext) -> None:
        """Called unless the model has a rule of its own. The backend's can only run in the host."""
        model.state.uses_backend_rule = True

    @hookimpl
    def tritoncore_allocator(self, model: ModelContext) -> Allocator:
        pool: HostPool = model.backend.state
        return pool.memory.allocate
