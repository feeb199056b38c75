"""The TensorRT backend, for TensorRT 10 and 11. It has not yet been run on a real GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from tritoncore.backend import (
    Backend,
    BackendContext,
    Instance,
    InstanceContext,
    ModelContext,
    hookimpl,
)
from tritoncore.backend.cuda import on_device, release_idle_memory
from tritoncore_tensorrt.instance import PlanInstance
from tritoncore_tensorrt.library import Library
from tritoncore_tensorrt.model import PLAN_FILENAME, Model

API_VERSION = 1
PROCESS = "shared"


@hookimpl
@contextmanager
def tritoncore_backend(backend: BackendContext) -> Iterator[Backend]:
    yield Backend(
        state=Library(backend),
        default_model_filename=PLAN_FILENAME,
        device_kinds=("GPU",),
        accepts_device_tensors=True,
    )


@hookimpl
@contextmanager
def tritoncore_model(model: ModelContext) -> Iterator[Model]:
    with closing(Model(model)) as state:
        state.complete_config()
        yield state


@hookimpl
@contextmanager
def tritoncore_instance(instance: InstanceContext) -> Iterator[Instance]:
    assert instance.device_id is not None
    with ExitStack() as stack:
        stack.callback(release_idle_memory)
        # TensorRT works on whichever GPU is current, from loading to teardown.
        stack.enter_context(on_device(instance.device_id))
        engine = stack.enter_context(instance.model.state.engine_for(instance))
        opened = stack.enter_context(closing(PlanInstance(instance, engine)))
        opened.open()
        yield opened.pipeline.serve(opened.execute)
