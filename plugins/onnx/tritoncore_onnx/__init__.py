"""The `onnxruntime` backend: serves `model.onnx` on the CPU or an NVIDIA GPU.

The server imports this module too, to read `PROCESS`. Only the hooks import ONNX Runtime.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tritoncore.backend import (
    Backend,
    BackendContext,
    Instance,
    InstanceContext,
    ModelConfig,
    ModelContext,
    hookimpl,
)

API_VERSION = 1
GPU_TRIAL = "from tritoncore_onnx import trial; trial.run()"


def _usual_process(config: ModelConfig) -> str:
    """While ONNX Runtime captures a CUDA graph, the driver refuses other threads' allocations."""
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    has_graphs = any("cuda_graph" in key for each in accelerators for key in each.parameters)
    return "own" if has_graphs else "shared"


PROCESS = _usual_process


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
    from tritoncore_onnx.model import open_instance

    return open_instance(instance)
