"""Rules for our own per-model settings: the parameters named `tritoncore.*`."""

import math
from collections.abc import Callable

from tritoncore.config.problems import Report, suggest
from tritoncore.config.schema import ModelConfig
from tritoncore.config.tensors import ANY_RANK, any_rank_names

PREFIX = "tritoncore."

_Kind = tuple[str, Callable[[str], bool]]
_COUNT: _Kind = ("a whole number, 0 or more", lambda text: int(text) >= 0)
_LIMIT: _Kind = ("a whole number, 1 or more", lambda text: int(text) >= 1)
_SECONDS: _Kind = ("a number of seconds above 0", lambda text: 0 < float(text) < math.inf)
_SWITCH: _Kind = ("true or false", lambda text: text.lower() in ("true", "false", "1", "0"))
_NAMES: _Kind = ("tensor names, with commas between", lambda text: bool(text.strip(", ")))

SETTINGS = {
    "staged_batches": _COUNT,
    "max_unfinished_requests": _LIMIT,
    "execute_timeout_secs": _SECONDS,
    "unload_before_reload": _SWITCH,
    "any_rank": _NAMES,
    "max_concurrent_executes": _LIMIT,
    "isolate_gpu": _SWITCH,
    "initialize_timeout_secs": _SECONDS,
}
_PYTHON_ONLY = ("max_concurrent_executes", "isolate_gpu", "initialize_timeout_secs")


def check_parameters(config: ModelConfig, report: Report, *, complete: bool) -> None:
    for key in sorted(config.parameters):
        if not key.startswith(PREFIX):
            continue
        field, name = ("parameters", key), key.removeprefix(PREFIX)
        value = config.parameters[key].string_value
        if name not in SETTINGS:
            report.error(field, f"there is no setting '{key}'", suggest(name, SETTINGS))
        elif not _accepts(SETTINGS[name], value):
            report.error(field, f"'{key}' cannot be {value!r}", f"it takes {SETTINGS[name][0]}")
        elif name in _PYTHON_ONLY and config.backend in ("onnxruntime", "tensorrt"):
            report.warn(field, f"'{key}' has no effect outside Python models", "remove it")

    dims = {tensor.name: list(tensor.dims) for tensor in config.input}
    dims |= {tensor.name: list(tensor.dims) for tensor in config.output}
    field = ("parameters", ANY_RANK)
    for name in any_rank_names(config):
        if complete and name not in dims:
            report.error(field, f"'{ANY_RANK}' names no tensor '{name}'", suggest(name, dims))
        elif dims.get(name, []) not in ([], [-1]):
            message = f"'{ANY_RANK}' names '{name}', whose dims are {dims[name]}"
            report.error(field, message, "give that tensor dims: [-1]")


def _accepts(kind: _Kind, value: str) -> bool:
    try:
        return kind[1](value)
    except ValueError:
        return False
