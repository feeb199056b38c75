"""How a model's config maps the requests of a batch to whole-batch tensors, and back.

A caller never gets another caller's rows: an output is divided only once its size has been checked
against the requests. Anything else raises, and `Batch.run` then runs the requests one at a time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from tritoncore.backend.request import Request
from tritoncore.config.schema import BatchInput, ModelConfig
from tritoncore.config.tensors import model_dims
from tritoncore.devices.tensor import CudaTensor
from tritoncore.errors import ServingError, invalid
from tritoncore.tensors import CONFIG_DTYPES, Array, DType, Tensor, on_host

Empty = Callable[[tuple[int, ...], DType], Array]


class BatchLayout:
    """Worked out once for each model. It never changes, so all instances share it."""

    def __init__(self, config: ModelConfig) -> None:
        self._batches = config.max_batch_size > 0
        sequences = config.sequence_batching
        self.rows_are_slots = config.HasField("sequence_batching") and not sequences.HasField(
            "oldest"
        )
        """Whether a row's position names a sequence, so that no request may change places."""

        inputs = config.input if self._batches else ()
        outputs = config.output if self._batches else ()
        self._ragged = {tensor.name for tensor in inputs if tensor.allow_ragged_batch}
        self._shape_inputs = {
            tensor.name: math.prod(model_dims(tensor))
            for tensor in inputs
            if tensor.is_shape_tensor
        }
        self._shape_outputs = {tensor.name for tensor in outputs if tensor.is_shape_tensor}
        self._batch_inputs = list(config.batch_input)
        output_dims = {tensor.name: (-1, *model_dims(tensor)) for tensor in outputs}
        self._batch_outputs = {
            name: (rule.source_input[0], output_dims[name])
            for rule in config.batch_output
            for name in rule.target_name
            if name in output_dims
        }
        self._plain_inputs = not (self._ragged or self._shape_inputs or self._batch_inputs)

    def gather(self, requests: Sequence[Request], empty: Empty | None = None) -> dict[str, Tensor]:
        """One tensor for each input. Those of a lone request are not copied."""
        first = requests[0].inputs
        if len(requests) == 1:
            if self._plain_inputs:
                return dict(first)
        elif not self._batches:
            raise ServingError("requests cannot be joined when max_batch_size is 0")
        elif any(request.inputs.keys() != first.keys() for request in requests):
            raise ServingError("the requests of a batch must give the same optional inputs")

        inputs: dict[str, Tensor] = {}
        for name in first:
            parts = [request.inputs[name] for request in requests]
            if name in self._shape_inputs:
                inputs[name] = self._join_shapes(name, parts, requests)
            elif name in self._ragged:
                inputs[name] = _join(name, [_flatten(part) for part in parts], empty)
            else:
                inputs[name] = _join(name, parts, empty)
        for rule in self._batch_inputs:
            inputs.update(dict.fromkeys(rule.target_name, self._derive(rule, requests)))
        return inputs

    def split(
        self, requests: Sequence[Request], outputs: Mapping[str, Tensor]
    ) -> list[dict[str, Tensor]]:
        """Each request's part of the outputs that it wants, as views."""
        answers: list[dict[str, Tensor]] = []
        divided: dict[str, Sequence[Tensor]] = {}
        for index, request in enumerate(requests):
            answer = {}
            for name in request.outputs:
                parts = divided.get(name)
                if parts is None:
                    if name not in outputs:
                        raise ServingError(f"the model did not produce the output '{name}'")
                    parts = divided[name] = self._divide(name, outputs[name], requests)
                answer[name] = parts[index]
            answers.append(answer)
        return answers

    def _divide(self, name: str, output: Tensor, requests: Sequence[Request]) -> Sequence[Tensor]:
        if not self._batches:
            return [output]
        if name in self._batch_outputs:
            return self._divide_ragged(name, output, requests)
        rows = [request.rows for request in requests]
        if name in self._shape_outputs:
            # Its first value is the size of the batch; every row is given the others.
            sizes = on_host(output).reshape(-1)[1:]
            return [np.tile(sizes, (count, 1)) for count in rows]
        if output.shape[:1] != (sum(rows),):
            raise ServingError(
                f"output '{name}' has the shape {list(output.shape)}, but the batch size is "
                f"{sum(rows)}; if its first dimension is not the batch, set max_batch_size: 0"
            )
        return _cut(name, output, rows, requests)

    def _divide_ragged(
        self, name: str, output: Tensor, requests: Sequence[Request]
    ) -> list[Tensor]:
        source, dims = self._batch_outputs[name]
        shapes = []
        for given in _source_shapes(source, requests):
            if -1 in dims[len(given) :]:
                raise ServingError(
                    f"batch_output '{name}' has a dimension of -1 that '{source}' does not have"
                )
            shapes.append([given[axis] if size == -1 else size for axis, size in enumerate(dims)])
        counts = [math.prod(shape) for shape in shapes]
        if math.prod(output.shape) != sum(counts):
            raise ServingError(
                f"batch_output '{name}' has {math.prod(output.shape)} elements, but the shapes "
                f"of '{source}' call for {sum(counts)}"
            )
        parts = _cut(name, _flatten(output), counts, requests)
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def _join_shapes(self, name: str, parts: list[Tensor], requests: Sequence[Request]) -> Array:
        """A shape tensor is batched in its first value.

        A client gives the sizes alone, after its batch size, or once for each of its rows.
        """
        length = self._shape_inputs[name]
        sizes: list[Array] = []
        for given in map(on_host, parts):
            if given.ndim > 1:
                sizes.extend(given.reshape(len(given), -1))
            else:
                sizes.append(given[1:] if given.size == length + 1 else given)
        if any(not np.array_equal(other, sizes[0]) for other in sizes[1:]):
            raise invalid(f"the rows of a batch must agree on the shape tensor '{name}'")
        return np.insert(sizes[0], 0, sum(request.rows for request in requests))

    def _derive(self, rule: BatchInput, requests: Sequence[Request]) -> Array:
        dtype = CONFIG_DTYPES[rule.data_type]
        shapes = _source_shapes(rule.source_input[0], requests)
        counts = [math.prod(shape) for shape in shapes]
        match rule.kind:
            case BatchInput.BATCH_ELEMENT_COUNT:
                return np.array(counts, dtype)
            case BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT:
                return np.array(list(accumulate(counts)), dtype)
            case BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
                return np.array(list(accumulate(counts, initial=0)), dtype)
            case BatchInput.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
                return np.zeros(max(counts), dtype)
        items = np.array([shape[1:] if self._batches else shape for shape in shapes], dtype)
        per_row = items.repeat([request.rows for request in requests], axis=0)
        return per_row if rule.kind == BatchInput.BATCH_ITEM_SHAPE else per_row.reshape(-1)


