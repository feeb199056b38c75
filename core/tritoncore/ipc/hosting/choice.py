"""Where a model runs: its own parameter decides, else `--backend-config`, else its backend."""

import logging
import sys
from collections.abc import Mapping

from tritoncore.config.options import PROCESSES, ModelOptions
from tritoncore.config.problems import config_error
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import invalid
from tritoncore.plugins import Plugins

PROCESS_KEY = "tritoncore.process"
_WORKERS = "workers"


def default_process(plugin: object, given: Mapping[str, str], config: ModelConfig) -> str:
    declared = getattr(plugin, "PROCESS", "server")
    declared = declared(config) if callable(declared) else declared
    if declared not in (*PROCESSES, _WORKERS):
        raise invalid(f"a backend's PROCESS is {declared!r}; it must be shared, own or server")
    asked = given.get(PROCESS_KEY, "").lower()
    if PROCESS_KEY in given and asked not in PROCESSES:
        raise invalid(
            f"--backend-config {PROCESS_KEY} is '{given[PROCESS_KEY]}'; use shared, own or server"
        )
    return asked if asked and declared != _WORKERS else str(declared)


def is_hosted(
    config: ModelConfig, options: ModelOptions, plugin: object, given: Mapping[str, str]
) -> bool:
    default = default_process(plugin, given, config)
    if default == _WORKERS:
        if options.process not in ("", "own"):
            logging.getLogger("tritoncore.model." + config.name).warning(
                "%s has no effect: each instance of this backend has a process anyway", PROCESS_KEY
            )
        return False
    if options.memory_limit_bytes and options.process not in ("", "own"):
        message = f"tritoncore.memory_limit_bytes cannot apply where {PROCESS_KEY} is not 'own'"
        raise config_error(("parameters", PROCESS_KEY), message, "make it 'own', or remove it")
    return bool(options.memory_limit_bytes) or (options.process or default) != "server"


def module_to_import(plugins: Plugins, name: str) -> str:
    """Empty for a backend that a host finds by its entry point."""
    if name not in plugins.extra:
        return ""
    plugin = plugins.extra[name]
    spec = getattr(plugin, "__spec__", None)
    if spec is None or sys.modules.get(spec.name) is not plugin:
        raise invalid(
            f"{plugins.describe(name)} was given as an object, which another process cannot "
            f"import; give an imported module, or set {PROCESS_KEY} to 'server'"
        )
    return str(spec.name)
