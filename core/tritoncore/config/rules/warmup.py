"""Rules for warm-up samples, which must be requests that the model would accept."""

from tritoncore.config.problems import FieldPath, Report, suggest
from tritoncore.config.schema import ModelConfig, ModelInput, ModelWarmup
from tritoncore.config.tensors import (
    any_rank_names,
    model_dims,
    shapes_agree,
    supplied_inputs,
    type_name,
)


def check_warmup(config: ModelConfig, report: Report, *, complete: bool) -> None:
    inputs = {tensor.name: tensor for tensor in reversed(config.input)}
    known = [*inputs, *supplied_inputs(config)]
    for index, sample in enumerate(config.model_warmup):
        field, label = ("model_warmup", index), f"warm-up sample '{sample.name}'"
        if sample.batch_size == 0:
            report.warn(field, f"{label} has no batch_size, so it is skipped", "add batch_size: 1")
            continue
        if (complete or config.max_batch_size) and sample.batch_size > max(
            config.max_batch_size, 1
        ):
            report.error(
                (*field, "batch_size"),
                f"{label} has batch_size {sample.batch_size}, "
                f"but max_batch_size is {config.max_batch_size}",
                f"use at most {max(config.max_batch_size, 1)}",
            )
        for name, tensor in inputs.items():
            if not tensor.optional and name not in sample.inputs:
                report.error(field, f"{label} lacks input '{name}'", "add it to `inputs`")
        for name in sorted(sample.inputs):
            where = (*field, "inputs", name)
            if complete and name not in known:
                report.warn(where, f"{label} has an unknown input '{name}'", suggest(name, known))
            described = f"input '{name}' of {label}"
            _check_input(config, sample.inputs[name], inputs.get(name), where, described, report)


def _check_input(
    config: ModelConfig,
    data: ModelWarmup.Input,
    tensor: ModelInput | None,
    field: FieldPath,
    label: str,
    report: Report,
) -> None:
    if data.WhichOneof("input_data_type") is None:
        fix = 'add zero_data: true, random_data: true or input_data_file: "..."'
        report.error(field, f"{label} has no data", fix)

    if not data.data_type:
        report.error(field, f"{label} has no data_type", "add it")
    elif tensor and tensor.data_type not in (0, data.data_type):
        message = f"{label} is {type_name(data.data_type)}, unlike the model's input"
        report.error((*field, "data_type"), message, f"use {type_name(tensor.data_type)}")

    message = f"{label} has dims {list(data.dims)}"
    if any(size < 0 for size in data.dims):
        report.error((*field, "dims"), message, "a sample needs fixed sizes")
    elif (
        tensor
        and tensor.dims
        and tensor.name not in any_rank_names(config)
        and not any(shapes_agree(data.dims, dims) for dims in (tensor.dims, model_dims(tensor)))
    ):
        fix = f"give sizes that fit {list(tensor.dims)}, without the batch axis"
        report.error((*field, "dims"), message, fix)
