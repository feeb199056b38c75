"""Streams, events and graphs. Each makes its own GPU current for each call that it makes."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from tritoncore.devices.driver import (
    CudaError,
    bindings,
    call,
    on_device,
    peer_access,
    primary_context,
    release_with,
)
from tritoncore.errors import ServingError
from tritoncore.tensors import Array

if TYPE_CHECKING:
    from tritoncore.devices.tensor import CudaTensor

# The driver's name for the calling thread's own stream in the current context.
PER_THREAD_STREAM = 2


class Event:
    """A point in a stream's work. Any thread may wait for it."""

    def __init__(self, device_id: int) -> None:
        flags = bindings().CUevent_flags
        self.device_id = device_id
        with on_device(device_id):
            sleeping = flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
            self.handle = int(call("cuEventCreate", sleeping))
        self.close = release_with(self, device_id, "cuEventDestroy", self.handle)

    def wait(self) -> None:
        """Sleeps, without the GIL, until the work before it is done."""
        with on_device(self.device_id):
            call("cuEventSynchronize", self.handle)


class Graph:
    """Captured work, with the addresses and shapes that it had then."""

    def __init__(self, device_id: int, handle: int) -> None:
        self.handle = handle
        self.close = release_with(self, device_id, "cuGraphExecDestroy", handle)


class Stream:
    """An ordered queue of work on one GPU, for one thread at a time. A context manager.

    It keeps the tensors that it was given until `synchronize`, so none is reused too soon.
    """

    def __init__(
        self,
        device_id: int,
        *,
        priority: Literal["default", "highest", "lowest"] = "default",
        busy_wait: bool = False,
    ) -> None:
        self.device_id = device_id
        self._held: list[object] = []
        self._done = None if busy_wait else Event(device_id)
        with on_device(device_id):
            lowest, highest = call("cuCtxGetStreamPriorityRange")
            level = {"default": 0, "highest": highest, "lowest": lowest}[priority]
            flags = bindings().CUstream_flags.CU_STREAM_NON_BLOCKING
            self.handle = int(call("cuStreamCreateWithPriority", flags, level))
        self._destroy = release_with(self, device_id, "cuStreamDestroy", self.handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(CudaError):
            self.synchronize()
        self._destroy()
        if self._done:
            self._done.close()

    def wait_for(self, tensor: "CudaTensor") -> None:
        """Holds back later work until the tensor is ready. Call it before using its `pointer`."""
        self._held.append(tensor)
        with on_device(self.device_id):
            _order_after(tensor, self.handle)

    def copy(self, target: "Array | CudaTensor", source: "Array | CudaTensor") -> None:
        """Queues a copy between tensors of as many bytes, at least one of them on a GPU."""
        with on_device(self.device_id):
            self._held.append(queue_copy(target, source, self.handle))

    def record(self, event: Event | None = None) -> Event:
        """An event, new or given, that follows the work queued so far."""
        event = event or Event(self.device_id)
        with on_device(self.device_id):
            call("cuEventRecord", event.handle, self.handle)
        return event

    def follow(self, event: Event) -> None:
        """Holds back later work until what the event now follows is done."""
        with on_device(self.device_id):
            call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def synchronize(self) -> None:
        try:
            with on_device(self.device_id):
                if self._done:
                    call("cuEventRecord", self._done.handle, self.handle)
                    call("cuEventSynchronize", self._done.handle)
                else:
                    call("cuStreamSynchronize", self.handle)
        finally:
            self._held.clear()

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """Records, and does not run, the work that `enqueue` puts on this stream."""
        mode = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with on_device(self.device_id):
            call("cuStreamBeginCapture", self.handle, mode)
            try:
                enqueue()
            except BaseException:
                with suppress(CudaError):
                    call("cuGraphDestroy", call("cuStreamEndCapture", self.handle))
                raise
            graph = call("cuStreamEndCapture", self.handle)
            try:
                return Graph(self.device_id, int(call("cuGraphInstantiate", graph, 0)))
            finally:
                call("cuGraphDestroy", graph)

    def launch(self, graph: Graph) -> None:
        with on_device(self.device_id):
            call("cuGraphLaunch", graph.handle, self.handle)


def check_device(device_id: int) -> None:
    """Raises, and fails the server's liveness, if a sticky error has ruined the GPU's context.

    Call it after a library that uses CUDA by itself has failed.
    """
    with on_device(device_id):
        call("cuStreamSynchronize", PER_THREAD_STREAM)


def check_devices_in_use() -> None:
    """Reports a sticky error on any GPU that some library in this process has used."""
    with suppress(CudaError):
        for device_id in range(call("cuDeviceGetCount")):
            _, is_active = call("cuDevicePrimaryCtxGetState", call("cuDeviceGet", device_id))
            if is_active:
                check_device(device_id)


def queue_copy(target: "Array | CudaTensor", source: "Array | CudaTensor", stream: int) -> object:
    """Gives what must stay alive until the stream has done the copy."""
    size = source.nbytes
    if size != target.nbytes:
        raise ServingError(f"cannot copy {size} bytes into a tensor of {target.nbytes}")
    if source.dtype.hasobject or target.dtype.hasobject:
        raise ServingError("a BYTES tensor must be serialised before it goes to or from a GPU")
    if not size:
        return None
    _order_after(source, stream)
    _order_after(target, stream)
    if isinstance(target, np.ndarray):
        if isinstance(source, np.ndarray):
            raise ServingError("one side of a CUDA copy must be on a GPU")
        if not (target.flags.c_contiguous and target.flags.writeable):
            raise ServingError("a copy from a GPU needs a contiguous, writable array")
        call("cuMemcpyDtoHAsync", target.ctypes.data, source.pointer, size, stream)
    elif isinstance(source, np.ndarray):
        source = np.ascontiguousarray(source)
        call("cuMemcpyHtoDAsync", target.pointer, source.ctypes.data, size, stream)
    elif source.device_id == target.device_id:
        call("cuMemcpyDtoDAsync", target.pointer, source.pointer, size, stream)
    else:
        peer_access.enable(target.device_id, source.device_id)
        there, here = primary_context(target.device_id), primary_context(source.device_id)
        call("cuMemcpyPeerAsync", target.pointer, there, source.pointer, here, size, stream)
    return target, source


def _order_after(tensor: "Array | CudaTensor", stream: int) -> None:
    if not isinstance(tensor, np.ndarray) and tensor.ready:
        call("cuStreamWaitEvent", stream, tensor.ready.handle, 0)
