"""One instance: a context for each of its profiles, and a stream for each batch in flight.

A batch is uploaded, computed and downloaded on its own stream. Only the computing takes turns: a
lock orders it on the host and an event on the GPU, so the contexts never run two batches at once.
"""

import asyncio
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Literal

import numpy as np

from tritoncore.backend import Array, Batch, InstanceContext, Tensor, on_host
from tritoncore.backend.cuda import CudaTensor, Event, Stream, is_pinned, on_device, pinned_empty
from tritoncore_tensorrt.context import Buffer, Context, allocate
from tritoncore_tensorrt.engine import Binding, Engine
from tritoncore_tensorrt.graphs import Captured, Graphs
from tritoncore_tensorrt.model import fixed_rows, unbatched_inputs
from tritoncore_tensorrt.options import Shape, allocation_strategy, batches_in_flight, invalid
from tritoncore_tensorrt.profiles import Extents, choose, select

_ALIGNMENT = 256
_PRIORITIES: tuple[Literal["default", "highest", "lowest"], ...] = ("default", "highest", "lowest")


class Instance:
    def __init__(self, instance: InstanceContext, engine: Engine) -> None:
        self._model = instance.model
        self._engine = engine
        self._device_id = engine.device_id
        self.lanes = batches_in_flight(instance.model)
        self._profiles = select(engine.profiles, list(instance.group.profile))
        self._contexts: dict[int, Context] = {}
        self._last_choice: tuple[Extents, int] | None = None
        self._fixed_rows = fixed_rows(engine) if instance.model.config.max_batch_size else 0
        policy = instance.model.config.optimization
        self._pin_inputs = policy.input_pinned_memory.enable
        self._pin_outputs = policy.output_pinned_memory.enable
        self._empty = (
            partial(pinned_empty, device_id=engine.device_id) if self._pin_inputs else None
        )
        priority, spins = _PRIORITIES[policy.priority], policy.cuda.busy_wait_events
        self._streams = [
            Stream(engine.device_id, priority=priority, busy_wait=spins) for _ in range(self.lanes)
        ]
        self._free: SimpleQueue[Stream] = SimpleQueue()
        for stream in self._streams:
            self._free.put(stream)
        self._turn = threading.Lock()
        self._computed = Event(engine.device_id)
        self._graphs = Graphs(engine, self._streams[0], instance.model.logger)

    def open(self) -> None:
        config = self._model.config
        unbatched = unbatched_inputs(config)
        limits = [self._engine.batch_limit(profile, unbatched) for profile in self._profiles]
        if all(limit is not None and limit < config.max_batch_size for limit in limits):
            raise invalid(
                f"max_batch_size is {config.max_batch_size}, but the optimisation profiles "
                f"{[profile.index for profile in self._profiles]} take batches of at most {limits}"
            )
        strategy = allocation_strategy(self._model)
        for profile in self._profiles:
            self._contexts[profile.index] = Context(
                self._engine, profile, self._streams[0], strategy
            )
        if config.optimization.cuda.graphs:
            self._graphs.capture(config, self._profiles)

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._computed.close)
            for stream in self._streams:
                stack.enter_context(stream)
            self._graphs.close()
            for context in self._contexts.values():
                context.close()

    def execute(self, requests: Batch) -> None:
        stay = all(request.device_outputs for request in requests)
        infer = self._infer_padded if self._fixed_rows > 1 else self._infer
        with on_device(self._device_id):
            requests.run(partial(infer, requests.output_names(), stay), self._empty)

    def _infer_padded(
        self, wanted: list[str], stay: bool, inputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """For a plan that takes only full batches. The rest is zeros, which are valid indices."""
        rows = next(iter(inputs.values())).shape[0]
        if rows < self._fixed_rows:
            inputs = {
                name: np.pad(
                    on_host(each), [(0, self._fixed_rows - rows)] + [(0, 0)] * len(each.shape[1:])
                )
                for name, each in inputs.items()
            }
        return {
            name: each.rows(0, rows) if isinstance(each, CudaTensor) else on_host(each)[:rows]
            for name, each in self._infer(wanted, stay, inputs).items()
        }

    def _infer(self, wanted: list[str], stay: bool, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        extents = {each.name: _extent(each, inputs) for each in self._engine.inputs}
        # Every buffer that queued work uses is held here until the stream is idle.
        buffers: dict[str, Buffer] = {}
        stream = self._free.get()
        try:
            for binding in self._engine.inputs:
                buffers[binding.name] = self._stage(stream, binding, inputs[binding.name])
            with self._computing(stream):
                if captured := self._graphs.find(extents):
                    self._launch(stream, captured, wanted, buffers)
                else:
                    self._enqueue(stream, extents, buffers)
            return {
                name: self._deliver(stream, buffers[name], stay)
                for name in wanted
                if name in buffers
            }
        finally:
            try:
                stream.synchronize()
            finally:
                self._free.put(stream)

    @contextmanager
    def _computing(self, stream: Stream) -> Iterator[None]:
        with self._turn:
            stream.follow(self._computed)
            try:
                yield
            finally:
                stream.record(self._computed)

    def _launch(
        self, stream: Stream, captured: Captured, wanted: list[str], buffers: dict[str, Buffer]
    ) -> None:
        """The graph's own buffers are the next batch's as soon as this one has had its turn."""
        for name, buffer in captured.inputs.items():
            stream.copy(buffer, buffers[name])
        stream.launch(captured.graph)
        for name, buffer in captured.outputs.items():
            if name in wanted:
                buffers[name] = CudaTensor.empty(buffer.shape, buffer.dtype, self._device_id)
                stream.copy(buffers[name], buffer)

    def _enqueue(self, stream: Stream, extents: Extents, buffers: dict[str, Buffer]) -> None:
        if self._last_choice is None or self._last_choice[0] != extents:
            self._last_choice = extents, choose(self._profiles, extents).index
        context = self._contexts[self._last_choice[1]]

        for binding in self._engine.outputs:
            # Inferring shapes already writes these, wherever they were bound last.
            if binding.is_shape_tensor:
                buffers[binding.name] = allocate(binding, binding.shape, self._device_id)
        context.bind(buffers)
        shapes = context.resolve(extents)
        outputs = {
            binding.name: allocate(binding, shape, self._device_id)
            for binding in self._engine.outputs
            if not binding.is_shape_tensor and (shape := shapes[binding.name]) is not None
        }
        buffers.update(outputs)
        context.bind(outputs)
        context.enqueue(stream)
        buffers.update(context.take_allocated(stream))

    def _stage(self, stream: Stream, binding: Binding, tensor: Tensor) -> Buffer:
        """The input, somewhere that TensorRT can read it."""
        if (
            isinstance(tensor, CudaTensor)
            and not binding.on_host
            and tensor.device_id == self._device_id
            and tensor.pointer
            and tensor.pointer % _ALIGNMENT == 0
        ):
            stream.wait_for(tensor)
            return tensor
        buffer = allocate(binding, tensor.shape, self._device_id)
        if isinstance(buffer, np.ndarray):
            buffer[...] = on_host(tensor)
        elif isinstance(tensor, CudaTensor):
            stream.copy(buffer, tensor)
        else:
            stream.copy(buffer, self._pinned(on_host(tensor)))
        return buffer

    def _pinned(self, array: Array) -> Array:
        """A batch of several requests has been gathered there already."""
        if self._empty is None or is_pinned(array):
            return array
        pinned = self._empty(array.shape, array.dtype)
        pinned[...] = array
        return pinned

    def _deliver(self, stream: Stream, buffer: Buffer, stay: bool) -> Tensor:
        """An output that the server may keep."""
        if isinstance(buffer, np.ndarray) or stay:
            return buffer
        if self._pin_outputs:
            target = pinned_empty(buffer.shape, buffer.dtype, self._device_id)
        else:
            target = np.empty(buffer.shape, buffer.dtype)
        stream.copy(target, buffer)
        return target


class Overlapping:
    """Gives an instance several batches at once, each on a thread."""

    def __init__(self, instance: Instance) -> None:
        self.max_concurrency = instance.lanes
        self._execute = instance.execute
        self._threads = ThreadPoolExecutor(instance.lanes, "tensorrt")
        self.close = self._threads.shutdown

    async def execute(self, requests: Batch) -> None:
        await asyncio.wrap_future(self._threads.submit(self._execute, requests))


def _extent(binding: Binding, inputs: Mapping[str, Tensor]) -> Shape:
    """Also makes sure that TensorRT, which trusts its buffers, will not read beyond this one."""
    name = binding.name
    tensor = inputs.get(name)
    if tensor is None:
        raise invalid(f"input '{name}' is missing; a TensorRT plan has no optional inputs")
    if tensor.dtype != binding.dtype:
        raise invalid(f"input '{name}' is {tensor.dtype}, but the plan takes {binding.dtype}")
    if binding.is_shape_tensor:
        return tuple(on_host(tensor).reshape(-1).tolist())
    return tensor.shape
