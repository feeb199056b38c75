"""Tensors on a GPU, on their way to or from the server. See the server's `held_tensors`.

Each crossing is one copy within the GPU. These functions wait for the server, so a handler of
messages must not call them.
"""

from __future__ import annotations

from typing import Any, ClassVar, Union

import numpy as np

from triton_python_backend_utils import Logger, TritonModelException, _host
from triton_python_backend_utils._cuda import DeviceArray, pool, sticky_error

Staying = Union[bool, tuple[str, ...]]
"""Which tensors may stay on their GPU: all, none, or those named."""

_only_gpu: int | None = None
_warned = False


def configure(only_gpu: int | None, idle_bytes: list[list[int]]) -> None:
    """With `only_gpu`, this process's GPU 0 is that one of the server's, and it has no other."""
    global _only_gpu
    _only_gpu = only_gpu
    for gpu, limit in idle_bytes:
        if only_gpu in (None, gpu):
            pool(gpu if only_gpu is None else 0).limit = limit


class Lent:
    """Stands for a tensor that the server holds for this worker, until it is dropped."""

    tokens: ClassVar[set[int]] = set()
    """Empty unless some tensor is waiting to be fetched."""

    def __init__(self, token: int, gpu: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.token = token
        self._gpu = gpu
        self.shape = shape
        self._dtype = dtype
        self.tokens.add(token)

    def fetch(self) -> DeviceArray | None:
        """None if it has to come through the host."""
        if _only_gpu not in (None, self._gpu) or 0 in self.shape or self._dtype.hasobject:
            return None
        device_id = self._gpu if _only_gpu is None else 0
        try:
            array = DeviceArray.empty(self.shape, self._dtype, device_id)
            array.read_ipc(*_host.current.ask("export_tensor", self.token))
        except TritonModelException as error:
            _warn_of_detour(error)
            return None
        return array

    def __del__(self) -> None:
        self.tokens.discard(self.token)
        _host.current.tell("drop_tensor", self.token)


def hand_over(array: DeviceArray) -> tuple[int] | None:
    """Copies into the server's memory and returns the token, or None if that cannot be done."""
    gpu = array.device_id if _only_gpu is None else _only_gpu
    token = None
    try:
        token, exported = _host.current.ask("allocate_tensor", array.nbytes, gpu)
        array.write_ipc(*exported)
    except TritonModelException as error:
        if token is not None:
            _host.current.tell("drop_tensor", token)
        _warn_of_detour(error)
        return None
    return (token,)


def report_if_ruined() -> None:
    """Has the server replace this worker, if no CUDA call in it can succeed any more."""
    if error := sticky_error():
        _host.current.tell("report_fatal", f"CUDA cannot recover in this process: {error}")


def _warn_of_detour(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        Logger.log_warn(f"tensors on a GPU cross to the server through the host: {error}")
