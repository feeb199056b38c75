"""Rules for the parameters named `tritoncore.*`, which the server or a backend must declare."""

from collections.abc import Iterator

from tritoncore.config.options import PREFIX, ModelOptions, Option, declared_options
from tritoncore.config.problems import ConfigError, Report, suggest
from tritoncore.config.schema import ModelConfig
from tritoncore.config.tensors import ANY_RANK, any_rank_names
from tritoncore.errors import ServingError
from tritoncore.plugins import Plugins


def check_parameters(
    config: ModelConfig, report: Report, backends: Plugins, *, complete: bool
) -> None:
    for key in sorted(config.parameters):
        if key.startswith(PREFIX):
            try:
                _check_option(config, report, backends, key)
            except ConfigError as error:
                report.problems += error.problems

    dims = {tensor.name: list(tensor.dims) for tensor in config.input}
    dims |= {tensor.name: list(tensor.dims) for tensor in config.output}
    field = ("parameters", ANY_RANK)
    for name in any_rank_names(config):
        if complete and name not in dims:
            report.error(field, f"'{ANY_RANK}' names no tensor '{name}'", suggest(name, dims))
        elif dims.get(name, []) not in ([], [-1]):
            message = f"'{ANY_RANK}' names '{name}', whose dims are {dims[name]}"
            report.error(field, message, "give that tensor dims: [-1]")


def _check_option(config: ModelConfig, report: Report, backends: Plugins, key: str) -> None:
    field, name = ("parameters", key), key.removeprefix(PREFIX)
    known = declared_options(ModelOptions)
    if name in known:
        known[name].read(config, key)
        return
    installed = backends.names()
    # A backend that is no plugin can only be a Python-based one.
    is_plugin = config.backend in installed and not config.runtime.endswith(".py")
    own = config.backend if is_plugin else "python"
    for backend, options in _options_of_backends(backends, first=own):
        if name in options:
            options[name].read(config, key)
            if is_plugin and backend != own:
                message = f"'{key}' has no effect outside {backend.capitalize()} models"
                report.warn(field, message, "remove it")
            return
        known |= options
    if config.backend and own not in installed:
        message = f"'{key}' was not checked: {backends.describe(config.backend)} is not installed"
        report.warn(field, message, "install it")
    else:
        report.error(field, f"there is no setting '{key}'", suggest(name, known))


def _options_of_backends(backends: Plugins, first: str) -> Iterator[tuple[str, dict[str, Option]]]:
    """Lazy, so that a sound config imports no backend but its own."""
    for name in sorted(backends.names(), key=lambda name: name != first):
        try:
            options = getattr(backends.load(name), "MODEL_OPTIONS", None)
        except ServingError as error:
            if name == first:
                raise ConfigError(error.message) from error
            continue  # A broken backend costs only its own models.
        if options:
            yield name, declared_options(options)
