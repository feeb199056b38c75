"""A client's memory, opened by the server: a POSIX shared memory object, or a CUDA allocation.

A region stays open until its last reference goes, so unregistering it cannot pull it from under
a request in flight. Offsets count from the region's start, and callers have checked them.
"""

import mmap
import os
import stat
import sys
import weakref
from collections.abc import Sequence
from dataclasses import InitVar, dataclass

import numpy as np

from tritoncore.devices.tensor import CudaTensor
from tritoncore.errors import ServingError, invalid
from tritoncore.tensors import DTYPES, Tensor, dtype_of, element_count, from_raw, on_host, to_raw


@dataclass(eq=False)
class SystemRegion:
    """On Linux it is read and written by system calls, not mapped.

    There a client can shrink the object at any time, and touching a mapping past its new end
    would kill the server with SIGBUS. Other systems can only map one, and cannot shrink it.
    """

    name: str
    key: str
    offset: int
    byte_size: int

    def __post_init__(self) -> None:
        self._descriptor = _open_object(self.name, self.key)
        weakref.finalize(self, os.close, self._descriptor)
        self._check_extent(self.byte_size)
        self._mapping = None if sys.platform == "linux" else mmap.mmap(self._descriptor, 0)

    def read(
        self, name: str, datatype: str, shape: Sequence[int], offset: int, size: int
    ) -> Tensor:
        self._check_extent(offset + size)
        start = self.offset + offset
        raw = np.empty(size, np.uint8).data
        if self._mapping is not None:
            raw[:] = self._mapping[start : start + size]
        else:
            done = 0
            while done < size:
                count = os.preadv(self._descriptor, [raw[done:]], start + done)
                if count == 0:
                    raise invalid(f"shared memory region '{self.name}' shrank while it was read")
                done += count
        return from_raw(name, datatype, shape, raw)

    def write(self, tensor: Tensor, offset: int) -> None:
        raw = memoryview(to_raw(on_host(tensor)))
        self._check_extent(offset + len(raw))
        start = self.offset + offset
        if self._mapping is not None:
            self._mapping[start : start + len(raw)] = raw
            return
        done = 0
        try:
            while done < len(raw):
                done += os.pwrite(self._descriptor, raw[done:], start + done)
        except OSError as error:
            raise invalid(
                f"cannot write to shared memory region '{self.name}': {error.strerror}"
            ) from None

    def _check_extent(self, end: int) -> None:
        details = os.fstat(self._descriptor)
        if sys.platform == "linux" and not stat.S_ISREG(details.st_mode):
            raise invalid(f"the key of region '{self.name}' is not a shared memory object")
        if self.offset + end > details.st_size:
            raise invalid(
                f"shared memory region '{self.name}' needs {self.offset + end} bytes, "
                f"but the object {self.key!r} has {details.st_size}"
            )


@dataclass(eq=False)
class CudaRegion:
    """A client's GPU allocation, opened through its CUDA IPC handle. Opening it blocks."""

    name: str
    handle: InitVar[bytes]
    device_id: int
    byte_size: int

    def __post_init__(self, handle: bytes) -> None:
        try:
            self._memory = CudaTensor.open_ipc(handle, self.device_id)
        except ServingError as error:
            raise invalid(f"cannot open CUDA shared memory region '{self.name}': {error}") from None
        if self.byte_size > self._memory.nbytes:
            raise invalid(
                f"CUDA shared memory region '{self.name}' declares {self.byte_size} bytes, "
                f"but its allocation has {self._memory.nbytes}"
            )

    def read(
        self, name: str, datatype: str, shape: Sequence[int], offset: int, size: int
    ) -> Tensor:
        """Numbers stay on the GPU, in the client's own memory. BYTES come to the host."""
        dtype = dtype_of(name, datatype)
        # A kernel that reads unaligned memory raises an error that no context survives.
        if dtype.hasobject or offset % dtype.itemsize:
            raw = self._memory.view(offset, (size,), DTYPES["UINT8"]).to_host()
            return from_raw(name, datatype, shape, raw.data)
        needed = element_count(name, shape) * dtype.itemsize
        if size != needed:
            raise invalid(
                f"input '{name}' has {size} bytes in shared memory region '{self.name}', "
                f"but {datatype} with the shape {list(shape)} takes {needed}"
            )
        return self._memory.view(offset, tuple(shape), dtype)

    def write(self, tensor: Tensor, offset: int) -> None:
        if not isinstance(tensor, CudaTensor):
            tensor = np.frombuffer(to_raw(on_host(tensor)), np.uint8)
        self._memory.view(offset, tensor.shape, tensor.dtype).write(tensor)


def _open_object(name: str, key: str) -> int:
    # The standard library's public wrapper maps the object, and unlinks it when the process ends.
    from _posixshmem import shm_open  # type: ignore[import-not-found]

    bare = key.removeprefix("/")
    if bare in ("", ".", "..") or "/" in bare or not bare.isprintable():
        raise invalid(f"shared memory region '{name}' needs a key like '/name', not {key!r:.80}")
    try:
        return int(shm_open(f"/{bare}", os.O_RDWR, 0o600))
    except OSError as error:
        raise invalid(
            f"cannot open the object {key!r:.300} for shared memory region '{name}': "
            f"{error.strerror}"
        ) from None
