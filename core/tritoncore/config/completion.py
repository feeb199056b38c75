"""Complete a config from the tensors that its model file declares, and check that they agree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tritoncore.config.problems import FieldPath, Report, raise_errors, suggest
from tritoncore.config.schema import ModelConfig
from tritoncore.config.tensors import (
    ANY_RANK,
    Tensor,
    any_rank_names,
    model_dims,
    shapes_agree,
    supplied_inputs,
    type_name,
    with_batch_axis,
)


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as the model file declares it."""

    name: str
    data_type: int
    # With any batch axis. -1 is a variable size, () a scalar, and None an unknown rank.
    shape: tuple[int, ...] | None
    # The model runs without this input. It is served only if the config lists it.
    optional: bool = False


def complete_config(
    config: ModelConfig,
    *,
    inputs: Iterable[TensorSpec],
    outputs: Iterable[TensorSpec],
    can_batch: bool,
    default_max_batch_size: int,
    auto_complete: bool,
) -> None:
    """Fill in `config`, in place, and raise ConfigError where it contradicts the model file.

    `can_batch` says that all tensors share a first axis whose rows are independent. It
    decides only when the config does not. Without `auto_complete`, nothing is added but the
    reshape that a scalar needs.
    """
    specs = {
        "input": {spec.name: spec for spec in inputs},
        "output": {spec.name: spec for spec in outputs},
    }
    if auto_complete:
        _fill(config, specs, default_max_batch_size if can_batch else 0)
    report = Report()
    _check(config, specs, report)
    raise_errors(report.problems)


_Specs = dict[str, dict[str, TensorSpec]]


def _listed(config: ModelConfig) -> Iterable[tuple[str, int, Tensor]]:
    yield from (("input", index, tensor) for index, tensor in enumerate(config.input))
    yield from (("output", index, tensor) for index, tensor in enumerate(config.output))


def _fill(config: ModelConfig, specs: _Specs, max_batch_size: int) -> None:
    was_partial = not (config.input and config.output)
    is_open = not config.HasField("max_batch_size")
    if is_open and max_batch_size > 0 and _leaves_room_to_batch(config, specs):
        config.max_batch_size = max_batch_size
        was_partial = True
    if was_partial and config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()

    for name in _unlisted_inputs(config, specs):
        config.input.add(name=name)
    if not config.output:
        states = {state.output_name for state in config.sequence_batching.state}
        for name in specs["output"]:
            if name not in states:
                config.output.add(name=name)

    for kind, _, tensor in _listed(config):
        if spec := specs[kind].get(tensor.name):
            tensor.data_type = tensor.data_type or spec.data_type
            if not tensor.dims:
                _fill_dims(config, tensor, spec.shape)
            elif not is_open and config.max_batch_size == 0:
                _restore_first_axis(config, tensor, spec.shape)


def _leaves_room_to_batch(config: ModelConfig, specs: _Specs) -> bool:
    """False once the config spells out a tensor's whole shape, first axis included."""
    described = [
        (model_dims(tensor), specs[kind][tensor.name].shape)
        for kind, _, tensor in _listed(config)
        if tensor.dims and tensor.name in specs[kind] and not _is_opaque(config, tensor)
    ]
    return not any(shape is None or len(dims) >= len(shape) for dims, shape in described)


def _unlisted_inputs(config: ModelConfig, specs: _Specs) -> list[str]:
    covered = {tensor.name for tensor in config.input} | supplied_inputs(config).keys()
    return [
        name for name, spec in specs["input"].items() if name not in covered and not spec.optional
    ]


def _fill_dims(config: ModelConfig, tensor: Tensor, shape: tuple[int, ...] | None) -> None:
    if shape is None:
        tensor.dims.append(-1)
        names = dict.fromkeys([*any_rank_names(config), tensor.name])
        config.parameters[ANY_RANK].string_value = ",".join(names)
        return
    dims = list(shape)
    if config.max_batch_size > 0 and dims:
        # A shape tensor carries the batch size as its first value, not as an axis.
        dims = [dims[0] - 1] if tensor.is_shape_tensor else dims[1:]
    tensor.dims.extend(dims or [1])
    if not dims:
        tensor.reshape.SetInParent()


