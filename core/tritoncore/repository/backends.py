"""The backends in use. Each is imported and entered when a model first needs it."""

import logging
import runpy
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pluggy

from tritoncore.backend import (
    Backend,
    BackendContext,
    BatchMeasure,
    BatchRule,
    ModelContext,
    Services,
)
from tritoncore.backend.fitting import enter_backend, hooks_of
from tritoncore.backend.hooks import API_VERSION, BackendHooks
from tritoncore.config.options import ModelOptions
from tritoncore.config.schema import ModelConfig
from tritoncore.devices.cpu import cpu_budget
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.ipc.hosting import HostedBackend
from tritoncore.ipc.hosting.choice import PROCESS_KEY, is_hosted
from tritoncore.plugins import BACKENDS
from tritoncore.repository.paths import BATCH_STRATEGY_PATH, MODEL_DIRECTORY, is_plain_name
from tritoncore.settings import Settings

logger = logging.getLogger("tritoncore.repository")

_OUR_PLUGINS = {
    "onnxruntime": "onnx",
    "python": "python",
    "pytorch": "pytorch",
    "tensorrt": "tensorrt",
    "transformers": "transformers",
}
_OTHER_FRAMEWORKS = {"tensorflow", "openvino", "vllm", "tensorrtllm", "fil", "dali"}
_STRATEGY_FILE = "batchstrategy.py"


@dataclass(frozen=True)
class OpenBackend:
    context: BackendContext
    traits: Backend
    hooks: pluggy.HookRelay

    def model_context(
        self, name: str, directory: Path, config: ModelConfig, settings: Settings
    ) -> ModelContext:
        """For one version's folder, with a copy of the config for the backend to complete."""
        config = deepcopy(config)
        if not config.default_model_filename:
            config.default_model_filename = self.traits.default_model_filename
        text = self.context.config.get("default-max-batch-size", "4")
        if not text.isdecimal():
            raise invalid(f"--backend-config default-max-batch-size is '{text}', not a number")
        options = ModelOptions.read(config, settings)
        return ModelContext(
            backend=self.context,
            name=name,
            version=int(directory.name),
            directory=directory.absolute(),
            config=config,
            auto_complete=not settings.disable_auto_complete_config,
            default_max_batch_size=int(text),
            execute_timeout_secs=options.execute_timeout_secs,
            memory_limit_bytes=options.memory_limit_bytes,
            logger=logging.getLogger("tritoncore.model." + name),
        )

    def batching(self, model: ModelContext) -> tuple[BatchRule | None, BatchMeasure | None]:
        """Each from the model's own strategy file, else the backend's."""
        rule = measure = None
        if path := _strategy_path(model):
            what = f"the batch strategy {path}"
            # Unlike a plugin, it need not state its version.
            strategy = SimpleNamespace(**{"API_VERSION": API_VERSION} | runpy.run_path(str(path)))
            measures = hasattr(strategy, "tritoncore_batch_measure")
            required = "tritoncore_batch_measure" if measures else "tritoncore_batch_rule"
            hooks = hooks_of(strategy, BackendHooks, required, what)
            rule = hooks.tritoncore_batch_rule(model=model)
            measure = hooks.tritoncore_batch_measure(model=model)
            if not model.config.HasField("dynamic_batching"):
                model.logger.warning("%s has no effect without dynamic_batching", what)
        return (
            rule or self.hooks.tritoncore_batch_rule(model=model),
            measure or self.hooks.tritoncore_batch_measure(model=model),
        )


