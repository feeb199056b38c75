"""A TensorRT execution context on one profile. One thread uses it at a time."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from tritoncore.backend import DTYPES, Array, Code, ServingError
from tritoncore.backend.cuda import CudaTensor, Stream, pinned_empty
from tritoncore_tensorrt.engine import Binding, Engine
from tritoncore_tensorrt.options import Shape
from tritoncore_tensorrt.profiles import Extents, Profile

Buffer = Array | CudaTensor


def allocate(binding: Binding, shape: Shape, device_id: int) -> Buffer:
    if binding.on_host:
        return pinned_empty(shape, binding.dtype, device_id)
    return CudaTensor.empty(shape, binding.dtype, device_id)


class Context:
    """The caller keeps every buffer that it binds until the stream has been synchronised."""

    def __init__(
        self,
        engine: Engine,
        profile: Profile,
        stream: Stream,
        strategy: str = "USER_MANAGED",
        scratch: CudaTensor | None = None,
    ) -> None:
        self._engine = engine
        self._context = engine.create_context(profile, strategy, stream)
        self._scratch = scratch
        if scratch is not None:
            self._context.set_device_memory(scratch.pointer, scratch.nbytes)
        self._extents: Extents | None = None
        self._output_shapes: dict[str, Shape | None] = {}
        self._allocators: dict[str, Any] = {}

    def bind(self, buffers: Mapping[str, Buffer]) -> None:
        for name, buffer in buffers.items():
            address = buffer.ctypes.data if isinstance(buffer, np.ndarray) else buffer.pointer
            if not self._context.set_tensor_address(name, address):
                raise self._engine.library.failure(f"TensorRT refused the buffer for '{name}'")

    def resolve(self, extents: Extents) -> dict[str, Shape | None]:
        """The outputs' shapes; None where the data decides. Bind any shape tensors first."""
        if extents == self._extents:
            return self._output_shapes
        self._extents = None
        failure = self._engine.library.failure
        for binding in self._engine.inputs:
            shape = extents[binding.name]
            if -1 in binding.shape and not self._context.set_input_shape(binding.name, shape):
                raise failure(
                    f"TensorRT refused the shape {list(shape)} for input '{binding.name}'",
                    Code.INVALID_ARGUMENT,
                )
        try:
            missing = self._context.infer_shapes()
        except RuntimeError:
            raise failure("the inputs' shapes do not go together", Code.INVALID_ARGUMENT) from None
        if missing:
            raise failure(f"TensorRT lacks the shapes of the inputs {missing}")

        self._output_shapes = {}
        for name in (binding.name for binding in self._engine.outputs):
            shape = tuple(self._context.get_tensor_shape(name))
            if -1 in shape and name not in self._allocators:
                allocator = _allocator_class(self._engine.library.trt)(self._engine.device_id)
                if not self._context.set_output_allocator(name, allocator):
                    raise failure(f"TensorRT refused an allocator for output '{name}'")
                self._allocators[name] = allocator
            self._output_shapes[name] = None if name in self._allocators else shape
        self._extents = extents
        return self._output_shapes

    def enqueue(self, stream: Stream) -> None:
        for allocator in self._allocators.values():
            allocator.reset()
        started = self._context.execute_async_v3(stream.handle)
        for allocator in self._allocators.values():
            if allocator.error:
                raise allocator.error
        if not started:
            raise self._engine.library.failure("TensorRT could not run the model")

    def take_allocated(self, stream: Stream) -> dict[str, CudaTensor]:
        """The outputs whose shapes the data decided. It waits for the run, if there are any."""
        if not self._allocators:
            return {}
        stream.synchronize()
        outputs = {}
        for binding in self._engine.outputs:
            if allocator := self._allocators.get(binding.name):
                if allocator.shape is None:
                    raise ServingError(f"TensorRT gave no shape for output '{binding.name}'")
                outputs[binding.name] = allocator.take(binding.dtype)
        return outputs

    def close(self) -> None:
        self._context = self._scratch = None
        self._allocators.clear()


@cache
def _allocator_class(trt: Any) -> Any:
    """Made late, because its base exists only once TensorRT has been imported."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self, device_id: int) -> None:
            super().__init__()
            self._device_id = device_id
            self.reset()

        def reset(self) -> None:
            self.error: Exception | None = None
            self.shape: Shape | None = None
            # All are kept, since queued work may still use one that has been replaced.
            self._blocks: list[CudaTensor] = []

        def take(self, dtype: np.dtype[Any]) -> CudaTensor:
            assert self.shape is not None
            block = self._blocks[-1] if self._blocks else self._bytes(0)
            self._blocks = []
            return block.view(0, self.shape, dtype)

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            # The bindings would print an exception and carry on.
            try:
                block = self._bytes(size + alignment)
                offset = -block.pointer % max(alignment, 1)
                self._blocks.append(block.view(offset, (size,), block.dtype))
            except Exception as error:
                self.error = error
                return 0
            return self._blocks[-1].pointer

        def notify_shape(self, name: str, dims: Any) -> None:
            self.shape = tuple(dims)

        def _bytes(self, size: int) -> CudaTensor:
            return CudaTensor.empty((size,), DTYPES["UINT8"], self._device_id)

    return Allocator
