"""Tensors that cross to or from a child without leaving their GPU. For the server's loop only.

Only the server ever exports memory. A child maps it for the length of one copy, into or out of
memory of its own, so its death invalidates nothing that another model holds. Messages carry a
token for the tensor; the calls that block run on threads.
"""

import asyncio
import itertools
from contextlib import suppress

from tritoncore.backend import DTYPES, Array, DeviceTensor, ServingError
from tritoncore.backend.cuda import CudaError, CudaTensor
from tritoncore.tensors import DType


class DeviceTensors:
    def __init__(self) -> None:
        self._tokens = itertools.count(1)
        self._held: dict[int, CudaTensor] = {}

    def lend(self, tensor: DeviceTensor) -> tuple[int, int]:
        """Keeps a tensor until the child has fetched it. Returns its token and its GPU."""
        if not isinstance(tensor, CudaTensor):
            raise ServingError(f"a {type(tensor).__name__} cannot cross to a model's process")
        self._held[token := next(self._tokens)] = tensor
        return token, tensor.device_id

    async def to_host(self, token: int) -> Array:
        return await asyncio.to_thread(self._held[token].to_host)

    async def export(self, token: int, device_id: int | None = None) -> tuple[bytes, int]:
        """An IPC handle and the tensor's offset behind it, on its own GPU or the one given."""
        tensor = self._held[token]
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

    def take(self, token: int) -> CudaTensor:
        return self._held.pop(token)

    def take_filled(
        self, data: tuple[int, ...], shape: tuple[int, ...], dtype: DType
    ) -> CudaTensor:
        return self.take(*data).view(0, shape, dtype)

    def clear(self) -> None:
        """Only once the child's process has gone, since it may have had the memory mapped."""
        self._held.clear()