class Backends:
    """Called from loading threads. A slow or broken backend holds up only its own models."""

    def __init__(
        self,
        services: Services,
        settings: Settings,
        extra: Mapping[str, object],
        *,
        use_hosts: bool = True,
    ) -> None:
        self.has_one_model = False
        self._use_hosts = use_hosts
        self._services = services
        self._settings = settings
        self.plugins = replace(BACKENDS, extra=extra)
        self._cpu_budget = cpu_budget(settings.cpu_budget)
        self._imported: dict[str, object] = {}
        self._open: dict[tuple[str, str, bool], OpenBackend] = {}
        self._locks: dict[tuple[str, str, bool], threading.Lock] = {}
        self._stack = ExitStack()

    def open(self, config: ModelConfig) -> OpenBackend:
        name, plugin_name = config.backend, self._plugin_name(config)
        options = ModelOptions.read(config, self._settings)
        hosted = is_hosted(
            config, options, self._import(plugin_name), self._given(name, plugin_name)
        )
        key = name, plugin_name, hosted and self._use_hosts
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._open:
                self._open[key] = self._enter(*key)
            return self._open[key]

    def close(self) -> None:
        try:
            self._stack.close()
        except Exception:
            logger.exception("a backend failed to shut down")

    def _plugin_name(self, config: ModelConfig) -> str:
        name = config.backend
        is_plugin = name in self._imported or name in self.plugins.names()
        folder = Path(self._settings.backend_directory, name)
        is_python_based = is_plain_name(name) and (folder / "model.py").exists()
        if config.runtime.endswith(".py"):
            plugin = self._import(name) if is_plugin and not is_python_based else None
            return name if config.runtime in getattr(plugin, "RUNTIMES", ()) else "python"
        if is_plugin or is_python_based:
            return name if is_plugin else "python"
        raise self._missing(name)

    def _import(self, plugin_name: str) -> object:
        if plugin_name not in self._imported:
            plugin = self.plugins.load(plugin_name)
            if plugin is None:
                raise self._missing(plugin_name)
            self._imported[plugin_name] = plugin
        return self._imported[plugin_name]

    def _given(self, name: str, plugin_name: str) -> dict[str, str]:
        given = self._settings.backend_config
        return {
            "min-compute-capability": str(self._settings.min_supported_compute_capability),
            **given.get("", {}),
            **given.get(plugin_name, {}),
            **given.get(name, {}),
        }

    def _enter(self, name: str, plugin_name: str, hosted: bool) -> OpenBackend:
        what, given = self.plugins.describe(plugin_name), self._given(name, plugin_name)
        plugin = self._import(plugin_name)
        hooks = hooks_of(plugin, BackendHooks, "tritoncore_instance", what)
        if hosted:
            proxy = HostedBackend(self.plugins, plugin_name, given, self._settings)
            hooks = hooks_of(proxy, BackendHooks, "tritoncore_instance", what)
        context = BackendContext(
            name=name,
            config={key: value for key, value in given.items() if key != PROCESS_KEY},
            directory=Path(self._settings.backend_directory).absolute(),
            cpu_budget=self._cpu_budget,
            has_one_model=self.has_one_model,
            services=self._services,
            logger=logging.getLogger("tritoncore.backend." + name),
        )
        return OpenBackend(context, enter_backend(hooks, context, self._stack, what), hooks)

    def _missing(self, name: str) -> ServingError:
        if name in _OUR_PLUGINS:
            fix = f"in a checkout of tritoncore, run `pip install ./plugins/{_OUR_PLUGINS[name]}`"
        elif name in _OTHER_FRAMEWORKS:
            fix = (
                'tritoncore has none for it, so export the model to ONNX (backend: "onnxruntime") '
                'or run it from a model.py (backend: "python")'
            )
        else:
            fix = (
                f"the installed backends are: {', '.join(self.plugins.names()) or 'none'}; "
                f"a Python-based one goes in {self._settings.backend_directory}/{name}/model.py"
            )
        return ServingError(f"the backend '{name}' is not installed; {fix}", Code.INVALID_ARGUMENT)


def _strategy_path(model: ModelContext) -> Path | None:
    folder = model.directory.parent
    if given := model.parameters.get(BATCH_STRATEGY_PATH):
        path = folder / given.removeprefix(MODEL_DIRECTORY)
        if path.suffix != ".py" or not path.is_file():
            raise invalid(
                f"{BATCH_STRATEGY_PATH} is '{given}'; it must name a Python file that implements "
                "the hook tritoncore_batch_rule"
            )
        return path
    for place in (model.directory, folder, model.backend.directory / model.backend.name):
        if (place / _STRATEGY_FILE).is_file():
            return place / _STRATEGY_FILE
        if (place / "batchstrategy.so").is_file():
            raise invalid(f"{place}/batchstrategy.so cannot run here; port it to {_STRATEGY_FILE}")
    return None
