"""The one door to the CUDA driver: checked calls, and each GPU's primary context."""

import asyncio
import ctypes
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from tritoncore.errors import Code, ServingError

logger = logging.getLogger(__name__)

# After one of these the context is lost, and only a new process gets a working one.
_STICKY = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT",
        "CONTAINED",
        "ECC_UNCORRECTABLE",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
        "TENSOR_MEMORY_LEAK",
    )
)

_contexts: dict[int, Any] = {}
_contexts_lock = threading.Lock()
_fatal_listeners: list[Callable[[str], None]] = []


class CudaError(ServingError):
    """A driver call failed. `name` is the driver's own, such as "CUDA_ERROR_OUT_OF_MEMORY"."""

    def __init__(self, message: str, name: str = "") -> None:
        unavailable = name in ("", "CUDA_ERROR_OUT_OF_MEMORY")
        super().__init__(message, Code.UNAVAILABLE if unavailable else Code.INTERNAL)
        self.name = name

    @property
    def sticky(self) -> bool:
        """Whether every later call in this process will fail too."""
        return self.name in _STICKY


@cache
def bindings() -> Any:
    """`cuda.bindings.driver`, initialised. That makes no context, so it costs no GPU memory."""
    try:
        # Tried first, so that a machine without a driver does not pay for the import.
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise CudaError("no NVIDIA driver was found (libcuda.so.1 cannot be loaded)") from None
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise CudaError(f"the cuda-bindings package is unusable: {error}") from None
    if status:
        raise CudaError(f"the CUDA driver does not start: cuInit gave {status.name}")
    return driver


def call(function: str, *arguments: Any) -> Any:
    """Calls the driver. Gives None, its one result, or a list of several."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        error = CudaError(f"{function} failed with {status.name}", status.name)
        if error.sticky:
            for listener in tuple(_fatal_listeners):
                listener(f"CUDA cannot recover in this process: {error}")
        raise error
    return results if len(results) > 1 else results[0] if results else None


@contextmanager
def reporting_fatal_errors(listener: Callable[[str], None]) -> Iterator[None]:
    """Tells `listener` of each sticky error meanwhile, on whichever thread meets it."""
    _fatal_listeners.append(listener)
    try:
        yield
    finally:
        _fatal_listeners.remove(listener)


def primary_context(device_id: int) -> Any:
    """The first use of a GPU creates its context, which is slow.

    It then stays until the process ends, as it does for the libraries that share it: a tensor may
    outlive any model.
    """
    if device_id not in _contexts:
        with _contexts_lock:
            if device_id not in _contexts:
                device = call("cuDeviceGet", device_id)
                _contexts[device_id] = call("cuDevicePrimaryCtxRetain", device)
    return _contexts[device_id]


class _Innermost(threading.local):
    context: Any = None


_innermost = _Innermost()


class on_device:
    """Makes a GPU current on this thread for the length of a `with` block.

    Blocks may nest. One directly inside another for the same GPU makes no driver call, each of
    which gives up the GIL, so code in a block must leave the current GPU as it found it.
    """

    __slots__ = ("_context", "_outer")

    def __init__(self, device_id: int) -> None:
        self._context = primary_context(device_id)

    def __enter__(self) -> None:
        self._outer = _innermost.context
        if self._outer is not self._context:
            call("cuCtxPushCurrent", self._context)
            _innermost.context = self._context

    def __exit__(self, *_: object) -> None:
        if self._outer is not self._context:
            bindings().cuCtxPopCurrent()
            _innermost.context = self._outer


class _PeerAccess:
    """Without it, the driver stages a copy between two GPUs in main memory."""

    def __init__(self) -> None:
        self.is_allowed = False
        self._tried: set[tuple[int, int]] = set()

    def enable(self, one: int, other: int) -> None:
        if not self.is_allowed or (one, other) in self._tried:
            return
        for here, there in ((one, other), (other, one)):
            self._tried.add((here, there))
            # Another library may have enabled it. If it fails, copies are only slower.
            with suppress(CudaError), on_device(here):
                devices = call("cuDeviceGet", here), call("cuDeviceGet", there)
                if call("cuDeviceCanAccessPeer", *devices):
                    call("cuCtxEnablePeerAccess", primary_context(there), 0)


peer_access = _PeerAccess()


def release(device_id: int, function: str, handle: Any) -> None:
    """Frees a resource. It runs in finalisers, so a failure is logged and not raised."""
    if loop := asyncio._get_running_loop():
        # It may wait for the GPU. In two steps, since a finaliser must take no lock.
        loop.call_soon(loop.run_in_executor, None, release, device_id, function, handle)
        return
    try:
        with on_device(device_id):
            call(function, handle)
    except CudaError as error:
        logger.log(logging.DEBUG if error.sticky else logging.WARNING, "%s", error)


def release_with(owner: object, device_id: int, function: str, handle: Any) -> Callable[[], None]:
    """Frees a resource when `owner` goes, or sooner if the result is called."""
    finalizer = weakref.finalize(owner, release, device_id, function, handle)
    # At exit the driver frees everything, and may already have shut down.
    finalizer.atexit = False
    return finalizer
