"""Run every rule over a config."""

from pathlib import Path
from typing import Any

from tritoncore.config.defaults import is_ensemble
from tritoncore.config.ensemble import check_ensemble
from tritoncore.config.problems import Problem, Report, raise_errors
from tritoncore.config.rules.batching import check_batching
from tritoncore.config.rules.fields import check_fields
from tritoncore.config.rules.model import check_model
from tritoncore.config.rules.parameters import check_parameters
from tritoncore.config.rules.scheduling import check_scheduling
from tritoncore.config.rules.tensors import check_tensors
from tritoncore.config.rules.warmup import check_warmup
from tritoncore.config.schema import ModelConfig
from tritoncore.config.source import locate
from tritoncore.plugins import BACKENDS, Plugins


def validate_config(
    config: ModelConfig,
    *,
    source: Path | None = None,
    complete: bool = True,
    backends: Plugins = BACKENDS,
) -> list[Problem]:
    """Every error and warning that the config alone gives rise to.

    `source` is the file it came from, for line numbers. With `complete=False`, whatever a
    backend may yet fill in is allowed to be missing. `backends` may declare parameters.
    """
    # An ensemble has no backend to complete it.
    complete = complete or is_ensemble(config)
    report = Report()
    check_model(config, report)
    check_tensors(config, report, complete=complete)
    check_scheduling(config, report, complete=complete)
    check_warmup(config, report, complete=complete)
    check_parameters(config, report, backends, complete=complete)
    if complete:
        check_batching(config, report)
    check_fields(config, report)
    if is_ensemble(config):
        report.problems += check_ensemble(config, lambda name, version: None)
    return locate(report.problems, source, with_text_warnings=True)


def require_valid(config: ModelConfig, **options: Any) -> list[Problem]:
    """Raise ConfigError if `validate_config` finds errors; otherwise return its warnings.

    Entries that the warnings say are ignored are removed, so that nothing later meets them.
    """
    warnings = raise_errors(validate_config(config, **options))
    for tensors in (config.input, config.output):
        names = [tensor.name for tensor in tensors]
        for index in reversed(range(len(names))):
            if names.index(names[index]) < index:
                del tensors[index]
    for index in reversed(range(len(config.model_warmup))):
        if not config.model_warmup[index].batch_size:
            del config.model_warmup[index]
    return warnings
