"""A model's `parameters`: Triton's, and this backend's own."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any

from tritoncore.backend import Code, ModelConfig, ModelContext, Option, ServingError

_TRUTH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_SWITCH = Option("true or false", lambda text: _TRUTH[text.strip().lower()])
# To Triton, a count below 1 means that none was chosen.
_COUNT = Option("a whole number", lambda text: max(int(text), 0))
_KEYWORDS = Option("a JSON object", json.loads, lambda value: isinstance(value, dict))
_MODULES = Option(
    "modules' names, with commas between",
    lambda text: text.replace(",", " ").split(),
    lambda names: all(part.isidentifier() for name in names for part in name.split(".")),
)

_OF_MODEL = {
    "INFERENCE_MODE": ("inference_mode", _SWITCH),
    "DISABLE_OPTIMIZED_EXECUTION": ("unoptimized", _SWITCH),
    "ENABLE_WEIGHT_SHARING": ("shares_weights", _SWITCH),
    "ENABLE_CACHE_CLEANING": ("cleans_cache", _SWITCH),
    "INTRA_OP_THREAD_COUNT": ("threads", _COUNT),
    "NUM_THREADS": ("threads", _COUNT),
    "TORCH_COMPILE_OPTIONAL_PARAMETERS": ("compile_keywords", _KEYWORDS),
}
_OF_PROCESS = {
    "ENABLE_JIT_EXECUTOR": ("jit_executor", _SWITCH),
    "ENABLE_JIT_PROFILING": ("jit_profiling", _SWITCH),
    "ENABLE_TENSOR_FUSER": ("tensor_fuser", _SWITCH),
    "DISABLE_CUDNN": ("avoids_cudnn", _SWITCH),
    "INTER_OP_THREAD_COUNT": ("inter_op_threads", _COUNT),
    "NUM_INTEROP_THREADS": ("inter_op_threads", _COUNT),
}
_OF_SERVER = ("tritoncore.", "TRITON_BATCH_STRATEGY_PATH", "max_batches_in_flight")


def invalid(message: str) -> ServingError:
    return ServingError(message, Code.INVALID_ARGUMENT)


@dataclass(frozen=True)
class Options:
    imports: Annotated[list[str], _MODULES] = field(default_factory=list)
    module_class: Annotated[str, Option("a class's name", str.strip, str.isidentifier)] = ""
    warm_up: Annotated[bool, Option.switch()] = True


@dataclass(frozen=True)
class Parameters:
    """None and 0 leave a choice to torch, or to the CPU budget."""

    inference_mode: bool = True
    unoptimized: bool = False
    shares_weights: bool = False
    cleans_cache: bool = False
    threads: int = 0
    compile_keywords: dict[str, Any] = field(default_factory=dict)
    jit_executor: bool | None = None
    jit_profiling: bool | None = None
    tensor_fuser: bool | None = None
    avoids_cudnn: bool = False
    inter_op_threads: int = 0

    @staticmethod
    def read(model: ModelContext) -> "Parameters":
        known, given = _OF_MODEL | _OF_PROCESS, {}
        for key in sorted(model.config.parameters):
            if key in known:
                name, option = known[key]
                given[name] = option.read(model.config, key)
            elif not key.startswith(_OF_SERVER):
                model.logger.warning("the parameter %r has no effect on a PyTorch model", key)
        return Parameters(**given)


def usual_process(config: ModelConfig) -> str:
    """Models share a host, and so one copy of torch, unless they would disturb each other."""
    holds_the_gil = config.platform == "torch_aoti"
    imports_code = config.runtime.endswith(".py") or "tritoncore.imports" in config.parameters
    sets_switches = any(key in _OF_PROCESS for key in config.parameters)
    return "own" if holds_the_gil or imports_code or sets_switches else "shared"
