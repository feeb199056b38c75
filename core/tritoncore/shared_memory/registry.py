"""The shared memory extension: regions that clients register, and tensors placed in them.

A server has one `SharedMemory`, which is for its loop only.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

from tritoncore.errors import Code, ServingError, invalid
from tritoncore.messages import Parameters
from tritoncore.shared_memory.regions import CudaRegion, SystemRegion
from tritoncore.tensors import Tensor, size_in_bytes

Kind: TypeAlias = Literal["system", "cuda"]
Region: TypeAlias = SystemRegion | CudaRegion

_KINDS: dict[Kind, type[Region]] = {"system": SystemRegion, "cuda": CudaRegion}


@dataclass(frozen=True, slots=True)
class Span:
    """The part of a region that one tensor may use. It keeps the region open. For any thread."""

    region: Region
    offset: int
    byte_size: int

    @property
    def on_device(self) -> bool:
        return isinstance(self.region, CudaRegion)

    def read(self, name: str, datatype: str, shape: Sequence[int]) -> Tensor:
        return self.region.read(name, datatype, shape, self.offset, self.byte_size)

    def write(self, name: str, tensor: Tensor) -> Parameters:
        """Stores the output `name`. Returns the parameters that describe it in the response."""
        size = size_in_bytes(tensor)
        if size > self.byte_size:
            raise invalid(
                f"output '{name}' takes {size} bytes, but the request gives it {self.byte_size} "
                f"in shared memory region '{self.region.name}'"
            )
        self.region.write(tensor, self.offset)
        return {"shared_memory_region": self.region.name, "shared_memory_byte_size": size}


class SharedMemory:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._regions: dict[str, Region] = {}

    def register_system(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._check_new(name)
        self._regions[name] = SystemRegion(name, key, offset, byte_size)

    async def register_cuda(self, name: str, handle: bytes, device_id: int, byte_size: int) -> None:
        """`handle` is the raw CUDA IPC handle. The first use of a device takes a while."""
        self._check_new(name)
        region = await asyncio.to_thread(CudaRegion, name, handle, device_id, byte_size)
        self._check_new(name)
        self._regions[name] = region

    def unregister(self, kind: Kind, name: str = "") -> None:
        """Without a name, drops every region of the kind. An unknown name is no error."""
        for region in self._select(kind, name):
            del self._regions[region.name]

    def status(self, kind: Kind, name: str = "") -> list[dict[str, Any]]:
        """Each has name and byte_size, with key and offset (system) or device_id (CUDA)."""
        regions = self._select(kind, name)
        if name and not regions:
            raise ServingError(f"no {kind} shared memory region is named '{name}'", Code.NOT_FOUND)
        return [asdict(region) for region in regions]

    def span(self, name: str, region_name: str, offset: int, size: int) -> Span:
        """The place of the tensor `name`."""
        self._check_enabled()
        region = self._regions.get(region_name)
        if region is None:
            raise invalid(
                f"tensor '{name}' names the shared memory region {region_name[:60]!r}, "
                "which is not registered"
            )
        if offset + size > region.byte_size:
            raise invalid(
                f"tensor '{name}' ends at byte {offset + size} of shared memory region "
                f"'{region.name}', which has {region.byte_size}"
            )
        return Span(region, offset, size)

    def _select(self, kind: Kind, name: str) -> list[Region]:
        return [
            region
            for region in self._regions.values()
            if isinstance(region, _KINDS[kind]) and name in ("", region.name)
        ]

    def _check_enabled(self) -> None:
        if not self._enabled:
            raise invalid("client shared memory is off; start the server with --allow-client-shm")

    def _check_new(self, name: str) -> None:
        self._check_enabled()
        if not name:
            raise invalid("a shared memory region needs a name")
        if name in self._regions:
            raise ServingError(
                f"shared memory region '{name}' is already registered", Code.ALREADY_EXISTS
            )
