"""Rules for inputs, outputs and what the server derives from them."""

import math
from collections.abc import Sequence

from tritoncore.config.problems import FieldPath, Report, suggest
from tritoncore.config.schema import TYPE_FP32, TYPE_INT32, TYPE_INT64, ModelConfig, ModelInput
from tritoncore.config.tensors import Tensor, type_name


def check_tensors(config: ModelConfig, report: Report, *, complete: bool) -> None:
    for kind in ("input", "output"):
        seen = set()
        for index, tensor in enumerate(getattr(config, kind)):
            field, label = (kind, index), f"{kind} '{tensor.name}'"
            if not tensor.name:
                report.error(field, f"{kind} {index + 1} has no name", 'add name: "..."')
            elif tensor.name in seen:
                message = f"{label} is listed twice, so only the first counts"
                report.warn(field, message, "remove or rename one")
                continue
            seen.add(tensor.name)
            _check_tensor(tensor, field, label, report, complete)
            if tensor.is_shape_tensor and config.backend in ("onnxruntime", "python", "pytorch"):
                message = f"{label} is marked as a shape tensor, which only TensorRT has"
                report.error((*field, "is_shape_tensor"), message, "remove is_shape_tensor")
            if tensor.is_non_linear_format_io and config.backend == "tensorrt":
                message = f"{label} sets is_non_linear_format_io, which is not supported"
                fix = "build the plan with linear inputs and outputs"
                report.error((*field, "is_non_linear_format_io"), message, fix)
    _check_batch_inputs(config, report, complete)
    _check_batch_outputs(config, report, complete)


def check_dims(dims: Sequence[int], field: FieldPath, label: str, report: Report) -> None:
    if any(size < -1 for size in dims):
        message = f"{label} has a negative size in {list(dims)}"
        report.error(field, message, "use -1 for a size that varies")


def _check_tensor(
    tensor: Tensor, field: FieldPath, label: str, report: Report, complete: bool
) -> None:
    if complete and not tensor.data_type:
        report.error(field, f"{label} has no data_type", "add one, such as data_type: TYPE_FP32")
    if complete and not tensor.dims:
        fix = "add dims: [...]; for a scalar, write dims: [1] reshape { shape: [] }"
        report.error((*field, "dims"), f"{label} has no dims", fix)
    check_dims(tensor.dims, (*field, "dims"), label, report)
    if 0 in tensor.dims:
        message = f"{label} has a size of 0 in {list(tensor.dims)}, so it is always empty"
        report.warn((*field, "dims"), message, "use -1 for a size that varies")

    if tensor.HasField("reshape") and tensor.dims:
        check_dims(tensor.reshape.shape, (*field, "reshape"), label, report)
        if _runs(tensor.dims) != _runs(tensor.reshape.shape):
            report.error(
                (*field, "reshape"),
                f"{label} cannot be reshaped from {list(tensor.dims)} "
                f"to {list(tensor.reshape.shape)}",
                "both need the same number of -1s, and as many elements around each",
            )
    if isinstance(tensor, ModelInput) and tensor.format and len(tensor.dims) not in (0, 3):
        message = f"{label} has an image format, which needs 3 dims, but has {len(tensor.dims)}"
        report.error((*field, "format"), message, "remove `format`, which only informs clients")


def _runs(dims: Sequence[int]) -> list[int]:
    """The element counts of the fixed stretches between variable sizes."""
    runs: list[list[int]] = [[]]
    for size in dims:
        if size == -1:
            runs.append([])
        else:
            runs[-1].append(size)
    return [math.prod(run) for run in runs]


def _check_batch_inputs(config: ModelConfig, report: Report, complete: bool) -> None:
    taken = {tensor.name for tensor in config.input}
    for index, entry in enumerate(config.batch_input):
        field = ("batch_input", index)
        _check_source(config, entry.source_input, field, report, complete)
        if entry.data_type not in (TYPE_INT32, TYPE_INT64, TYPE_FP32):
            message = f"a batch_input cannot be {type_name(entry.data_type)}"
            report.error((*field, "data_type"), message, "use TYPE_INT32, TYPE_INT64 or TYPE_FP32")
        if not entry.target_name:
            report.warn(field, "a batch_input has no target_name", "name the model's input")
        for name in entry.target_name:
            if name in taken:
                message = f"batch_input '{name}' is already an input"
                report.error((*field, "target_name"), message, "list it once, as a batch_input")
            taken.add(name)


def _check_batch_outputs(config: ModelConfig, report: Report, complete: bool) -> None:
    outputs = [tensor.name for tensor in config.output]
    taken = set()
    for index, entry in enumerate(config.batch_output):
        _check_source(config, entry.source_input, ("batch_output", index), report, complete)
        field = ("batch_output", index, "target_name")
        for name in entry.target_name:
            if name in taken:
                report.error(field, f"batch_output '{name}' is listed twice", "remove one")
            elif name not in outputs and (complete or outputs):
                report.error(field, f"there is no output '{name}'", suggest(name, outputs))
            taken.add(name)


def _check_source(
    config: ModelConfig, names: Sequence[str], field: FieldPath, report: Report, complete: bool
) -> None:
    inputs = [tensor.name for tensor in config.input]
    where = (*field, "source_input")
    if len(names) != 1:
        message = f"a {field[0]} needs one source_input, but has {len(names)}"
        report.error(where, message, "name the input whose shapes it follows")
    elif names[0] not in inputs and (complete or inputs):
        report.error(where, f"there is no input '{names[0]}'", suggest(names[0], inputs))
