"""ONNX Runtime itself, and what it keeps once for the whole process."""

import functools
import os
from contextlib import suppress
from importlib import import_module, metadata

# The first event is sent during the import, too early for the library's own switch.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

__all__ = [
    "InvalidArgument",
    "advise_on_cuda",
    "global_pool",
    "ort",
    "preload_cuda",
    "preload_tensorrt",
]


class GlobalPool:
    """Once it has started, ONNX Runtime refuses every session that has threads of its own."""

    def __init__(self) -> None:
        self.sizes: tuple[int, int] | None = None

    def start(self, intra_op: int, inter_op: int) -> None:
        if self.sizes is None:
            ort.set_global_thread_pool_sizes(intra_op, inter_op)
            self.sizes = (intra_op, inter_op)


global_pool = GlobalPool()


@functools.cache
def preload_cuda() -> None:
    """Finds CUDA and cuDNN in NVIDIA's wheels. They are large, so only GPU instances ask."""
    ort.preload_dlls()


def preload_tensorrt() -> None:
    """TensorRT's wheel keeps its libraries off the library path, and loads them when imported."""
    with suppress(ImportError, OSError):
        import_module("tensorrt_libs")


def advise_on_cuda() -> str:
    """The likeliest repair for an install whose CUDA provider does not load."""
    gpu_wheel = '"onnxruntime-gpu[cuda,cudnn]"'
    if not _is_installed("onnxruntime"):
        return f"it needs an NVIDIA driver, and the libraries from: pip install {gpu_wheel}"
    problem = (
        "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other"
        if _is_installed("onnxruntime-gpu")
        else "the installed onnxruntime is the CPU build"
    )
    return f"{problem}; run: pip uninstall onnxruntime onnxruntime-gpu && pip install {gpu_wheel}"


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))
