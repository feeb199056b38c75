"""A model's inputs and outputs: what a request must look like, and `reshape` both ways."""

import math
from collections.abc import Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy import ndarray

from tritoncore.config.options import ModelOptions
from tritoncore.config.schema import ModelConfig, ModelInput, ModelOutput
from tritoncore.config.tensors import any_rank_names, translate
from tritoncore.errors import ServingError, invalid
from tritoncore.tensors import (
    CONFIG_DTYPES,
    DATATYPES,
    DeviceTensor,
    Tensor,
    on_host,
    sample_of,
)

Shape = tuple[int, ...]
_NUMERIC = frozenset(dtype for dtype in DATATYPES if not dtype.hasobject)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"


def _matches(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (-1, size) for size, wanted in zip(shape, pattern, strict=True)
    )


class _Port:
    """One input or output. Its shapes start with -1 if it has a batch axis."""

    def __init__(self, tensor: ModelInput | ModelOutput, config: ModelConfig) -> None:
        self.name = tensor.name
        self.dtype = CONFIG_DTYPES[tensor.data_type]
        self.numeric_dtype = self.dtype if self.dtype in _NUMERIC else None
        self.batched = config.max_batch_size > 0 and not tensor.is_shape_tensor
        self.any_rank = tensor.name in any_rank_names(config)
        axis = (-1,) if self.batched else ()
        self.shape = (*axis, *tensor.dims)
        """As clients see it."""
        self.inner_shape = (*axis, *tensor.reshape.shape) if tensor.HasField("reshape") else None
        """As the model sees it, if it is reshaped."""
        axes = [index for index, size in enumerate(self.shape) if size != -1]
        self.fixed_axes: itemgetter[Any] = itemgetter(*axes) if axes else itemgetter(slice(0))
        """Picks from a shape of the right rank the sizes that the config fixes."""
        self.fixed_sizes = self.fixed_axes(self.shape)
        self.fixed_count = abs(math.prod(self.shape)) or 1

    def fits(self, shape: Shape) -> bool:
        return len(shape) >= self.batched if self.any_rank else _matches(shape, self.shape)

    def with_batch_axis_mended(self, tensor: Tensor) -> Tensor:
        """Adds or drops a leading axis of 1, as between models that do and do not batch."""
        shape = tensor.shape
        if self.batched and self.fits((1, *shape)):
            return tensor.reshape((1, *shape))
        if not self.batched and shape[:1] == (1,) and self.fits(shape[1:]):
            return tensor.reshape(shape[1:])
        return tensor

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": DATATYPES[self.dtype], "shape": list(self.shape)}


