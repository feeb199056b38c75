"""The Python backend: runs each instance of a `model.py` in a process of its own."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, closing, contextmanager

from tritoncore.backend import (
    Allocator,
    Backend,
    BackendContext,
    Instance,
    InstanceContext,
    ModelContext,
    hookimpl,
)
from tritoncore_python.environments import Environments
from tritoncore_python.instance import PythonInstance
from tritoncore_python.model import PythonModel, SharedState
from tritoncore_python.options import BackendOptions, ModelOptions

API_VERSION = 1
MODEL_OPTIONS = ModelOptions
PROCESS = "workers"


@hookimpl
@contextmanager
def tritoncore_backend(backend: BackendContext) -> Iterator[Backend]:
    options = BackendOptions.read(backend)
    with closing(Environments()) as environments:
        yield Backend(
            state=SharedState(options, environments),
            default_model_filename="model.py" if backend.name == "python" else "",
            device_kinds=("CPU", "GPU", "MODEL"),
            accepts_device_tensors=True,
        )


@hookimpl
@contextmanager
def tritoncore_model(model: ModelContext) -> Iterator[PythonModel]:
    with closing(PythonModel(model)) as python_model:
        if model.auto_complete:
            python_model.complete_config()
        yield python_model


@hookimpl
def tritoncore_allocator(model: ModelContext) -> Allocator | None:
    # A model may write to its inputs, and each iteration has to see them as they came.
    if model.config.sequence_batching.iterative_sequence:
        return None
    python_model: PythonModel = model.state
    return python_model.input_memory.allocate


@hookimpl
def tritoncore_instance(instance: InstanceContext) -> AbstractAsyncContextManager[Instance]:
    return PythonInstance(instance, instance.model.state).running()