def _restore_first_axis(config: ModelConfig, tensor: Tensor, shape: tuple[int, ...] | None) -> None:
    """Dims that leave out a batch axis load on Triton beside `max_batch_size: 0`, as it batches."""
    lacks_axis = shape and shape[0] == -1 and len(model_dims(tensor)) == len(shape) - 1
    if lacks_axis and not _is_opaque(config, tensor):
        tensor.dims.insert(0, -1)
        if tensor.HasField("reshape"):
            tensor.reshape.shape.insert(0, -1)


def _is_opaque(config: ModelConfig, tensor: Tensor) -> bool:
    """Whether the model sees this tensor in a shape that its dims do not give."""
    return (
        tensor.is_shape_tensor
        or tensor.is_non_linear_format_io
        or getattr(tensor, "allow_ragged_batch", False)
        or any(tensor.name in entry.target_name for entry in config.batch_output)
    )


def _check(config: ModelConfig, specs: _Specs, report: Report) -> None:
    for kind, index, tensor in _listed(config):
        field = (kind, index)
        spec = _find(specs, kind, tensor.name, tensor.data_type, field, report)
        if spec is None or spec.shape is None or not tensor.dims or _is_opaque(config, tensor):
            continue
        is_lone_value = config.max_batch_size == 0 and all(size == 1 for size in tensor.dims)
        if spec.shape == () and is_lone_value:
            tensor.reshape.SetInParent()
        _check_shape(config, kind, spec, model_dims(tensor), (*field, "dims"), report)

    for name, data_type in supplied_inputs(config).items():
        is_batch_input = any(name in entry.target_name for entry in config.batch_input)
        block = "batch_input" if is_batch_input else "sequence_batching"
        _find(specs, "input", name, data_type, (block,), report)
    for index, state in enumerate(config.sequence_batching.state):
        where = ("sequence_batching", "state", index)
        _find(specs, "output", state.output_name, state.data_type, where, report)
        if spec := specs["input"].get(state.input_name):
            expected = with_batch_axis(config, state.dims)
            if spec.shape and not shapes_agree(expected, spec.shape):
                _check_shape(config, "input", spec, state.dims, (*where, "dims"), report)

    for name in _unlisted_inputs(config, specs):
        report.error(
            ("input",),
            f"the model needs input '{name}', which the config does not list",
            "add it, or let the server complete the config",
        )


def _find(
    specs: _Specs, kind: str, name: str, data_type: int, field: FieldPath, report: Report
) -> TensorSpec | None:
    spec = specs[kind].get(name)
    if spec is None:
        report.error(field, f"the model has no {kind} '{name}'", suggest(name, specs[kind]))
    elif data_type and data_type != spec.data_type:
        report.error(
            (*field, "data_type"),
            f"{kind} '{name}' is {type_name(data_type)} in the config, "
            f"but {type_name(spec.data_type)} in the model",
            f"write data_type: {type_name(spec.data_type)}",
        )
    return spec


def _check_shape(
    config: ModelConfig,
    kind: str,
    spec: TensorSpec,
    dims: Sequence[int],
    field: FieldPath,
    report: Report,
) -> None:
    shape = expected = list(spec.shape or ())
    batches = config.max_batch_size > 0
    if batches:
        if not shape or (shape[0] != -1 and not shape[0] == config.max_batch_size == 1):
            report.error(
                ("max_batch_size",),
                f"max_batch_size is {config.max_batch_size}, but {kind} '{spec.name}' has "
                f"shape {shape} in the model, with no variable first axis to batch along",
                "set max_batch_size: 0, or export the model with a dynamic batch axis",
            )
            return
        expected = shape[1:]
    # A config may narrow a variable size. Only for an output may it widen a fixed one.
    widened = any(ours == -1 != theirs for ours, theirs in zip(dims, expected, strict=False))
    if shapes_agree(dims, expected) and not (widened and kind == "input"):
        return

    fix = f"write dims: {expected}" if expected else "write dims: [1] reshape { shape: [] }"
    if batches and len(dims) == len(shape):
        fix += " (with max_batch_size above 0, dims leaves out the batch axis)"
    elif not batches and len(dims) == len(shape) - 1:
        fix += ", or set max_batch_size above 0 to make the first axis the batch"
    report.error(
        field,
        f"{kind} '{spec.name}' has shape {with_batch_axis(config, dims)} in the config, "
        f"but {shape} in the model",
        fix,
    )