def _source_shapes(name: str, requests: Sequence[Request]) -> list[tuple[int, ...]]:
    try:
        return [request.inputs[name].shape for request in requests]
    except KeyError:
        raise invalid(
            f"input '{name}' is needed, because a batch_input or batch_output is derived from it"
        ) from None


def _flatten(tensor: Tensor) -> Tensor:
    return tensor.reshape((math.prod(tensor.shape),))


def _join(name: str, parts: list[Tensor], empty: Empty | None) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    try:
        if any(isinstance(part, CudaTensor) for part in parts):
            return CudaTensor.concatenate(cast("list[Array | CudaTensor]", parts))
        arrays, first = [on_host(part) for part in parts], parts[0]
        if empty is None or first.dtype.hasobject or not first.shape:
            return np.concatenate(arrays)
        whole = empty((sum(map(len, arrays)), *first.shape[1:]), first.dtype)
        return np.concatenate(arrays, out=whole)
    except ValueError:
        shapes = sorted({part.shape[1:] for part in parts})
        raise ServingError(
            f"input '{name}' cannot be batched from rows of the shapes {shapes}"
        ) from None


def _cut(
    name: str, tensor: Tensor, lengths: list[int], requests: Sequence[Request]
) -> Sequence[Tensor]:
    """Consecutive slices along the first axis."""
    if len(lengths) == 1:
        return [tensor]
    spans = pairwise(accumulate(lengths, initial=0))
    if isinstance(tensor, CudaTensor) and any(
        request.device_outputs or name in request.state_outputs for request in requests
    ):
        return [tensor.rows(start, stop) for start, stop in spans]
    array = on_host(tensor)
    return [array[start:stop] for start, stop in spans]
