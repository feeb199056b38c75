"""What a model's config asks of this backend."""

from collections.abc import Mapping
from dataclasses import dataclass

from tritoncore.backend import Code, ModelContext, ServingError

Shape = tuple[int, ...]

SHAPE_PARAMETERS = ("min_shapes", "opt_shapes", "max_shapes")


def invalid(message: str) -> ServingError:
    return ServingError(message, Code.INVALID_ARGUMENT)


@dataclass(frozen=True)
class BuildOptions:
    """Everything in a config that changes a plan built from ONNX. Its repr keys the cache."""

    precision: str
    workspace_bytes: int
    max_batch_size: int
    shapes: tuple[dict[str, Shape], ...]
    """For each of SHAPE_PARAMETERS, by input."""


def build_options(model: ModelContext) -> BuildOptions:
    parameters = model.parameters
    workspace = parameters.get("max_workspace_size_bytes", "0")
    if not workspace.isdecimal():
        raise invalid(f"parameter 'max_workspace_size_bytes' is {workspace!r}, not a number")
    return BuildOptions(
        precision=_choice(parameters, "precision_mode", "FP32", "FP16", "BF16"),
        workspace_bytes=int(workspace),
        max_batch_size=model.config.max_batch_size or max(model.default_max_batch_size, 1),
        shapes=tuple(_shapes(name, parameters.get(name, "")) for name in SHAPE_PARAMETERS),
    )


def allocation_strategy(model: ModelContext) -> str:
    name = "execution_context_allocation_strategy"
    return _choice(model.parameters, name, "STATIC", "ON_PROFILE_CHANGE")


def switch(settings: Mapping[str, str], name: str) -> bool:
    return _choice(settings, name, "FALSE", "0", "OFF", "TRUE", "1", "ON") in ("TRUE", "1", "ON")


def check_supported(model: ModelContext) -> None:
    if switch(model.parameters, "enable_multi_device"):
        raise ServingError(
            "parameter 'enable_multi_device' is not supported: an engine runs on one GPU",
            Code.UNSUPPORTED,
        )


def _choice(settings: Mapping[str, str], name: str, *choices: str) -> str:
    """The first choice is the default."""
    value = settings.get(name, choices[0])
    if value.upper() not in choices:
        raise invalid(f"'{name}' is {value!r}; use one of {', '.join(choices)}")
    return value.upper()


def _shapes(parameter: str, text: str) -> dict[str, Shape]:
    """Reads trtexec's notation."""
    shapes = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, sizes = entry.rpartition(":")
        if not name or not all(size.isdecimal() for size in sizes.split("x")):
            raise invalid(f"parameter '{parameter}' has {entry!r}; write it like 'ids:8x128'")
        shapes[name] = tuple(map(int, sizes.split("x")))
    return dict(sorted(shapes.items()))
