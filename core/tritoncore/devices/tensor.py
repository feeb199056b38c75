"""Tensors in a GPU's memory."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tritoncore.devices import dlpack
from tritoncore.devices.driver import CudaError, bindings, call, on_device, release_with
from tritoncore.devices.gpus import inventory
from tritoncore.devices.memory import Block, device_block
from tritoncore.devices.streams import PER_THREAD_STREAM, Event, queue_copy
from tritoncore.errors import ServingError, invalid
from tritoncore.tensors import DTYPES, Array, DeviceTensor, DType

_IPC_HANDLE_BYTES = 64


class CudaTensor(DeviceTensor):
    """Contiguous device memory. Any thread may use it; the methods that copy block until done.

    `owner` is whatever keeps the memory allocated; the tensor and its views hold it. The values
    are valid once `ready` has passed, or at once if that is None.
    """

    __slots__ = ("device_id", "dtype", "owner", "pointer", "ready", "shape")

    def __init__(
        self,
        pointer: int,
        shape: Sequence[int],
        dtype: DType,
        device_id: int,
        owner: object,
        ready: Event | None = None,
    ) -> None:
        if dtype.hasobject:
            raise ServingError("a BYTES tensor must be serialised before it goes to a GPU")
        self.pointer = pointer
        self.shape = tuple(shape)
        self.dtype = dtype
        self.device_id = device_id
        self.owner = owner
        self.ready = ready

    def __repr__(self) -> str:
        return f"<CudaTensor {self.dtype}{list(self.shape)} on GPU {self.device_id}>"

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DType, device_id: int) -> "CudaTensor":
        """Uninitialised memory from the GPU's pool: never null, and aligned to 256 bytes."""
        block = device_block(math.prod(shape) * dtype.itemsize, device_id)
        return cls(block.pointer, shape, dtype, device_id, block)

    @classmethod
    def copy_of(cls, source: "Array | CudaTensor", device_id: int) -> "CudaTensor":
        tensor = cls.empty(source.shape, source.dtype, device_id)
        tensor.write(source)
        return tensor

    @classmethod
    def concatenate(cls, parts: Sequence["Array | CudaTensor"]) -> "CudaTensor":
        """Joins along the first axis, on the first GPU among them. Unlike rows raise ValueError."""
        first = next(part for part in parts if isinstance(part, CudaTensor))
        row = first.shape[1:]
        if any(not p.shape or p.shape[1:] != row or p.dtype != first.dtype for p in parts):
            raise ValueError("the parts differ in datatype or in the shape of a row")
        whole = cls.empty((sum(p.shape[0] for p in parts), *row), first.dtype, first.device_id)
        copies, start = [], 0
        for part in parts:
            copies.append((whole.rows(start, start + part.shape[0]), part))
            start += part.shape[0]
        _copy_now(whole.device_id, copies)
        return whole

    @classmethod
    def from_dlpack(cls, source: Any) -> "CudaTensor":
        """Shares another library's tensor, after waiting for the work that produces it."""
        device_type, device_id = source.__dlpack_device__()
        if device_type != dlpack.CUDA:
            raise invalid(f"the tensor is on DLPack device type {int(device_type)}, not on a GPU")
        with on_device(device_id):
            # The legacy default stream, which every producer accepts.
            capsule = source.__dlpack__(stream=1)
            call("cuStreamSynchronize", 1)
        return cls(*dlpack.read_capsule(capsule), owner=capsule)

    @classmethod
    def open_ipc(cls, handle: bytes, device_id: int) -> "CudaTensor":
        """Maps another process's whole allocation, as bytes, until its last view is dropped."""
        if len(handle) != _IPC_HANDLE_BYTES:
            raise invalid(f"a CUDA IPC handle has {_IPC_HANDLE_BYTES} bytes, not {len(handle)}")
        if not 0 <= device_id < len(inventory().gpus):
            raise invalid(f"there is no GPU {device_id} ({inventory().describe('; ')})")
        driver = bindings()
        # The bindings give this structure no field to assign.
        structure = driver.CUipcMemHandle()
        ctypes.memmove(structure.getPtr(), bytes(handle), _IPC_HANDLE_BYTES)
        with on_device(device_id):
            try:
                flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
                pointer = int(call("cuIpcOpenMemHandle", structure, flags))
            except CudaError as error:
                if error.sticky:
                    raise
                raise invalid(f"the CUDA IPC handle cannot be opened: {error}") from None
            mapping = _Mapping()
            release_with(mapping, device_id, "cuIpcCloseMemHandle", pointer)
            base, size = call("cuMemGetAddressRange", pointer)
        return cls(pointer, (int(base) + size - pointer,), DTYPES["UINT8"], device_id, mapping)

    def export_ipc(self) -> tuple[bytes, int]:
        """Waits until ready; gives the allocation's handle and this tensor's offset in it.

        Keep the tensor until the other process has finished. Memory that this process mapped with
        `open_ipc`, or that a library took from a stream-ordered pool, cannot be exported, and
        raises CudaError: export a `copy_of` it.
        """
        self.wait()
        with on_device(self.device_id):
            base, _ = call("cuMemGetAddressRange", self.pointer)
            structure = call("cuIpcGetMemHandle", base)
        return ctypes.string_at(structure.getPtr(), _IPC_HANDLE_BYTES), self.pointer - int(base)

    def view(self, offset: int, shape: Sequence[int], dtype: DType) -> "CudaTensor":
        """Part of the same memory, from `offset` bytes in."""
        view = CudaTensor(
            self.pointer + offset, shape, dtype, self.device_id, self.owner, self.ready
        )
        if offset < 0 or min(view.shape, default=0) < 0 or offset + view.nbytes > self.nbytes:
            raise invalid(
                f"{view.nbytes} bytes at offset {offset} do not fit in {self.nbytes} bytes "
                "of GPU memory"
            )
        return view

    def rows(self, start: int, stop: int) -> "CudaTensor":
        row = self.shape[1:]
        offset = start * math.prod(row) * self.dtype.itemsize
        return self.view(offset, (stop - start, *row), self.dtype)

    def reshape(self, shape: Sequence[int], /) -> "CudaTensor":
        # NumPy's rules, -1 and ValueError included, on an array that takes no memory.
        resolved = np.broadcast_to(False, self.shape).reshape(shape).shape
        return self.view(0, resolved, self.dtype)

    def wait(self) -> None:
        """Blocks until the values are ready."""
        if self.ready:
            self.ready.wait()

    def write(self, source: "Array | CudaTensor") -> None:
        """Overwrites this tensor with one of as many bytes, from the host or any GPU."""
        _copy_now(self.device_id, [(self, source)])

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        _copy_now(self.device_id, [(array, self)])
        return array

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError(f"the tensor is on GPU {self.device_id}; use to_host() to move it")
        if options.get("copy"):
            options["copy"] = None
            return self.copy_of(self, self.device_id).__dlpack__(stream=stream, **options)
        if self.ready and stream != -1:
            with on_device(self.device_id):
                call("cuStreamWaitEvent", stream or 1, self.ready.handle, 0)
        if isinstance(self.owner, Block):
            # The consumer may let go while its kernels still read. The pool waits for them.
            self.owner.reusable = False
        described = dlpack.Description(self.pointer, self.shape, self.dtype, self.device_id)
        versioned = (options.get("max_version") or (0, 0))[0] >= 1
        return dlpack.make_capsule(described, self, versioned=versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device_id


class _Mapping:
    """Its life is that of a mapping of another process's memory."""


def _copy_now(
    device_id: int, copies: Iterable[tuple[Array | CudaTensor, Array | CudaTensor]]
) -> None:
    held = []
    with on_device(device_id):
        try:
            for target, source in copies:
                held.append(queue_copy(target, source, PER_THREAD_STREAM))
        finally:
            call("cuStreamSynchronize", PER_THREAD_STREAM)
