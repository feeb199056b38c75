"""A plan, loaded on one GPU and shared by the instances there."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tritoncore.backend import DTYPES, Code, ServingError
from tritoncore.backend.cuda import Stream, on_device
from tritoncore_tensorrt.library import Library
from tritoncore_tensorrt.options import Shape
from tritoncore_tensorrt.profiles import Bounds, Profile

# TensorRT's own `nptype` refuses BF16.
_DATATYPES = {
    "BOOL": "BOOL",
    "UINT8": "UINT8",
    "INT8": "INT8",
    "INT32": "INT32",
    "INT64": "INT64",
    "HALF": "FP16",
    "BF16": "BF16",
    "FLOAT": "FP32",
}


@dataclass(frozen=True, slots=True)
class Binding:
    """An input or an output."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    is_shape_tensor: bool
    on_host: bool


class Engine:
    def __init__(self, library: Library, plan: Any, source: Path, device_id: int) -> None:
        """The GPU must be current."""
        self.library = library
        self.device_id = device_id
        self._engine, self._runtime = library.deserialize(plan, source)
        self.inputs: list[Binding] = []
        self.outputs: list[Binding] = []
        try:
            for index in range(self._engine.num_io_tensors):
                name = self._engine.get_tensor_name(index)
                is_input = self._engine.get_tensor_mode(name).name == "INPUT"
                (self.inputs if is_input else self.outputs).append(self._read_binding(name))
            count = self._engine.num_optimization_profiles
            self.profiles = [self._read_profile(index) for index in range(count)]
        except BaseException:
            self.close()
            raise

    @property
    def scratch_bytes(self) -> int:
        """The working memory that a context needs, whatever its profile."""
        return int(self._engine.device_memory_size_v2)

    def batch_limit(self, profile: Profile, unbatched: Collection[str]) -> int | None:
        """The most rows that a profile takes; None if no input has a batch axis."""
        bounds = (limits for name, limits in profile.bounds.items() if name not in unbatched)
        return min((limits.max[0] for limits in bounds if limits.max), default=None)

    def create_context(self, profile: Profile, strategy: str, stream: Stream) -> Any:
        strategies = self.library.trt.ExecutionContextAllocationStrategy
        context = self._engine.create_execution_context(getattr(strategies, strategy))
        if context is None:
            raise self.library.failure(
                f"TensorRT could not create an execution context on GPU {self.device_id}"
            )
        if not profile.index:
            return context
        with suppress(RuntimeError):  # The reason is in the log.
            context.set_optimization_profile_async(profile.index, stream.handle)
            stream.synchronize()
            return context
        del context  # While its GPU is current.
        raise self.library.failure(f"TensorRT could not select profile {profile.index}")

    def close(self) -> None:
        with on_device(self.device_id):
            self._engine = None
            self._runtime = None

    def _read_binding(self, name: str) -> Binding:
        datatype = self._engine.get_tensor_dtype(name).name
        if datatype not in _DATATYPES:
            raise ServingError(
                f"the plan's tensor '{name}' is {datatype}, which the protocol cannot carry",
                Code.UNSUPPORTED,
            )
        for profile in range(self._engine.num_optimization_profiles):
            layout = self._engine.get_tensor_format(name, profile).name
            if layout != "LINEAR":
                raise ServingError(
                    f"the plan's tensor '{name}' has the format {layout}; "
                    "build the plan with linear inputs and outputs",
                    Code.UNSUPPORTED,
                )
        return Binding(
            name,
            DTYPES[_DATATYPES[datatype]],
            tuple(self._engine.get_tensor_shape(name)),
            self._engine.is_shape_inference_io(name),
            self._engine.get_tensor_location(name).name == "HOST",
        )

    def _read_profile(self, index: int) -> Profile:
        bounds = {}
        for binding in self.inputs:
            if binding.is_shape_tensor:
                # By position: the bindings have this method's keywords the wrong way round.
                limits = self._engine.get_tensor_profile_values(index, binding.name)
            elif -1 in binding.shape:
                limits = self._engine.get_tensor_profile_shape(binding.name, index)
            else:
                limits = [binding.shape] * 3
            bounds[binding.name] = Bounds(*map(tuple, limits))
        return Profile(index, bounds)
