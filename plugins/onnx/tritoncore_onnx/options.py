"""Turns Triton's parameters, accelerators and backend settings into ONNX Runtime's options."""

import difflib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tritoncore.backend import BackendContext, Code, ModelContext, ServingError
from tritoncore_onnx.library import global_pool, ort

Provider: TypeAlias = tuple[str, dict[str, str]]

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"

_GRAPH_SWITCHES = {CUDA: "enable_cuda_graph", TENSORRT: "trt_cuda_graph_enable"}
_INTRA_OP, _INTER_OP = "intra_op_thread_count", "inter_op_thread_count"
_GLOBAL_POOL = "enable-global-threadpool"
_READ_BY_THE_SERVER = ("default-max-batch-size", "min-compute-capability", "restart-attempts")
_SHRINK_ARENAS = "memory.enable_memory_arena_shrinkage"
# Triton took these as model parameters, with enums by number, before it had a `cuda` accelerator.
_CUDA_PARAMETERS = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
    "gpu_mem_limit": {},
    "do_copy_in_default_stream": {},
}
_PARAMETERS = (
    _INTRA_OP,
    _INTER_OP,
    _SHRINK_ARENAS,
    "execution_mode",
    "enable_mem_arena",
    "enable_mem_pattern",
    "max_batches_in_flight",
    *_CUDA_PARAMETERS,
)
_SESSION_ENTRY_PREFIXES = ("session.", "optimization.", "mlas.", "ep.")
_PRECISIONS = {
    "FP32": {},
    "FP16": {"trt_fp16_enable": "True"},
    "BF16": {"trt_bf16_enable": "True"},
    "INT8": {"trt_int8_enable": "True"},
}
# The TensorRT provider takes only "True" and "False", where Triton's configs say "1" and "0".
_TENSORRT_SWITCHES = (
    "_enable",
    "_compatible",
    "trt_detailed_build_log",
    "trt_dump_ep_context_model",
    "trt_dump_subgraphs",
    "trt_force_sequential_engine_build",
    "trt_force_timing_cache",
    "trt_int8_use_native_calibration_table",
    "trt_layer_norm_fp32_fallback",
)


@dataclass(frozen=True)
class ThreadCounts:
    """What the user asked for; 0 leaves it to the CPU budget."""

    intra_op: int = 0
    inter_op: int = 0


def apply_backend_config(backend: BackendContext) -> ThreadCounts:
    known = {_INTRA_OP, _INTER_OP, _GLOBAL_POOL, *_READ_BY_THE_SERVER}
    for key in sorted(backend.config.keys() - known):
        backend.logger.warning("--backend-config: '%s' has no effect on ONNX Runtime", key)
    threads = ThreadCounts(_count(backend.config, _INTRA_OP), _count(backend.config, _INTER_OP))
    if _switch(backend.config, _GLOBAL_POOL, default=False):
        global_pool.start(threads.intra_op or backend.cpu_budget, threads.inter_op or 1)
    return threads


class ModelOptions:
    """Checked when it is made, so that a mistake fails the load before any session opens."""

    def __init__(self, model: ModelContext) -> None:
        parameters = model.parameters
        _warn_of_unused_settings(model)
        defaults: ThreadCounts = model.backend.state
        self.threads = ThreadCounts(
            _count(parameters, _INTRA_OP) or defaults.intra_op,
            _count(parameters, _INTER_OP) or defaults.inter_op,
        )
        self._parallel = _switch(parameters, "execution_mode", default=False)
        self._arena = _switch(parameters, "enable_mem_arena", default=True)
        self._pattern = _switch(parameters, "enable_mem_pattern", default=True)
        self._shrink_arenas = _arenas(parameters.get(_SHRINK_ARENAS, ""))
        self._level = model.config.optimization.graph.level
        self._libraries = list(model.config.model_operations.op_library_filename)
        self._entries = {
            # A spinning pool takes cores from the frontends and from other models.
            "session.intra_op.allow_spinning": "0",
            "session.inter_op.allow_spinning": "0",
            **{k: v for k, v in parameters.items() if k.startswith(_SESSION_ENTRY_PREFIXES)},
        }
        self._cpu_providers = _cpu_providers(model)
        self._gpu_providers = _gpu_providers(model)
        self._model = model

    def uses_cuda_graphs(self) -> bool:
        """Ask once the config is complete."""
        asked = [name for name, given in self._gpu_providers if _GRAPH_SWITCHES[name] in given]
        config = self._model.config
        varies = config.max_batch_size > 1 or any(-1 in t.dims or t.optional for t in config.input)
        varies |= any(-1 in state.dims for state in config.sequence_batching.state)
        if asked and varies and self._gpu_providers[0][0] == TENSORRT:
            # That provider has one graph, which it would replay whatever the shapes are.
            self._model.logger.warning(
                "%s has no effect: with the tensorrt accelerator it needs fixed dims, and a "
                "max_batch_size of 0 or 1. The tensorrt backend has graphs for several shapes",
                _GRAPH_SWITCHES[asked[0]],
            )
            return False
        return bool(asked)

    def providers(self, device_id: int | None, *, cuda_graphs: bool = False) -> list[Provider]:
        """In order of preference. ONNX Runtime adds the CPU for nodes that none of them has."""
        if device_id is None:
            return self._cpu_providers
        device = {"device_id": str(device_id)}
        providers = [(name, options | device) for name, options in self._gpu_providers]
        for name, options in providers:
            # A session takes its graphs from its first provider alone.
            if cuda_graphs and name == providers[0][0]:
                options[_GRAPH_SWITCHES[name]] = "True" if name == TENSORRT else "1"
            else:
                options.pop(_GRAPH_SWITCHES[name], None)
        return providers

    def for_session(self, threads: int) -> Any:
        options = ort.SessionOptions()
        if global_pool.sizes:
            options.use_per_session_threads = False
        else:
            # Left at 0, ONNX Runtime counts physical cores and pins threads outside the CPU mask.
            options.intra_op_num_threads = threads
            options.inter_op_num_threads = self.threads.inter_op or threads
        if self._parallel:
            options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        levels = ort.GraphOptimizationLevel
        options.graph_optimization_level = {
            -1: levels.ORT_ENABLE_BASIC,
            1: levels.ORT_ENABLE_EXTENDED,
            2: levels.ORT_DISABLE_ALL,
        }.get(self._level, levels.ORT_ENABLE_ALL)
        options.enable_cpu_mem_arena = self._arena
        options.enable_mem_pattern = self._pattern
        for key, value in self._entries.items():
            options.add_session_config_entry(key, value)
        for library in self._libraries:
            options.register_custom_ops_library(library)
        return options

    def for_run(self, device_id: int | None) -> Any:
        options = ort.RunOptions()
        # The caller is told of a failed run; ONNX Runtime need not print it as well.
        options.log_severity_level = 4
        if self._shrink_arenas:
            # To name an arena that the session lacks would fail every run.
            present = {f"gpu:{device_id}", "cpu:0"} if self._arena else {f"gpu:{device_id}"}
            if arenas := self._shrink_arenas & present:
                options.add_run_config_entry(_SHRINK_ARENAS, ";".join(sorted(arenas)))
        return options


