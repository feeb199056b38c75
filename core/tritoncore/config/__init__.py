"""A model's configuration: reading, completing and checking `config.pbtxt`.

A load takes these steps, in order:

    read_config -> apply_defaults -> resolve_backend -> require_valid(complete=False)
    -> the backend calls complete_config -> apply_defaults -> require_valid

The messages themselves are in `tritoncore.config.schema`.
"""

from tritoncore.config.completion import TensorSpec, complete_config
from tritoncore.config.defaults import apply_defaults, resolve_backend
from tritoncore.config.ensemble import check_ensemble
from tritoncore.config.json_form import config_to_dict, parse_config_json
from tritoncore.config.problems import ConfigError, Problem, Severity
from tritoncore.config.reader import read_config
from tritoncore.config.schema import ModelConfig
from tritoncore.config.source import locate
from tritoncore.config.validation import require_valid, validate_config

__all__ = [
    "ConfigError",
    "ModelConfig",
    "Problem",
    "Severity",
    "TensorSpec",
    "apply_defaults",
    "check_ensemble",
    "complete_config",
    "config_to_dict",
    "locate",
    "parse_config_json",
    "read_config",
    "require_valid",
    "resolve_backend",
    "validate_config",
]
