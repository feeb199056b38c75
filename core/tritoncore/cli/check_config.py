"""What `tritoncore check` has found out about a model, and the check of a config on its own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritoncore.config import ModelConfig, locate, read_config, validate_config
from tritoncore.config.defaults import apply_defaults, is_ensemble, resolve_backend
from tritoncore.config.problems import ConfigError, FieldPath, Problem, Report, Severity
from tritoncore.errors import as_serving_error


@dataclass(eq=False)
class Checked(Report):
    name: str
    path: Path
    source: Path | None = None
    config: ModelConfig | None = None
    """None if it could not be read."""
    is_complete: bool = False
    problems: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(problem.severity != Severity.ERROR for problem in self.problems)

    def add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            (problem,) = locate([problem], self.source if problem.field else None)
            problem = replace(problem, file=problem.file or self.path)
            # Some rules run both before and after completion.
            if problem not in self.problems:
                self.problems.append(problem)

    @contextmanager
    def attempt(self, where: FieldPath = (), severity: Severity = Severity.ERROR) -> Iterator[None]:
        """Records a failure, in the words that a load would give, and lets the check go on."""
        try:
            yield
        except ConfigError as error:
            self.add(error.problems)
        except Exception as error:
            # The server's messages give the cause, a semicolon, and the remedy.
            message, _, fix = as_serving_error(error).message.partition("; ")
            if message.count("(") != message.count(")"):
                message, fix = f"{message}; {fix}", ""
            self.add([Problem(severity, message, fix, field=where)])


def check_lone_config(path: Path) -> Checked:
    """Judges the config alone: whatever a model's files could supply may be missing."""
    result = Checked(path.stem, path, source=path)
    with result.attempt():
        config = result.config = read_config(path)
        if config == ModelConfig():
            result.warn((), "the config sets nothing", "check that the file was saved")
        result.name = config.name or result.name
        if config.backend or config.platform or config.default_model_filename:
            # A wrong platform is reported by the rules.
            with suppress(ConfigError):
                resolve_backend(config, ())
        apply_defaults(config, config.name)
        result.add(validate_config(config, source=path, complete=False))
        result.is_complete = is_ensemble(config)
    return result