def invalid(message: str) -> ServingError:
    return ServingError(message, Code.INVALID_ARGUMENT)


def _warn_of_unused_settings(model: ModelContext) -> None:
    # Other parts of the server read parameters too, so only near misses are suspect.
    for key in model.parameters.keys() - _PARAMETERS:
        for meant in difflib.get_close_matches(key, _PARAMETERS, n=1, cutoff=0.7):
            model.logger.warning("the parameter '%s' has no effect; did you mean '%s'?", key, meant)
    if global_pool.sizes and model.parameters.keys() & {_INTRA_OP, _INTER_OP}:
        model.logger.warning("its thread counts have no effect beside %s", _GLOBAL_POOL)


def _cpu_providers(model: ModelContext) -> list[Provider]:
    providers: list[Provider] = []
    for accelerator in model.config.optimization.execution_accelerators.cpu_execution_accelerator:
        if accelerator.name != "openvino":
            raise invalid(f"unknown cpu_execution_accelerator '{accelerator.name}'; use openvino")
        if OPENVINO in ort.get_available_providers():
            providers.append((OPENVINO, {"device_type": "CPU", **accelerator.parameters}))
        else:
            model.logger.warning(
                "the openvino accelerator has no effect without onnxruntime-openvino"
            )
    return [*providers, (CPU, {})]


def _gpu_providers(model: ModelContext) -> list[Provider]:
    config, parameters = model.config, model.parameters
    providers: list[Provider] = []
    cuda = {key: parameters[key] for key in _CUDA_PARAMETERS if key in parameters}
    for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator:
        given = dict(accelerator.parameters)
        if "device_id" in given:
            raise invalid("an accelerator cannot set device_id; list the gpus in instance_group")
        for key in _GRAPH_SWITCHES.values():
            if not _switch(given, key, default=False):
                given.pop(key, None)
        if accelerator.name == "cuda":
            cuda |= given
        elif accelerator.name == "tensorrt":
            providers.append((TENSORRT, _tensorrt_options(given)))
        else:
            raise invalid(
                f"unknown gpu_execution_accelerator '{accelerator.name}'; use cuda or tensorrt"
            )
    named = {key: _CUDA_PARAMETERS.get(key, {}).get(value, value) for key, value in cuda.items()}
    return [*providers, (CUDA, named)]


def _tensorrt_options(given: Mapping[str, str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for key, value in given.items():
        if key == "precision_mode":
            if value.upper() not in _PRECISIONS:
                raise invalid(f"precision_mode is '{value}'; use one of {', '.join(_PRECISIONS)}")
            options |= _PRECISIONS[value.upper()]
        elif key == "max_workspace_size_bytes":
            options["trt_max_workspace_size"] = str(_count(given, key))
        elif key.startswith(("trt_", "int8_")):
            name = key if key.startswith("trt_") else f"trt_{key}"
            is_switch = name.endswith(_TENSORRT_SWITCHES)
            options[name] = str(_switch(given, key, default=False)) if is_switch else value
        else:
            raise invalid(
                f"the tensorrt accelerator has no parameter '{key}'; it takes precision_mode, "
                "max_workspace_size_bytes, int8_* and trt_*"
            )
    return options


def _arenas(listed: str) -> set[str]:
    entries = [entry for entry in listed.replace(" ", "").split(";") if entry]
    if not all(re.fullmatch(r"(cpu|gpu)(:\d+)?", entry) for entry in entries):
        raise invalid(f"{_SHRINK_ARENAS} is '{listed}'; write a list such as cpu:0;gpu:0")
    return {entry if ":" in entry else f"{entry}:0" for entry in entries}


def _count(settings: Mapping[str, str], key: str) -> int:
    value = settings.get(key, "0").strip()
    if not value.isdecimal() or int(value) > sys.maxsize:
        raise invalid(f"{key} is '{value}'; it must be a whole number, 0 or more")
    return int(value)


def _switch(settings: Mapping[str, str], key: str, *, default: bool) -> bool:
    value = settings.get(key, str(default)).strip().lower()
    if value not in ("0", "1", "false", "true", "off", "on"):
        raise invalid(f"{key} is '{settings[key]}'; it must be 0 or 1")
    return value in ("1", "true", "on")
