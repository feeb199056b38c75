"""The backend's `--backend-config` settings, and a model's parameters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from tritoncore.backend import (
    BackendContext,
    Code,
    ModelContext,
    Option,
    ServingError,
    read_options,
)
from tritoncore.ipc import restart_attempts

_ON_DEMAND = "shared memory is anonymous, and grows and shrinks as needed"
_NO_EFFECT = {
    "shm-default-byte-size": _ON_DEMAND,
    "shm-growth-byte-size": _ON_DEMAND,
    "shm-region-prefix-name": _ON_DEMAND,
    "shm_message_queue_size": "messages travel over a socket",
    "thread-pool-size": "calls to other models need no threads",
}
_SETTINGS = {"stub-timeout-seconds", "restart-attempts"}
# Triton gives these to every backend.
_COMMON = {
    "auto-complete-config",
    "backend-directory",
    "default-max-batch-size",
    "min-compute-capability",
}
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class BackendOptions:
    finalize_timeout_secs: int
    restart_attempts: int | None

    @staticmethod
    def read(backend: BackendContext) -> "BackendOptions":
        for key in backend.config.keys() - _SETTINGS - _COMMON:
            why = _NO_EFFECT.get(key, "the Python backend has no such setting")
            backend.logger.warning("--backend-config %s has no effect: %s", key, why)
        return BackendOptions(
            finalize_timeout_secs=_count(backend.config, "stub-timeout-seconds", 30, 1),
            restart_attempts=restart_attempts(backend),
        )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    environment: str
    device_inputs: bool
    max_concurrent_executes: Annotated[int, Option.whole_number(1)] = 1
    initialize_timeout_secs: Annotated[float, Option.seconds()] = 0
    """0 for none."""
    stop_timeout_secs: Annotated[float, Option.seconds()] = 0
    """0 for none: most Python models never look whether their callers have left."""
    isolate_gpu: Annotated[bool, Option.switch()] = False

    @staticmethod
    def read(model: ModelContext) -> "ModelOptions":
        given = model.parameters
        return read_options(
            ModelOptions,
            model.config,
            environment=given.get("EXECUTION_ENV_PATH", ""),
            device_inputs=not _switch(given, "FORCE_CPU_ONLY_INPUT_TENSORS", True),
        )


def _count(given: Mapping[str, str], key: str, default: int, least: int) -> int:
    text = given.get(key, str(default))
    number = int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else -math.inf
    if number < least:
        raise ServingError(
            f"--backend-config {key} is '{text}'; it must be a whole number, {least} or more",
            Code.INVALID_ARGUMENT,
        )
    return int(number)


def _switch(given: Mapping[str, str], key: str, default: bool) -> bool:
    if key not in given:
        return default
    try:
        return _SWITCHES[given[key].lower()]
    except KeyError:
        raise ServingError(
            f"the parameter {key} is '{given[key]}'; it must be 'yes' or 'no'",
            Code.INVALID_ARGUMENT,
        ) from None
