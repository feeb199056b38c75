"""An instance on a GPU. Its session sees tensors that are there already, through an I/O binding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tritoncore.backend import DTYPES, Array, Batch, InstanceContext, ServingError, Tensor
from tritoncore.backend.cuda import CudaTensor, Pipeline
from tritoncore_onnx.graph import DTYPE_BY_NUMBER, Graph, Value
from tritoncore_onnx.options import ModelOptions
from tritoncore_onnx.runner import Runner, bind_inputs, contiguous, to_array
from tritoncore_onnx.sessions import open_session

MOST_GRAPHS = 32
_NO_GRAPH = -1


@dataclass
class _Recording:
    """A CUDA graph replays its addresses, so it has inputs of its own, and keeps its outputs."""

    number: int
    inputs: dict[str, CudaTensor]
    binding: Any


class GpuInstance:
    def __init__(
        self,
        instance: InstanceContext,
        path: Path,
        graph: Graph,
        options: ModelOptions,
        threads: int,
    ) -> None:
        assert instance.device_id is not None
        self._gpu = instance.device_id
        config = instance.model.config
        self._string_inputs = _strings(graph.inputs + graph.initializers)
        self._string_outputs = _strings(graph.outputs)
        self._uses_graphs = options.uses_cuda_graphs()
        try:
            self._open(path, options, threads)
        except ServingError as error:
            if not self._uses_graphs:
                raise
            # Graphs need every operator to be on the GPU, and no control flow.
            self._uses_graphs = False
            self._open(path, options, threads)
            instance.model.logger.warning("%s has no CUDA graphs: %s", instance.name, error)
        self.provider = self._session.get_providers()[0]
        self._runner = Runner(self._session, graph, options, self._gpu)
        states = [state.output_name for state in config.sequence_batching.state]
        self._outputs = sorted({*(each.name for each in config.output), *states})
        self._recordings: dict[object, _Recording] = {}
        # While ONNX Runtime captures a graph, the driver refuses other threads' allocations.
        self.pipeline = Pipeline(instance, overlaps=not (self._uses_graphs or self._string_inputs))

    def _open(self, path: Path, options: ModelOptions, threads: int) -> None:
        session = open_session(path, options, threads, self._gpu, cuda_graphs=self._uses_graphs)
        # Where only operators on the CPU read or write a tensor, a trip to the GPU is a detour.
        self._host_inputs = _on_host(session.get_inputs(), session.get_input_memory_infos())
        self._host_outputs = _on_host(session.get_outputs(), session.get_output_memory_infos())
        self._host_inputs |= self._string_inputs
        self._host_outputs |= self._string_outputs
        if self._uses_graphs and (on_host := self._host_inputs | self._host_outputs):
            raise ServingError(f"'{min(on_host)}' is read or written on the CPU")
        self._session = session

    def close(self) -> None:
        """Frees the session now, on this thread, whoever still refers to the instance."""
        self.pipeline.close()
        self._recordings.clear()
        del self._session, self._runner

    def execute(self, requests: Batch) -> None:
        if self._string_inputs:  # A binding cannot take them.
            self._runner.run_batch(requests)
        else:
            self.pipeline.run(requests, partial(self._compute, requests), self._host_inputs)

    def _compute(self, requests: Batch, given: dict[str, Tensor]) -> dict[str, Tensor]:
        if not (names := requests.output_names()):
            return {}
        inputs = {n: t if isinstance(t, CudaTensor) else contiguous(t) for n, t in given.items()}
        options = self._runner.run_options()
        recording = self._recording_for(inputs) if self._uses_graphs else None
        if self._uses_graphs:
            number = recording.number if recording else _NO_GRAPH
            options.add_run_config_entry("gpu_graph_id", str(number))
        if recording is None:
            requests.on_abandoned(partial(setattr, options, "terminate", True))
        try:
            binding = recording.binding if recording else self._bind(inputs, names)
            self._session.run_with_iobinding(binding, options)
        except Exception as error:  # ONNX Runtime's errors have no closer base.
            raise self._runner.failure(error, inputs, options) from None
        values = dict(
            zip(self._outputs if recording else names, binding.get_outputs(), strict=True)
        )
        return {name: self._take(name, values[name], inputs, bool(recording)) for name in names}

    def _recording_for(self, inputs: Mapping[str, Any]) -> _Recording | None:
        """With the values copied in. ONNX Runtime captures it during its first run."""
        key = frozenset((name, tensor.shape) for name, tensor in inputs.items())
        if not all(isinstance(tensor, CudaTensor) for tensor in inputs.values()):
            return None
        if recording := self._recordings.get(key):
            for name, tensor in inputs.items():
                recording.inputs[name].write(tensor)
        elif len(self._recordings) < MOST_GRAPHS:
            own = {name: CudaTensor.copy_of(tensor, self._gpu) for name, tensor in inputs.items()}
            recording = _Recording(len(self._recordings), own, self._bind(own, self._outputs))
            self._recordings[key] = recording
        return recording

    def _bind(self, inputs: Mapping[str, Array | CudaTensor], names: Sequence[str]) -> Any:
        binding = self._session.io_binding()
        bind_inputs(binding, inputs)
        for name in names:
            place = ("cpu",) if name in self._host_outputs else ("cuda", self._gpu)
            binding.bind_output(name, *place)
        return binding

    def _take(self, name: str, value: Any, inputs: Mapping[str, Tensor], is_reused: bool) -> Tensor:
        if name in self._host_outputs or 0 in value.shape():
            return to_array(value)
        dtype, owner = DTYPE_BY_NUMBER[value.element_type()], (value, self._session)
        tensor = CudaTensor(value.data_ptr(), value.shape(), dtype, self._gpu, owner)
        is_an_input = any(getattr(each, "pointer", 0) == tensor.pointer for each in inputs.values())
        return CudaTensor.copy_of(tensor, self._gpu) if is_reused or is_an_input else tensor


def _on_host(tensors: Sequence[Any], places: Sequence[Any]) -> set[str]:
    pairs = zip(tensors, places, strict=True)
    return {tensor.name for tensor, place in pairs if place.name in ("Cpu", "CudaPinned")}


def _strings(values: Sequence[Value]) -> set[str]:
    return {value.name for value in values if value.dtype == DTYPES["BYTES"]}
