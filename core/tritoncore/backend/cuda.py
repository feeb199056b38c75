"""The public API for backends that use a GPU. Importing it loads no CUDA library.

Every call makes the right GPU current by itself, and most can block, so keep them off the event
loop. A failure raises `CudaError`; one that ruins the context also fails the server's liveness.
"""

from copy import deepcopy

from tritoncore.backend.contexts import Backend, ModelContext
from tritoncore.backend.pipeline import Pipeline
from tritoncore.backend.placement import place
from tritoncore.devices.driver import CudaError, on_device
from tritoncore.devices.gpus import Gpu, inventory
from tritoncore.devices.memory import pinned_empty, release_idle_memory
from tritoncore.devices.streams import Event, Graph, Stream, check_device
from tritoncore.devices.tensor import CudaTensor
from tritoncore.devices.trials import TORCH_TRIAL
from tritoncore.settings import Settings

__all__ = [
    "TORCH_TRIAL",
    "CudaError",
    "CudaTensor",
    "Event",
    "Gpu",
    "Graph",
    "Pipeline",
    "Stream",
    "check_device",
    "first_gpu",
    "gpu_info",
    "on_device",
    "pinned_empty",
    "release_idle_memory",
]


def gpu_info(device_id: int) -> Gpu:
    """The name, UUID and compute capability of an instance's GPU."""
    return inventory().gpus[device_id]


def first_gpu(model: ModelContext) -> Gpu:
    """Where a GPU-only backend's first instance will run; raises if the groups cannot be placed.

    For a `tritoncore_model` hook that needs a GPU to read its model, and must not touch another.
    """
    settings = Settings()
    if minimum := model.backend.config.get("min-compute-capability"):
        settings = Settings(min_supported_compute_capability=float(minimum))
    first, *_ = place(deepcopy(model.config), Backend(device_kinds=("GPU",)), settings)
    assert first.device_id is not None
    return gpu_info(first.device_id)
