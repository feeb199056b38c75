"""The public API for backends that use a GPU. Importing it loads no CUDA library.

Every call makes the right GPU current by itself, and most can block, so keep them off the event
loop. A failure raises `CudaError`; one that ruins the context also fails the server's liveness.
"""

from tritoncore.devices.driver import CudaError, on_device
from tritoncore.devices.gpus import Gpu, inventory
from tritoncore.devices.memory import pinned_empty, release_idle_memory
from tritoncore.devices.streams import Event, Graph, Stream, check_device
from tritoncore.devices.tensor import CudaTensor

__all__ = [
    "CudaError",
    "CudaTensor",
    "Event",
    "Gpu",
    "Graph",
    "Stream",
    "check_device",
    "gpu_info",
    "on_device",
    "pinned_empty",
    "release_idle_memory",
]


def gpu_info(device_id: int) -> Gpu:
    """The name, UUID and compute capability of an instance's GPU."""
    return inventory().gpus[device_id]
