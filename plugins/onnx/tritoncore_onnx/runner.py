"""Runs one session on arrays in main memory."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tritoncore.backend import DTYPES, Array, Batch, Code, ServingError, Tensor, on_host
from tritoncore.backend.cuda import CudaTensor, check_device
from tritoncore_onnx.graph import DTYPE_BY_NUMBER, NUMBER_BY_DTYPE, Graph
from tritoncore_onnx.library import InvalidArgument, ort
from tritoncore_onnx.options import ModelOptions, invalid
from tritoncore_onnx.sessions import Session

_BF16, _BYTES = DTYPES["BF16"], DTYPES["BYTES"]


class Runner:
    """Keeps nothing from one run to the next, so an output is its reader's alone."""

    def __init__(
        self, session: Session, graph: Graph, options: ModelOptions, device_id: int | None = None
    ) -> None:
        self._session = session
        self._graph = graph
        self.run_options = partial(options.for_run, device_id)
        """Makes the options for one run. Setting their `terminate` stops it."""
        self._device_id = device_id
        self._string_outputs = {value.name for value in graph.outputs if value.dtype == _BYTES}
        self._bf16_outputs = {value.name for value in graph.outputs if value.dtype == _BF16}

    def run_batch(self, requests: Batch) -> None:
        names = requests.output_names()

        def model(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            options = self.run_options()
            requests.on_abandoned(partial(setattr, options, "terminate", True))
            return self.run(inputs, names, options)

        requests.run(model)

    def run(
        self, inputs: Mapping[str, Tensor], names: Sequence[str], options: Any = None
    ) -> dict[str, Tensor]:
        if not names:
            return {}  # To ONNX Runtime, none would mean all.
        options = options or self.run_options()
        try:
            if not self._bf16_outputs.isdisjoint(names):
                return self._run_bound(inputs, names, options)
            feeds = {name: _feed(name, on_host(tensor)) for name, tensor in inputs.items()}
            results = self._session.run(names, feeds, options)
        except Exception as error:  # ONNX Runtime's errors have no closer base.
            raise self.failure(error, inputs, options) from None
        outputs: dict[str, Any] = dict(zip(names, results, strict=True))
        for name in self._string_outputs.intersection(names):
            outputs[name] = _encode(outputs[name])
        return outputs

    def _run_bound(
        self, inputs: Mapping[str, Tensor], names: Sequence[str], options: Any
    ) -> dict[str, Tensor]:
        """Plain `run` cannot give BF16."""
        binding = self._session.io_binding()
        placed = {name: contiguous(tensor) for name, tensor in inputs.items()}
        bind_inputs(binding, placed)
        for name in names:
            binding.bind_output(name, "cpu")
        self._session.run_with_iobinding(binding, options)
        return dict(zip(names, map(to_array, binding.get_outputs()), strict=True))

    def failure(self, error: Exception, inputs: Mapping[str, Tensor], options: Any) -> ServingError:
        if isinstance(error, ServingError):
            return error
        if options.terminate:
            return ServingError("the run was stopped", Code.CANCELLED)
        if self._device_id is not None:
            check_device(self._device_id)
        return self._explain(error, inputs)

    def _explain(self, error: Exception, inputs: Mapping[str, Tensor]) -> ServingError:
        """Tells a caller's mistake from the model's, as far as the graph allows."""
        seen: dict[str, tuple[str, int]] = {}
        for value in self._graph.inputs:
            given = inputs[value.name].shape if value.name in inputs else ()
            for axis, size in zip(value.shape or (), given, strict=False):
                if isinstance(axis, str):
                    other, other_size = seen.setdefault(axis, (value.name, size))
                    if size != other_size:
                        return invalid(
                            f"inputs '{other}' and '{value.name}' must agree in the dimension "
                            f"'{axis}', but have {other_size} and {size}"
                        )
        code = Code.INVALID_ARGUMENT if isinstance(error, InvalidArgument) else Code.INTERNAL
        return ServingError(f"ONNX Runtime failed: {str(error).strip()}", code)


def bind_inputs(binding: Any, inputs: Mapping[str, Array | CudaTensor]) -> None:
    """It takes only their addresses, so they must be contiguous and outlive the run."""
    for name, tensor in inputs.items():
        if isinstance(tensor, CudaTensor):
            device, pointer = ("cuda", tensor.device_id), tensor.pointer
        else:
            device, pointer = ("cpu", 0), tensor.ctypes.data
        binding.bind_input(name, *device, NUMBER_BY_DTYPE[tensor.dtype], tensor.shape, pointer)


def contiguous(tensor: Tensor) -> Array:
    return np.asarray(on_host(tensor), order="C")


def _feed(name: str, array: Array) -> Any:
    dtype = array.dtype
    if dtype.hasobject:
        # Given bytes, ONNX Runtime would take their repr for the text.
        try:
            return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
        except UnicodeDecodeError as error:
            raise invalid(f"input '{name}' must be UTF-8, as ONNX strings are: {error}") from None
    if dtype == _BF16:
        words = np.asarray(array, order="C").view(np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(words, NUMBER_BY_DTYPE[_BF16])
    return array


def _encode(strings: Array) -> Array:
    return np.array([item.encode() for item in strings.flat], object).reshape(strings.shape)


def to_array(value: Any) -> Array:
    """Copies: the value may be one of the inputs, whose memory the binding does not own."""
    dtype = DTYPE_BY_NUMBER[value.element_type()]
    if dtype.hasobject:
        return _encode(value.numpy())
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
