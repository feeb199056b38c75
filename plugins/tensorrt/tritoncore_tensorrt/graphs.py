"""CUDA graphs: a whole run captured once for given shapes, and then launched in one call.

A graph freezes its addresses and its context's state. So each has a context of its own, and all
the graphs of an instance, which run one at a time, share one set of buffers.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tritoncore.backend import DTYPES, ModelConfig, ServingError
from tritoncore.backend.cuda import CudaTensor, Graph, Stream, check_device
from tritoncore_tensorrt.context import Context
from tritoncore_tensorrt.engine import Binding, Engine
from tritoncore_tensorrt.model import unbatched_inputs
from tritoncore_tensorrt.options import Shape, invalid
from tritoncore_tensorrt.profiles import Extents, Profile, choose

_SIZES_WITHOUT_BATCHER = (2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class _Spec:
    shapes: dict[str, Shape]
    rows: range
    """The batch sizes that it serves, the smaller ones padded; empty for its own shapes alone."""


@dataclass(frozen=True)
class Captured:
    graph: Graph
    inputs: dict[str, CudaTensor]
    outputs: dict[str, CudaTensor]


class Graphs:
    def __init__(self, engine: Engine, stream: Stream, logger: logging.Logger) -> None:
        self._engine = engine
        self._stream = stream
        self._logger = logger
        self._contexts: list[Context] = []
        self._buffers: dict[str, CudaTensor] = {}
        self._by_shapes: dict[tuple[Shape, ...], Captured] = {}

    def find(self, extents: Extents) -> Captured | None:
        """`extents` must be in the order of the engine's inputs."""
        return self._by_shapes.get(tuple(extents.values()))

    def capture(self, config: ModelConfig, profiles: Sequence[Profile]) -> None:
        """Shapes that cannot be captured cost a warning, and run in the ordinary way."""
        engine = self._engine
        if any(each.is_shape_tensor or each.on_host for each in engine.inputs + engine.outputs):
            self._logger.warning("no CUDA graphs: the plan has shape tensors")
            return
        if config.optimization.cuda.graph_spec:
            specs = _listed_specs(config, engine.inputs, self._logger)
        else:
            specs = _default_specs(config, engine.inputs, profiles)
        if not specs:
            self._logger.warning("no CUDA graphs: variable sizes need optimization.cuda.graph_spec")
            return
        scratch = CudaTensor.empty((engine.scratch_bytes,), DTYPES["UINT8"], engine.device_id)
        # The largest goes first, so that the others fit in its buffers.
        for spec in sorted(specs, key=lambda spec: -sum(map(math.prod, spec.shapes.values()))):
            context = Context(engine, choose(profiles, spec.shapes), self._stream, scratch=scratch)
            self._contexts.append(context)
            try:
                self._capture(spec, context)
            except ServingError as error:
                check_device(engine.device_id)
                self._contexts.pop().close()
                self._logger.warning("no CUDA graph for the shapes %s: %s", spec.shapes, error)

    def close(self) -> None:
        for captured in self._by_shapes.values():
            captured.graph.close()
        for context in self._contexts:
            context.close()
        self._by_shapes.clear()
        self._buffers.clear()

    def _capture(self, spec: _Spec, context: Context) -> None:
        inputs = {
            each.name: self._buffer(each, spec.shapes[each.name]) for each in self._engine.inputs
        }
        shapes = context.resolve(spec.shapes)
        outputs = {}
        for binding in self._engine.outputs:
            if (shape := shapes[binding.name]) is None:
                raise ServingError(f"the shape of output '{binding.name}' depends on the data")
            outputs[binding.name] = self._buffer(binding, shape)
        context.bind(inputs | outputs)
        try:
            # The first run after a change of shapes does work that cannot be captured.
            context.enqueue(self._stream)
        finally:
            self._stream.synchronize()
        graph = self._stream.capture(lambda: context.enqueue(self._stream))

        self._by_shapes[tuple(spec.shapes.values())] = Captured(graph, inputs, outputs)
        if any(tensor.shape[:1] != (spec.rows.stop,) for tensor in outputs.values()):
            return  # Its rows are not the batch's, so padding could not be cut off again.
        for rows in spec.rows:
            head = _head(inputs, rows)
            key = tuple(tensor.shape for tensor in head.values())
            self._by_shapes.setdefault(key, Captured(graph, head, _head(outputs, rows)))

    def _buffer(self, binding: Binding, shape: Shape) -> CudaTensor:
        shared = self._buffers.get(binding.name)
        if shared is None or math.prod(shared.shape) < math.prod(shape):
            # Zeros, since padding rows are run too, and may be indices.
            zeros = np.zeros(shape, binding.dtype)
            shared = self._buffers[binding.name] = CudaTensor.copy_of(zeros, self._engine.device_id)
        return shared.view(0, shape, binding.dtype)


def _head(tensors: Mapping[str, CudaTensor], rows: int) -> dict[str, CudaTensor]:
    return {name: tensor.rows(0, rows) for name, tensor in tensors.items()}


def _default_specs(
    config: ModelConfig, inputs: list[Binding], profiles: Sequence[Profile]
) -> list[_Spec]:
    """Triton's choice of batch sizes. Each graph also serves the sizes down to the one before."""
    limit = config.max_batch_size
    if unbatched_inputs(config) or any(-1 in each.shape[1 if limit else 0 :] for each in inputs):
        return []
    if not limit:
        return [_Spec({each.name: each.shape for each in inputs}, range(0))]
    preferred: Sequence[int] = _SIZES_WITHOUT_BATCHER
    if config.HasField("dynamic_batching"):
        preferred = config.dynamic_batching.preferred_batch_size
    elif config.HasField("sequence_batching"):
        preferred = config.sequence_batching.oldest.preferred_batch_size
    specs, previous = [], 0
    for size in sorted({1, limit, *(size for size in preferred if size < limit)}):
        shapes = {each.name: (size, *each.shape[1:]) for each in inputs}
        if any(not profile.misfit(shapes) for profile in profiles):
            specs.append(_Spec(shapes, range(previous + 1, size)))
            previous = size
    return specs


def _listed_specs(
    config: ModelConfig, inputs: list[Binding], logger: logging.Logger
) -> list[_Spec]:
    unbatched = unbatched_inputs(config)
    names = [each.name for each in inputs]
    specs = []
    for entry in config.optimization.cuda.graph_spec:
        size = entry.batch_size
        if sorted(entry.input) != sorted(names):
            raise invalid(f"a graph_spec has the inputs {sorted(entry.input)}, not {names}")
        if not min(1, config.max_batch_size) <= size <= config.max_batch_size:
            raise invalid(
                f"a graph_spec has the batch_size {size}, "
                f"but max_batch_size is {config.max_batch_size}"
            )
        shapes = {
            name: (*([size] if size and name not in unbatched else []), *entry.input[name].dim)
            for name in names
        }
        rows = range(0)
        if entry.HasField("graph_lower_bound"):
            bound = entry.graph_lower_bound
            if not unbatched:
                rows = range(max(bound.batch_size, 1), size)
            if unbatched or any(bound.input[name] != entry.input.get(name) for name in bound.input):
                logger.warning(
                    "graph_lower_bound pads only whole rows; other smaller shapes run without "
                    "a graph, since padding them would change the results"
                )
        specs.append(_Spec(shapes, rows))
    return specs
