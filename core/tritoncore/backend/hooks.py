"""The hook spec: TRITONBACKEND's three nested lifetimes, each as a context manager.

A backend is a module named by an entry point in the group `tritoncore.backends`. It sets
`API_VERSION` to the version that it was written for, and implements `tritoncore_instance`; the
other hooks are optional. The server leaves the contexts in reverse, also when a load fails.

It may set `MODEL_OPTIONS` to a dataclass whose fields are annotated with an `Option`. Each such
field is then a model parameter named `tritoncore.FIELD`, which `read_options` reads.

It may set `PROCESS` to where its models run unless a config says otherwise: "shared", "own" or,
by default, "server". One that starts a process for each instance by itself sets "workers".
It may also be a function that chooses from a `ModelConfig`.

A config whose `runtime` is a Python file goes to the Python backend, unless it is in `RUNTIMES`.
"""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, TypeAlias

import pluggy

from tritoncore.backend.batch import Batch
from tritoncore.backend.contexts import Backend, BackendContext, InstanceContext, ModelContext
from tritoncore.backend.request import Request
from tritoncore.tensors import Array

API_VERSION = 1

hookspec = pluggy.HookspecMarker("tritoncore")
hookimpl = pluggy.HookimplMarker("tritoncore")

BatchRule: TypeAlias = Callable[[Sequence[Request], Request], bool]
"""Given a batch that is not empty and the next request, says whether that request may join."""
BatchMeasure: TypeAlias = Callable[[Request], tuple[Hashable, int]]
"""Gives a key, which the requests of a batch must share, and the work in each of its rows."""
Allocator: TypeAlias = Callable[[int], Array]
"""Given a size, returns a writable array of that many bytes. It is called on the loop."""


class Instance(Protocol):
    """One copy of a model on one device.

    A plain `execute` runs on the instance's own thread, where the instance was opened. An
    `async def execute` runs on the server's loop and must never block; such an instance may have
    an attribute `max_concurrency` to be given that many batches at once.

    One that has `reads_device_tensors = False` would only copy them to the host, so an ensemble's
    earlier steps do that for it, a batch at a time.

    An exception fails each request of the batch that has not ended.
    """

    def execute(self, requests: Batch, /) -> Awaitable[None] | None: ...


class BackendHooks(Protocol):
    @hookspec(firstresult=True)
    def tritoncore_backend(self, backend: BackendContext) -> AbstractContextManager[Backend]:
        """Entered on a loading thread when a model first needs the backend, left at shutdown."""

    @hookspec(firstresult=True)
    def tritoncore_model(self, model: ModelContext) -> AbstractContextManager[Any]:
        """Entered on a loading thread for each version that is loaded.

        It may complete `model.config` in place. What it yields becomes `model.state`.
        """

    @hookspec(firstresult=True)
    def tritoncore_instance(
        self, instance: InstanceContext
    ) -> AbstractContextManager[Instance] | AbstractAsyncContextManager[Instance]:
        """Entered and left on the instance's own thread, which lives for all that time.

        An async context manager is entered and left on the loop instead, and needs no thread. Its
        instance has an `async def execute`.
        """

    @hookspec(firstresult=True)
    def tritoncore_check(self, model: ModelContext) -> None:
        """For `tritoncore check`: raises for faults that show without running the model."""

    @hookspec(firstresult=True)
    def tritoncore_batch_rule(self, model: ModelContext) -> BatchRule | None:
        """A further condition for the dynamic batcher. The rule must be quick and keep no state.

        A model's own `batchstrategy.py` may implement this hook too, and then comes first.
        """

    @hookspec(firstresult=True)
    def tritoncore_batch_measure(self, model: ModelContext) -> BatchMeasure | None:
        """For a model whose requests differ in ways that their shapes do not show, such as texts.

        The measure is called on the loop, once for each request. A model's own `batchstrategy.py`
        may implement this hook too, and then comes first. A backend in a host is not asked.
        """

    @hookspec(firstresult=True)
    def tritoncore_allocator(self, model: ModelContext) -> Allocator | None:
        """Memory for frontends to read this model's large requests into, to spare it a copy.

        An input that lies in such an array has the array as its `base`; any input may lie
        elsewhere. The memory is in use until the array is dropped, which may be after an unload.
        """
