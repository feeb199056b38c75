"""One instance: a stream, and a context for each of its profiles. All on the instance's thread."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy as np

from tritoncore.backend import Batch, InstanceContext, Tensor, on_host
from tritoncore.backend.cuda import CudaTensor, Stream, pinned_empty
from tritoncore_tensorrt.context import Buffer, Context, allocate
from tritoncore_tensorrt.engine import Binding, Engine
from tritoncore_tensorrt.graphs import Captured, Graphs
from tritoncore_tensorrt.model import fixed_rows, unbatched_inputs
from tritoncore_tensorrt.options import Shape, allocation_strategy, invalid
from tritoncore_tensorrt.profiles import Extents, choose, select

_ALIGNMENT = 256
_PRIORITIES: tuple[Literal["default", "highest", "lowest"], ...] = ("default", "highest", "lowest")


class Instance:
    def __init__(self, instance: InstanceContext, engine: Engine) -> None:
        self._model = instance.model
        self._engine = engine
        self._device_id = engine.device_id
        self._profiles = select(engine.profiles, list(instance.group.profile))
        self._contexts: dict[int, Context] = {}
        self._last_choice: tuple[Extents, int] | None = None
        self._fixed_rows = fixed_rows(engine) if instance.model.config.max_batch_size else 0
        policy = instance.model.config.optimization
        self._pin_inputs = policy.input_pinned_memory.enable
        self._pin_outputs = policy.output_pinned_memory.enable
        self._stream = Stream(
            engine.device_id,
            priority=_PRIORITIES[policy.priority],
            busy_wait=policy.cuda.busy_wait_events,
        )
        self._graphs = Graphs(engine, self._stream, instance.model.logger)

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
            self._contexts[profile.index] = Context(self._engine, profile, self._stream, strategy)
        if config.optimization.cuda.graphs:
            self._graphs.capture(config, self._profiles)

    def close(self) -> None:
        with self._stream:
            self._graphs.close()
            for context in self._contexts.values():
                context.close()

    def execute(self, requests: Batch) -> None:
        stay = all(request.device_outputs for request in requests)
        infer = self._infer_padded if self._fixed_rows > 1 else self._infer
        requests.run(partial(infer, requests.output_names(), stay))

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
        try:
            if captured := self._graphs.find(extents):
                self._launch(captured, inputs)
                buffers.update(captured.outputs)
            else:
                self._enqueue(inputs, extents, buffers)
            return {
                name: self._deliver(buffers[name], stay, reused=captured is not None)
                for name in wanted
                if name in buffers
            }
        finally:
            self._stream.synchronize()

    def _launch(self, captured: Captured, inputs: Mapping[str, Tensor]) -> None:
        for name, buffer in captured.inputs.items():
            self._upload(buffer, inputs[name])
        self._stream.launch(captured.graph)

    def _enqueue(
        self, inputs: Mapping[str, Tensor], extents: Extents, buffers: dict[str, Buffer]
    ) -> None:
        if self._last_choice is None or self._last_choice[0] != extents:
            self._last_choice = extents, choose(self._profiles, extents).index
        context = self._contexts[self._last_choice[1]]

        for binding in self._engine.inputs:
            buffers[binding.name] = self._stage(binding, inputs[binding.name])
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
        context.enqueue()
        buffers.update(context.take_allocated())

    def _stage(self, binding: Binding, tensor: Tensor) -> Buffer:
        """The input, somewhere that TensorRT can read it."""
        if (
            isinstance(tensor, CudaTensor)
            and not binding.on_host
            and tensor.device_id == self._device_id
            and tensor.pointer
            and tensor.pointer % _ALIGNMENT == 0
        ):
            self._stream.wait_for(tensor)
            return tensor
        buffer = allocate(binding, tensor.shape, self._device_id)
        if isinstance(buffer, np.ndarray):
            buffer[...] = on_host(tensor)
        else:
            self._upload(buffer, tensor)
        return buffer

    def _upload(self, buffer: CudaTensor, tensor: Tensor) -> None:
        if not isinstance(tensor, CudaTensor):
            tensor = on_host(tensor)
            if self._pin_inputs:
                pinned = pinned_empty(tensor.shape, tensor.dtype, self._device_id)
                pinned[...] = tensor
                tensor = pinned
        self._stream.copy(buffer, tensor)

    def _deliver(self, buffer: Buffer, stay: bool, *, reused: bool) -> Tensor:
        """An output that the server may keep."""
        if isinstance(buffer, np.ndarray) or (stay and not reused):
            return buffer
        target: Buffer
        if stay:
            target = CudaTensor.empty(buffer.shape, buffer.dtype, self._device_id)
        elif self._pin_outputs:
            target = pinned_empty(buffer.shape, buffer.dtype, self._device_id)
        else:
            target = np.empty(buffer.shape, buffer.dtype)
        self._stream.copy(target, buffer)
        return target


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
