"""Tensors that a message cannot carry: those on a GPU, and many strings. For the loop only.

The server holds such a tensor under a token, which the message carries, and the child asks to
fetch it or to hand it over. The calls that block run on threads.

Only the server ever exports a GPU's memory. A child maps it for the length of one copy, into or out
of memory of its own, so its death invalidates nothing that another model holds.
"""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

import numpy as np

from tritoncore.backend import DTYPES, Array, ServingError, Tensor
from tritoncore.backend.cuda import CudaError, CudaTensor
from tritoncore.ipc.portable import strings
from tritoncore.tensors import DType


class HeldTensors:
    def __init__(self) -> None:
        self._tokens = itertools.count(1)
        self._held: dict[int, Any] = {}

    def lend(self, tensor: Tensor) -> tuple[int, int]:
        """Keeps a tensor until the child has fetched it. Returns its token and its GPU."""
        if not isinstance(tensor, CudaTensor | np.ndarray):
            raise ServingError(f"a {type(tensor).__name__} cannot cross to a model's process")
        self._held[token := next(self._tokens)] = tensor
        return token, getattr(tensor, "device_id", -1)

    async def to_host(self, token: int) -> Array:
        """Strings come joined."""
        tensor: Tensor = self._held[token]
        if isinstance(tensor, np.ndarray):
            return await asyncio.to_thread(strings.join, tensor)
        return await asyncio.to_thread(tensor.to_host)

    async def receive_strings(self, joined: Array, shape: tuple[int, ...]) -> int:
        return self.lend(await asyncio.to_thread(strings.split, joined, shape))[0]

    async def export(self, token: int, device_id: int | None = None) -> tuple[bytes, int]:
        """An IPC handle and the tensor's offset behind it, on its own GPU or the one given."""
        tensor: CudaTensor = self._held[token]
        if device_id is None or device_id == tensor.device_id:
            device_id = tensor.device_id
            with suppress(CudaError):  # Some memory cannot be exported, such as a client's.
                return await asyncio.to_thread(tensor.export_ipc)
        self._held[token] = copy = await asyncio.to_thread(CudaTensor.copy_of, tensor, device_id)
        return await asyncio.to_thread(copy.export_ipc)

    async def allocate(self, nbytes: int, device_id: int) -> tuple[int, bytes, int]:
        """Memory for the child to fill: its token, IPC handle and offset."""
        block = await asyncio.to_thread(CudaTensor.empty, [nbytes], DTYPES["UINT8"], device_id)
        token, _ = self.lend(block)
        return token, *await self.export(token)

    def take(self, token: int) -> Any:
        return self._held.pop(token)

    def take_filled(self, data: tuple[int, ...], shape: tuple[int, ...], dtype: DType) -> Any:
        tensor = self.take(data[0])
        return tensor if dtype.hasobject else tensor.view(0, shape, dtype)

    def clear(self) -> None:
        """Only once the child's process has gone, since it may have had the memory mapped."""
        self._held.clear()
