"""Tensors that a message cannot carry: those on a GPU, and many strings. For the loop only.

The server holds such a tensor under a token, which the message carries, and the child asks to
fetch it or to hand it over. The calls that block run on threads.

Only the server ever exports a GPU's memory, and only its pool's blocks. A child copies into or out
of them, so its death invalidates nothing that another model holds. It keeps a block mapped if the
pool leases it, and otherwise maps it for the one copy.
"""

import asyncio
import itertools
from typing import Any

import numpy as np

from tritoncore.backend import DTYPES, Array, ServingError, Tensor
from tritoncore.backend.cuda import CudaTensor
from tritoncore.devices.memory import Block, Lease
from tritoncore.ipc.portable import strings
from tritoncore.tensors import DType


class HeldTensors:
    def __init__(self) -> None:
        self._tokens = itertools.count(1)
        self._held: dict[int, Any] = {}
        self._mapped: dict[int, tuple[bytes, int, Lease]] = {}
        """By a block's address: its IPC handle, and the address that the handle stands for."""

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

    async def export(self, token: int, device_id: int | None = None) -> tuple[bytes, int, bool]:
        """On its own GPU or the one given: an IPC handle, an offset, and whether it stays valid."""
        tensor: CudaTensor = self._held[token]
        gpu = tensor.device_id if device_id is None else device_id
        if gpu != tensor.device_id or not isinstance(tensor.owner, Block):
            self._held[token] = tensor = await asyncio.to_thread(CudaTensor.copy_of, tensor, gpu)
        block = tensor.owner
        assert isinstance(block, Block)
        if not tensor.ready and (mapped := self._mapped.get(block.pointer)):
            return mapped[0], tensor.pointer - mapped[1], True
        handle, offset = await asyncio.to_thread(tensor.export_ipc)
        if lease := await asyncio.to_thread(block.lease):
            self._mapped[block.pointer] = handle, tensor.pointer - offset, lease
        return handle, offset, lease is not None

    async def allocate(self, nbytes: int, device_id: int) -> tuple[int, tuple[bytes, int, bool]]:
        """Memory for the child to fill: its token, and what `export` gives."""
        block = await asyncio.to_thread(CudaTensor.empty, [nbytes], DTYPES["UINT8"], device_id)
        token, _ = self.lend(block)
        return token, await self.export(token)

    def take(self, token: int) -> Any:
        return self._held.pop(token)

    def take_filled(self, data: tuple[int, ...], shape: tuple[int, ...], dtype: DType) -> Any:
        tensor = self.take(data[0])
        return tensor if dtype.hasobject else tensor.view(0, shape, dtype)

    def clear(self) -> None:
        """Only once the child's process has gone, since it may have had the memory mapped."""
        self._held.clear()
        self._mapped.clear()
