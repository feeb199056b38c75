"""Runs one session on the server's tensors.

Most batches go through plain `run`. An I/O binding is used for what `run` cannot do: BF16 outputs,
and tensors that are, or are to stay, in a GPU's memory.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tritoncore.backend import DTYPES, Array, Code, ServingError, Tensor, on_host
from tritoncore.backend.cuda import CudaTensor, check_device, pinned_empty
from tritoncore_onnx.graph import DTYPE_BY_NUMBER, NUMBER_BY_DTYPE, Graph
from tritoncore_onnx.library import InvalidArgument, ort
from tritoncore_onnx.options import ModelOptions, invalid
from tritoncore_onnx.sessions import Session

_BF16, _BYTES = DTYPES["BF16"], DTYPES["BYTES"]
_DEVICE_ALIGNMENT = 256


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
        self.empty = None if device_id is None else partial(pinned_empty, device_id=device_id)
        """Makes the arrays that a batch is gathered in."""
        self._string_outputs = {value.name for value in graph.outputs if value.dtype == _BYTES}
        self._bf16_outputs = {value.name for value in graph.outputs if value.dtype == _BF16}
        inputs = graph.inputs + graph.initializers
        self._takes_strings = any(value.dtype == _BYTES for value in inputs)

    def run(
        self,
        inputs: Mapping[str, Tensor],
        names: Sequence[str],
        options: Any = None,
        *,
        on_device: bool = False,
    ) -> dict[str, Tensor]:
        """With `on_device`, a GPU session leaves the outputs on its GPU where it can."""
        if not names:
            return {}  # To ONNX Runtime, none would mean all.
        options = options or self.run_options()
        # A binding cannot take strings.
        on_gpu = self._device_id is not None and not self._takes_strings
        try:
            if not self._bf16_outputs.isdisjoint(names) or (
                on_gpu and (on_device or any(isinstance(t, CudaTensor) for t in inputs.values()))
            ):
                return self._run_bound(inputs, names, options, on_device=on_gpu and on_device)
            feeds = {name: _feed(name, on_host(tensor)) for name, tensor in inputs.items()}
            results = self._session.run(names, feeds, options)
        except ServingError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no closer base.
            if options.terminate:
                raise ServingError("the run was stopped", Code.CANCELLED) from None
            if self._device_id is not None:
                check_device(self._device_id)
            raise self._explain(error, inputs) from None
        outputs: dict[str, Any] = dict(zip(names, results, strict=True))
        for name in self._string_outputs.intersection(names):
            outputs[name] = _encode(outputs[name])
        return outputs

    def _run_bound(
        self, inputs: Mapping[str, Tensor], names: Sequence[str], options: Any, *, on_device: bool
    ) -> dict[str, Tensor]:
        binding = self._session.io_binding()
        # The binding holds only addresses; this keeps their memory until the run has ended.
        placed = {name: self._place(tensor) for name, tensor in inputs.items()}
        for name, tensor in placed.items():
            if isinstance(tensor, CudaTensor):
                device, pointer = ("cuda", tensor.device_id), tensor.pointer
            else:
                device, pointer = ("cpu", 0), tensor.ctypes.data
            binding.bind_input(name, *device, NUMBER_BY_DTYPE[tensor.dtype], tensor.shape, pointer)
        staying = set(names) - self._string_outputs if on_device else set()
        for name in names:
            binding.bind_output(name, *(("cuda", self._device_id) if name in staying else ("cpu",)))
        self._session.run_with_iobinding(binding, options)
        return {
            name: self._on_gpu(value, placed) if name in staying else _to_array(value)
            for name, value in zip(names, binding.get_outputs(), strict=True)
        }

    def _place(self, tensor: Tensor) -> Array | CudaTensor:
        """The tensor, ready and contiguous, in memory that the session can read."""
        if self._device_id is None or not isinstance(tensor, CudaTensor) or not tensor.nbytes:
            return np.asarray(on_host(tensor), order="C")
        if tensor.device_id != self._device_id or tensor.pointer % _DEVICE_ALIGNMENT:
            return CudaTensor.copy_of(tensor, self._device_id)
        tensor.wait()
        return tensor

    def _on_gpu(self, value: Any, inputs: object) -> Tensor:
        assert self._device_id is not None
        shape, dtype = value.shape(), DTYPE_BY_NUMBER[value.element_type()]
        if 0 in shape:
            return np.empty(shape, dtype)
        # A run returns with its stream synchronised. The memory belongs to the session's arena,
        # or to an input that the graph passed straight through.
        owner = (value, self._session, inputs)
        return CudaTensor(value.data_ptr(), shape, dtype, self._device_id, owner)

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


def _to_array(value: Any) -> Array:
    """Copies: the value may be one of the inputs, whose memory the binding does not own."""
    dtype = DTYPE_BY_NUMBER[value.element_type()]
    if dtype.hasobject:
        return _encode(value.numpy())
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
