"""Rules for the parameters that shape batches: tuning, padding and splitting."""

from collections.abc import Mapping

from tritoncore.config.options import PREFIX, ModelOptions, is_tuned, read_options
from tritoncore.config.problems import ConfigError, Report, suggest
from tritoncore.config.schema import ModelConfig
from tritoncore.config.tensors import Tensor, any_rank_names, model_dims, pad_value, type_name

_PAD, _CUT_BACK = ("parameters", f"{PREFIX}pad"), ("parameters", f"{PREFIX}cut_back")


def check_batching(config: ModelConfig, report: Report) -> None:
    """For a complete config."""
    try:
        options = read_options(ModelOptions, config)
    except ConfigError:
        return  # The rule for all parameters reports it.
    if options.latency_target_ms and not is_tuned(config, options):
        report.warn(
            ("parameters", f"{PREFIX}latency_target_ms"),
            f"'{PREFIX}latency_target_ms' has no effect, as this model's batching is not tuned",
            "it needs dynamic_batching with no delay or preferred sizes, and no decoupled policy",
        )
    if options.split_requests and (
        not config.max_batch_size
        or config.model_transaction_policy.decoupled
        or config.dynamic_batching.preserve_ordering
        or config.WhichOneof("scheduling_choice") not in (None, "dynamic_batching")
    ):
        report.error(
            ("parameters", f"{PREFIX}split_requests"),
            "this model's requests cannot be split",
            "it needs a max_batch_size, and no sequences, steps, streams or preserve_ordering",
        )
    if options.pad:
        _check_padded_inputs(config, options, report)
    outputs = {each.name: each for each in config.output}
    for name, source in options.cut_back.items():
        if _is_among(name, outputs, _CUT_BACK, report) and -1 not in model_dims(outputs[name]):
            report.error(_CUT_BACK, f"output '{name}' has no dimension of -1", "leave it out")
        if (source or next(iter(options.pad), "")) not in options.pad:
            message = f"output '{name}' follows no padded input"
            report.error(
                _CUT_BACK, message, f"name {repr(source) if source else 'one'} in {_PAD[1]}"
            )
    variable = [name for name, each in outputs.items() if -1 in model_dims(each)]
    if options.pad and variable and _CUT_BACK[1] not in config.parameters:
        message = f"a caller may get padding in the output '{variable[0]}'"
        fix = (
            f'name it in {_CUT_BACK[1]}, or set that to "" if no output follows an input\'s length'
        )
        report.warn(_PAD, message, fix)


def _check_padded_inputs(config: ModelConfig, options: ModelOptions, report: Report) -> None:
    if not (config.HasField("dynamic_batching") and config.max_batch_size):
        report.error(_PAD, "only batches are padded", "set max_batch_size and dynamic_batching {}")
    inputs = {each.name: each for each in config.input}
    for name, text in options.pad.items():
        if not _is_among(name, inputs, _PAD, report):
            continue
        tensor = inputs[name]
        if model_dims(tensor).count(-1) != 1 or name in any_rank_names(config):
            message = f"input '{name}' has the dims {model_dims(tensor)}"
            report.error(_PAD, message, "a padded input needs exactly one -1")
        if tensor.allow_ragged_batch or tensor.is_shape_tensor:
            report.error(_PAD, f"input '{name}' is ragged, or a shape tensor", "leave it out")
        try:
            pad_value(tensor, text)
        except (ValueError, KeyError, OverflowError):
            message = f"{text!r} is not a value of {type_name(tensor.data_type)}, for '{name}'"
            report.error(_PAD, message, f"write it like {name}=0")


def _is_among(
    name: str, tensors: Mapping[str, Tensor], field: tuple[str, str], report: Report
) -> bool:
    if name not in tensors:
        kind = "input" if field == _PAD else "output"
        report.error(field, f"'{field[1]}' names no {kind} '{name}'", suggest(name, tensors))
    return name in tensors