class Signature:
    def __init__(self, name: str, config: ModelConfig, options: ModelOptions) -> None:
        self._model = name
        self.max_rows = config.max_batch_size
        self._inputs = {each.name: _Port(each, config) for each in config.input}
        self._outputs = {each.name: _Port(each, config) for each in config.output}
        self._required = frozenset(each.name for each in config.input if not each.optional)
        self._any_length = {each.name for each in config.input if each.allow_ragged_batch}
        self._any_length.update(options.pad)
        self._splits = options.split_requests
        self._reshaped_inputs = [p for p in self._inputs.values() if p.inner_shape is not None]
        self.batched = {
            p.name for p in (*self._inputs.values(), *self._outputs.values()) if p.batched
        }
        self.output_names = tuple(self._outputs)
        batches = config.HasField("dynamic_batching") or config.HasField("sequence_batching")
        self.varying_inputs = [
            self._inputs[each.name]
            for each in (config.input if batches and self.max_rows > 1 else ())
            if -1 in each.dims or each.optional or each.is_shape_tensor
        ]
        """Those that can make two valid requests unfit to share a batch."""
        self.measured_inputs = [
            port
            for port in self.varying_inputs
            if port.batched
            and -1 in port.shape[1:]
            and (port.name in options.pad or not options.pad)
        ]

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": [port.describe() for port in self._inputs.values()],
            "outputs": [port.describe() for port in self._outputs.values()],
        }

    def check_inputs(self, inputs: dict[str, Tensor], from_ensemble: bool) -> int:
        """Validates the inputs, reshapes them in place for the model, and returns the rows."""
        rows, first = -1, ""
        for name, tensor in inputs.items():
            port = self._inputs.get(name)
            if port is None:
                raise invalid(
                    f"model '{self._model}' has no input '{name}'; "
                    f"its inputs are {_listed(self._inputs)}"
                )
            if tensor.dtype is not port.dtype and tensor.dtype != port.dtype:
                raise invalid(
                    f"input '{name}' is {DATATYPES.get(tensor.dtype, tensor.dtype)}, "
                    f"but model '{self._model}' expects {DATATYPES[port.dtype]}"
                )
            shape = tensor.shape
            if (
                len(shape) != len(port.shape) or port.fixed_axes(shape) != port.fixed_sizes
            ) and not port.fits(shape):
                inputs[name] = tensor = self._refit(port, tensor, from_ensemble)
                shape = tensor.shape
            if port.batched and shape[0] != rows:
                if rows >= 0:
                    raise invalid(
                        f"input '{name}' has batch size {shape[0]}, but input '{first}' has "
                        f"{rows}; all inputs of model '{self._model}' must have the same"
                    )
                rows, first = shape[0], name
        if len(inputs) != len(self._inputs) and not self._required <= inputs.keys():
            missing = _listed(sorted(self._required - inputs.keys()))
            raise invalid(f"model '{self._model}' needs the input {missing}, which was not given")
        if rows > self.max_rows and not self._splits:
            raise invalid(
                f"input '{first}' has batch size {rows}, but model '{self._model}' takes at most "
                f"{self.max_rows} (max_batch_size in its config)"
            )
        for port in self._reshaped_inputs:
            if port.name in inputs and port.inner_shape is not None:
                tensor = inputs[port.name]
                inputs[port.name] = tensor.reshape(
                    translate(tensor.shape, port.shape, port.inner_shape)
                )
        return 1 if rows < 0 else rows

    def excess_rows(self, inputs: dict[str, Tensor]) -> int:
        """The rows of inputs that agree on a batch size above the model's; otherwise 0."""
        rows = 0
        for name, tensor in inputs.items():
            port, shape = self._inputs.get(name), tensor.shape
            if port and port.batched:
                if (
                    not shape
                    or shape[0] <= self.max_rows
                    or rows not in (0, shape[0])
                    or not port.fits(shape)
                ):
                    return 0
                rows = shape[0]
        return rows

    def _refit(self, port: _Port, tensor: Tensor, from_ensemble: bool) -> Tensor:
        shape = tensor.shape
        if shape == port.inner_shape == ():
            return tensor.reshape(port.shape)
        is_shape_tensor = self.max_rows and not port.batched
        # It may lead with the batch size, as a value or as an axis.
        if is_shape_tensor and (shape == (port.shape[0] + 1,) or shape[1:] == port.shape):
            return tensor
        mended = port.with_batch_axis_mended(tensor)
        if from_ensemble and mended is not tensor:
            return mended
        message = (
            f"input '{port.name}' has the shape {list(shape)}, "
            f"but model '{self._model}' expects {list(port.shape)}"
        )
        if port.batched and mended is not tensor:
            message += f"; the batch axis seems to be missing: send {list(mended.shape)}"
        elif not port.batched and shape and port.fits(shape[1:]):
            message += "; it takes no batch axis, since its max_batch_size is 0"
        raise invalid(message)

    def check_outputs(self, requested: Sequence[str]) -> tuple[str, ...]:
        for name in requested:
            if name not in self._outputs:
                raise invalid(
                    f"model '{self._model}' has no output '{name}'; "
                    f"its outputs are {_listed(self._outputs)}"
                )
        return tuple(dict.fromkeys(requested))

    def batching_key(self, inputs: dict[str, Tensor]) -> Hashable:
        """Requests may share a batch if their keys are equal."""
        parts: list[Hashable] = []
        for port in self.varying_inputs:
            tensor = inputs.get(port.name)
            if tensor is None or port.name in self._any_length:
                parts.append(tensor is None)
            elif port.batched:
                parts.append(tensor.shape[1:])
            else:  # A shape tensor: the whole batch gets one value.
                parts.append(on_host(tensor).tobytes())
        return tuple(parts)

    def length_of(self, inputs: dict[str, Tensor]) -> int:
        """The size of the longest variable axis, or the product of one input's several."""
        longest = 1
        for port in self.measured_inputs:
            if (tensor := inputs.get(port.name)) is not None:
                longest = max(longest, math.prod(tensor.shape[1:]) // port.fixed_count)
        return longest

    def present(
        self, outputs: dict[str, Tensor], wanted: Sequence[str], device_outputs: bool
    ) -> dict[str, Tensor]:
        """The outputs that the caller asked for, in its order, and as it should see them."""
        shown: dict[str, Tensor] = {}
        for name in wanted:
            tensor = outputs.get(name)
            if tensor is None:
                continue
            port = self._outputs[name]
            if type(tensor) is not ndarray or tensor.dtype is not port.numeric_dtype:
                tensor = self._convert(name, tensor, device_outputs)
            if port.inner_shape is not None and _matches(tensor.shape, port.inner_shape):
                tensor = tensor.reshape(translate(tensor.shape, port.inner_shape, port.shape))
            shown[name] = tensor
        return shown

    def _convert(self, name: str, value: Any, device_outputs: bool) -> Tensor:
        if isinstance(value, DeviceTensor):
            return value if device_outputs else value.to_host()
        if isinstance(value, ndarray | np.generic) and (
            value.dtype in _NUMERIC
            or (
                value.dtype.hasobject
                and all(isinstance(item, bytes) for item in sample_of(np.asarray(value)))
            )
        ):
            return np.asarray(value)
        kind = f"an array of {value.dtype}" if isinstance(value, ndarray) else type(value)
        raise ServingError(
            f"model '{self._model}' gave {kind} for the output '{name}', which must be a NumPy "
            "array of one of the protocol's datatypes (for BYTES, an object array of bytes)"
        )

    def mend_outputs(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """For an ensemble, whose last steps may differ from it in whether they batch."""
        for name, tensor in outputs.items():
            port = self._outputs[name]
            if len(tensor.shape) != len(port.shape) and not port.any_rank:
                outputs[name] = port.with_batch_axis_mended(tensor)
        return outputs
