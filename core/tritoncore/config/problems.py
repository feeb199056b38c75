"""What can be wrong with a config, and how it is told to the user."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum
from pathlib import Path

from tritoncore.errors import Code, ServingError

# Field names, list indexes and map keys, from the root down: ("input", 0, "dims").
FieldPath = tuple[str | int, ...]

_MOST_NAMES_LISTED = 20


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True)
class Problem:
    severity: Severity
    message: str
    fix: str = ""
    file: Path | None = None
    line: int | None = None
    text: str = ""  # The offending line.
    field: FieldPath = ()

    def __post_init__(self) -> None:
        # All three quote the config, whose control characters must not reach a log or terminal.
        for name in ("message", "fix", "text"):
            object.__setattr__(self, name, printable(getattr(self, name)))

    @property
    def location(self) -> str:
        return printable(":".join(str(part) for part in (self.file, self.line) if part))

    def __str__(self) -> str:
        """One line, for logs and error responses."""
        place = f"{self.location}: " if self.location else ""
        text = f" (in `{self.text}`)" if self.text else ""
        fix = f"; {self.fix}" if self.fix else ""
        return f"{place}{self.message}{text}{fix}"


class ConfigError(ServingError):
    """A config that cannot be served. `problems` holds every reason."""

    def __init__(self, problems: Iterable[Problem] | str) -> None:
        if isinstance(problems, str):
            problems = [Problem(Severity.ERROR, problems)]
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)), Code.INVALID_ARGUMENT)


class Report:
    """Collects problems, so that one pass finds them all."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []

    def add(self, problems: Iterable[Problem]) -> None:
        self.problems += problems

    def error(self, field: FieldPath, message: str, fix: str) -> None:
        self.add([Problem(Severity.ERROR, message, fix, field=field)])

    def warn(self, field: FieldPath, message: str, fix: str) -> None:
        self.add([Problem(Severity.WARNING, message, fix, field=field)])


def printable(text: str) -> str:
    return "".join(
        character if character.isprintable() else " " if character.isspace() else "\ufffd"
        for character in text
    )


def config_error(field: FieldPath, message: str, fix: str) -> ConfigError:
    return ConfigError([Problem(Severity.ERROR, message, fix, field=field)])


def raise_errors(problems: list[Problem]) -> list[Problem]:
    """Raise the errors, if there are any; otherwise return the warnings."""
    if errors := [problem for problem in problems if problem.severity == Severity.ERROR]:
        raise ConfigError(errors)
    return problems


def closest(wrong: str, valid: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in valid}
    close = get_close_matches(wrong.lower()[:200], by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[close[0]] if close else None


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A fix for an unknown name: the closest valid one, or else the list."""
    names = list(valid)
    if close := closest(wrong, names):
        return f"did you mean '{close}'?"
    if not names:
        return "remove it"
    more = ", ..." if len(names) > _MOST_NAMES_LISTED else ""
    return f"use one of: {', '.join(names[:_MOST_NAMES_LISTED])}{more}"
