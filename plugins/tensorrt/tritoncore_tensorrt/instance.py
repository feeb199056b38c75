"""One instance: a context for each of its profiles, and a stream for each batch in flight.

A batch is uploaded, computed and downloaded on its own stream. Only the computing takes turns: a
lock orders it on the host and an event on the GPU, so the contexts never run two batches at once.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Literal

import numpy as np

from tritoncore.backend import Batch, InstanceContext, Tensor, on_host
from tritoncore.backend.cuda import CudaTensor, Event, Pipeline, Stream, pinned_empty
from tritoncore_tensorrt.context import Buffer, Context, allocate
from tritoncore_tensorrt.engine import Binding, Engine
from tritoncore_tensorrt.graphs import Captured, Graphs
from tritoncore_tensorrt.model import fixed_rows, unbatched_inputs
from tritoncore_tensorrt.options import Shape, allocation_strategy, invalid
from tritoncore_tensorrt.profiles import Extents, choose, select

_PRIORITIES: tuple[Literal["default", "highest", "lowest"], ...] = ("default", "highest", "lowest")


class PlanInstance:
    def __init__(self, instance: InstanceContext, engine: Engine) -> None:
        self._model = instance.model
        self._engine = engine
        self._device_id = engine.device_id
        self._profiles = select(engine.profiles, list(instance.group.profile))
        self._contexts: dict[int, Context] = {}
        self._last_choice: tuple[Extents, int] | None = None
        self._fixed_rows = fixed_rows(engine) if instance.model.config.max_batch_size else 0
        policy = instance.model.config.optimization
        priority, spins = _PRIORITIES[policy.priority], policy.cuda.busy_wait_events
        new_stream = partial(Stream, priority=priority, busy_wait=spins)
        self.pipeline = Pipeline(instance, new_stream=new_stream)
        self._turn = threading.Lock()
        self._computed = Event(engine.device_id)
        with self.pipeline.lane() as stream:
            self._graphs = Graphs(engine, stream, instance.model.logger)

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
        with self.pipeline.lane() as stream:
            for profile in self._profiles:
                self._contexts[profile.index] = Context(self._engine, profile, stream, strategy)
        if config.optimization.cuda.graphs:
            self._graphs.capture(config, self._profiles)

    def close(self) -> None:
        self.pipeline.close()
        self._graphs.close()
        for context in self._contexts.values():
            context.close()
        self._computed.close()

    def execute(self, requests: Batch) -> None:
        infer = self._infer_padded if self._fixed_rows > 1 else self._infer
        wanted, staying = requests.output_names(), requests.device_outputs()
        requests.run(partial(infer, wanted, staying), self.pipeline.empty)

    def _infer_padded(
        self, wanted: list[str], staying: set[str], inputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """For a plan that takes only full batches. The rest is zeros, which are valid indices."""
        rows = next(iter(inputs.values())).shape[0]
        if rows < self._fixed_rows:
            inputs = {name: _pad(each, self._fixed_rows) for name, each in inputs.items()}
        return {
            name: each.rows(0, rows) if isinstance(each, CudaTensor) else on_host(each)[:rows]
            for name, each in self._infer(wanted, staying, inputs).items()
        }

    def _infer(
        self, wanted: list[str], staying: set[str], inputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        extents = {each.name: _extent(each, inputs) for each in self._engine.inputs}
        # Every buffer that queued work uses is held here until the stream is idle.
        buffers: dict[str, Buffer] = {}
        download = self.pipeline.download
        with self.pipeline.lane() as stream:
            for binding in self._engine.inputs:
                buffers[binding.name] = self._stage(stream, binding, inputs[binding.name])
            with self._computing(stream):
                if captured := self._graphs.find(extents):
                    self._launch(stream, captured, wanted, buffers)
                else:
                    self._enqueue(stream, extents, buffers)
            return {
                name: buffers[name] if name in staying else download(stream, buffers[name])
                for name in wanted
                if name in buffers
            }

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
        if not binding.on_host:
            return self.pipeline.upload(stream, tensor)
        buffer = pinned_empty(tensor.shape, binding.dtype, self._device_id)
        buffer[...] = on_host(tensor)
        return buffer


def _pad(tensor: Tensor, rows: int) -> Tensor:
    zeros = np.zeros((rows - tensor.shape[0], *tensor.shape[1:]), tensor.dtype)
    if isinstance(tensor, CudaTensor):
        return CudaTensor.concatenate([tensor, zeros])
    return np.concatenate([on_host(tensor), zeros])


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
