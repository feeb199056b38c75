"""The `onnxruntime` backend: serves `model.onnx` on the CPU or an NVIDIA GPU.

The server imports this module too, to read `PROCESS`. Only the hooks import ONNX Runtime.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from tritoncore.backend import (
    Backend,
    BackendContext,
    Instance,
    InstanceContext,
    ModelContext,
    hookimpl,
)

API_VERSION = 1
PROCESS = "shared"
GPU_TRIAL = "from tritoncore_onnx import trial; trial.run()"


@hookimpl
@contextmanager
def tritoncore_backend(backend: BackendContext) -> Iterator[Backend]:
    from tritoncore_onnx.model import FILENAME
    from tritoncore_onnx.options import apply_backend_config

    yield Backend(
        state=apply_backend_config(backend),
        default_model_filename=FILENAME,
        device_kinds=("CPU", "GPU"),
        default_cpu_instances=2,
        accepts_device_tensors=True,
        gpu_trial=GPU_TRIAL,
    )


@hookimpl
@contextmanager
def tritoncore_model(model: ModelContext) -> Iterator[object]:
    from tritoncore_onnx.model import OnnxModel

    yield OnnxModel(model)


@hookimpl
def tritoncore_instance(instance: InstanceContext) -> AbstractContextManager[Instance]:
    from tritoncore_onnx.model import OnnxInstance

    return closing(OnnxInstance(instance))
