"""Keeps a GPU computing one batch while the next is uploaded and the last is downloaded."""

import asyncio
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from tritoncore.backend.batch import Batch
from tritoncore.backend.contexts import InstanceContext, ModelContext
from tritoncore.backend.hooks import Instance
from tritoncore.devices.driver import on_device
from tritoncore.devices.memory import is_pinned, pinned_empty
from tritoncore.devices.streams import Stream
from tritoncore.devices.tensor import CudaTensor
from tritoncore.errors import invalid
from tritoncore.tensors import Array, Tensor, on_host

T = TypeVar("T")

_ALIGNMENT = 256
_MOST_LANES = 16


class Pipeline:
    """The copies of one GPU instance. Each batch in flight has a lane: a thread and a stream."""

    def __init__(
        self,
        instance: InstanceContext,
        *,
        overlaps: bool = True,
        new_stream: Callable[[int], Stream] = Stream,
    ) -> None:
        assert instance.device_id is not None
        self._device_id = gpu = instance.device_id
        self._lanes = lanes = _lanes(instance.model) if overlaps else 1
        policy = instance.model.config.optimization
        pinned = partial(pinned_empty, device_id=gpu)
        self.empty = pinned if policy.input_pinned_memory.enable else None
        """For `Batch.run`."""
        self._empty_output = pinned if policy.output_pinned_memory.enable else np.empty
        self._stack = ExitStack()
        self._free: SimpleQueue[Stream] = SimpleQueue()
        for _ in range(lanes):
            self._free.put(self._stack.enter_context(new_stream(gpu)))
        self._computer = self._stack.enter_context(ThreadPoolExecutor(1, "compute"))
        self._threads = self._stack.enter_context(ThreadPoolExecutor(lanes, "lane"))

    def close(self) -> None:
        self._stack.close()

    def serve(self, execute: Callable[[Batch], None]) -> Instance:
        """What `tritoncore_instance` should yield. `execute` is called on the lanes' threads."""
        if self._lanes == 1:
            return _Plain(execute)
        return Overlapping(execute, self._threads, self._lanes)

    def run(
        self,
        batch: Batch,
        model: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
        host_inputs: Container[str] = (),
    ) -> None:
        """Like `Batch.run`, for a `model` that takes tensors on the GPU and waits for its own work.

        Strings, empty tensors and `host_inputs` are not uploaded.
        """
        staying = batch.device_outputs()

        def run_on_gpu(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            with self.lane() as stream:
                placed: dict[str, Tensor] = {
                    name: on_host(each)
                    if name in host_inputs or each.dtype.hasobject or not each.nbytes
                    else self.upload(stream, each)
                    for name, each in inputs.items()
                }
            outputs = self.compute(partial(model, placed))
            with self.lane() as stream:
                return {
                    name: each if name in staying else self.download(stream, each)
                    for name, each in outputs.items()
                }

        batch.run(run_on_gpu, self.empty)

    def compute(self, work: Callable[[], T]) -> T:
        """Runs it in its turn, and always on the same thread, on which runtimes keep handles."""
        return work() if self._lanes == 1 else self._computer.submit(work).result()

    @contextmanager
    def lane(self) -> Iterator[Stream]:
        """Makes the GPU current, and lends a stream. The block ends when its work has."""
        stream = self._free.get()
        try:
            with on_device(self._device_id):
                try:
                    yield stream
                finally:
                    stream.synchronize()
        finally:
            self._free.put(stream)

    def upload(self, stream: Stream, tensor: Tensor) -> CudaTensor:
        """On this GPU and aligned, for the stream's later work. It is copied only if need be."""
        if not isinstance(tensor, CudaTensor):
            tensor = self._pinned(on_host(tensor))
        elif tensor.device_id == self._device_id and _is_aligned(tensor.pointer):
            stream.wait_for(tensor)
            return tensor
        copy = CudaTensor.empty(tensor.shape, tensor.dtype, self._device_id)
        stream.copy(copy, tensor)
        return copy

    def download(self, stream: Stream, tensor: Tensor) -> Array:
        """Its values arrive with the stream's work."""
        if not isinstance(tensor, CudaTensor):
            return on_host(tensor)
        array: Array = self._empty_output(tensor.shape, tensor.dtype)
        stream.copy(array, tensor)
        return array

    def _pinned(self, array: Array) -> Array:
        """A batch of several requests has been gathered there already."""
        if self.empty is None or is_pinned(array):
            return array
        pinned = self.empty(array.shape, array.dtype)
        pinned[...] = array
        return pinned


class _Plain:
    def __init__(self, execute: Callable[[Batch], None]) -> None:
        self._execute = execute

    def execute(self, requests: Batch) -> None:
        self._execute(requests)


class Overlapping:
    """A host spares itself the event loop, and calls `run` on the `threads`."""

    is_pipelined = True

    def __init__(
        self, execute: Callable[[Batch], None], threads: ThreadPoolExecutor, lanes: int
    ) -> None:
        self.max_concurrency = lanes
        self.run = execute
        self.threads = threads

    async def execute(self, requests: Batch) -> None:
        await asyncio.wrap_future(self.threads.submit(self.run, requests))


def _is_aligned(pointer: int) -> bool:
    return pointer != 0 and pointer % _ALIGNMENT == 0


def _lanes(model: ModelContext) -> int:
    text = model.parameters.get("max_batches_in_flight", str(_MOST_LANES)).strip()
    if text not in map(str, range(1, _MOST_LANES + 1)):
        raise invalid(f"'max_batches_in_flight' is {text!r}; use 1 to {_MOST_LANES}")
    # A sequence's step needs the one before it, and the server times only a plain `execute`.
    is_serial = model.config.HasField("sequence_batching") or model.execute_timeout_secs
    return 1 if is_serial else int(text)
