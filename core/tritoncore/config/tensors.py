"""Small facts about configured tensors, shared by the rules and by completion."""

from collections.abc import Iterable, Sequence

import numpy as np

from tritoncore.config.options import split_names
from tritoncore.config.schema import (
    TYPE_BOOL,
    TYPE_FP32,
    TYPE_INT32,
    DataType,
    ModelConfig,
    ModelInput,
    ModelOutput,
    ModelSequenceBatching,
)
from tritoncore.tensors import CONFIG_DTYPES, Array

ANY_RANK = "tritoncore.any_rank"
Tensor = ModelInput | ModelOutput


def any_rank_names(config: ModelConfig) -> list[str]:
    """The tensors whose `dims: [-1]` stands for any shape at all."""
    if ANY_RANK not in config.parameters:
        return []
    return list(split_names(config.parameters[ANY_RANK].string_value))


def model_dims(tensor: Tensor) -> list[int]:
    """The dimensions that the model sees, less the batch axis."""
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def pad_value(tensor: Tensor, text: str) -> Array:
    """Raises ValueError, KeyError or OverflowError if the text is no value of its type."""
    dtype = CONFIG_DTYPES[tensor.data_type]
    if dtype.hasobject:
        return np.array(text.encode(), dtype)
    if dtype.kind == "b":
        return np.array({"0": False, "1": True, "false": False, "true": True}[text.lower()])
    if dtype.kind not in "iu":
        return np.array(float(text), dtype)
    if not np.iinfo(dtype).min <= int(text) <= np.iinfo(dtype).max:
        raise OverflowError
    return np.array(int(text), dtype)


def with_batch_axis(config: ModelConfig, dims: Iterable[int]) -> list[int]:
    return [-1, *dims] if config.max_batch_size > 0 else list(dims)


def shapes_agree(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether some tensor could have both shapes."""
    return len(first) == len(second) and all(
        a == b or -1 in (a, b) for a, b in zip(first, second, strict=True)
    )


def control_type(control: ModelSequenceBatching.Control) -> int:
    if control.int32_false_true:
        return TYPE_INT32
    if control.fp32_false_true:
        return TYPE_FP32
    return TYPE_BOOL if control.bool_false_true else control.data_type


def supplied_inputs(config: ModelConfig) -> dict[str, int]:
    """Names and types of the inputs that the server supplies, and clients do not."""
    sequences = config.sequence_batching
    return {
        **{name: entry.data_type for entry in config.batch_input for name in entry.target_name},
        **{
            entry.name: control_type(control)
            for entry in sequences.control_input
            for control in entry.control
        },
        **{state.input_name: state.data_type for state in sequences.state},
    }


def type_name(data_type: int) -> str:
    return DataType.Name(data_type) if data_type in DataType.values() else str(data_type)


def translate(shape: Sequence[int], dims: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
    """For `reshape`: carries the sizes that `shape` has where `dims` has -1 into `target`."""
    variable = (size for size, dim in zip(shape, dims, strict=False) if dim == -1)
    return tuple(next(variable, -1) if size == -1 else size for size in target)
