"""Between the server's tensors and torch's.

Everything is copied once each way. So a model may write to its inputs, which others may share, and
may return its own buffers, which it will write to again.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from tritoncore.backend import CONFIG_DTYPES, DTYPES, Array, ServingError, Tensor, on_host
from tritoncore.backend.cuda import CudaTensor, check_device
from tritoncore_pytorch.options import invalid

_BF16 = DTYPES["BF16"]
_NUMBERS = {number: dtype for number, dtype in CONFIG_DTYPES.items() if not dtype.hasobject}
_TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in _NUMBERS.values()}
_CONFIG_TYPES = {_TORCH_DTYPES[dtype]: number for number, dtype in _NUMBERS.items()}


def config_type(name: str, dtype: torch.dtype) -> int:
    if dtype not in _CONFIG_TYPES:
        raise invalid(f"the model's '{name}' is {dtype}, which the protocol cannot carry")
    return _CONFIG_TYPES[dtype]


def _as_array(tensor: torch.Tensor) -> Array:
    """A view of a tensor on the CPU."""
    is_bf16 = tensor.dtype is torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bf16 else tensor).numpy()
    return array.view(_BF16) if is_bf16 else array


def _staged(array: Array) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=_TORCH_DTYPES[array.dtype])
    _as_array(tensor)[...] = array
    return tensor


def check_type(name: str, output: torch.Tensor, dtype: np.dtype[Any]) -> None:
    if output.dtype is not _TORCH_DTYPES.get(dtype):
        expected = _TORCH_DTYPES.get(dtype, "strings")
        raise ServingError(f"output '{name}' is {output.dtype}, but the config has {expected}")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense().resolve_neg()


class HostTransfers:
    """For an instance that has no GPU of its own: KIND_CPU and KIND_MODEL."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @contextmanager
    def running(self) -> Iterator[None]:
        yield

    def upload(self, tensor: Tensor) -> torch.Tensor:
        return _staged(on_host(tensor)).to(self._device)

    def download(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
        if torch.cuda.is_initialized():
            # The model may have used any stream of the cards that its outputs are on.
            for device in {tensor.device for tensor in outputs.values() if tensor.is_cuda}:
                torch.cuda.synchronize(device)
        return {name: _as_array(_plain(each).cpu()).copy() for name, each in outputs.items()}


class GpuTransfers:
    """Within the GPU, on the instance's stream. Its `Pipeline` copies to and from the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = torch.cuda.Stream(device)
        self._done: Any = torch.cuda.Event(blocking=True)
        torch.cuda.synchronize(device)  # The weights were copied on another stream.

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream):
                yield
        except Exception:
            check_device(self._device.index)
            self._stream.synchronize()
            raise

    def upload(self, tensor: Tensor) -> torch.Tensor:
        if not isinstance(tensor, CudaTensor):
            return _staged(on_host(tensor)).to(self._device)
        # Lent as memory of no pool, which need not wait for torch: `download` does that.
        lent = CudaTensor(tensor.pointer, tensor.shape, tensor.dtype, tensor.device_id, tensor)
        return from_dlpack(lent).to(self._device, non_blocking=True, copy=True)

    def download(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
        copies = {
            name: _plain(each).clone(memory_format=torch.contiguous_format)
            for name, each in outputs.items()
        }
        self._done.record(self._stream)
        self._done.synchronize()
        return {
            name: CudaTensor.from_dlpack(copy)
            if copy.is_cuda and copy.numel()
            else _as_array(copy.cpu())
            for name, copy in copies.items()
        }


def from_python(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """For an output that is a string, a number, or a list of either."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) != dtype.hasobject for item in items):
        given, wanted = ("numbers", "strings") if dtype.hasobject else ("strings", "numbers")
        raise ServingError(f"output '{name}' holds {given}, but the config has {wanted}")
    array = np.array([item.encode() for item in items] if dtype.hasobject else items, dtype)
    return array if isinstance(value, list) else array.reshape(())
