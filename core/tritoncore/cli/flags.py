"""The kinds of flag that `tritonserver` has, for the core's options and the frontends'."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tritoncore.settings import BOOLEANS


class Group(Protocol):
    """A parser, or one of its argument groups."""

    def add_argument(self, *names: str, **options: Any) -> argparse.Action: ...


def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return BOOLEANS[text.lower()]


def integer(low: int = 0, high: float = math.inf) -> Callable[[str], int]:
    """The `type` of a flag that takes a whole number within these bounds."""
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"

    def parse(text: str) -> int:
        try:
            if low <= (value := int(text)) <= high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, not {text!r}")

    return parse


def number(text: str) -> float:
    """The `type` of a flag that takes a finite number which is not negative."""
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}")


def add_switch(group: Group, flag: str, default: bool | None, help: str) -> None:
    """A boolean: `--flag`, `--flag=false` and `--flag off` all work."""
    group.add_argument(
        flag, type=boolean, nargs="?", const=True, default=default, metavar="BOOL", help=help
    )


def add_no_effect(group: Group, flag: str, why: str) -> None:
    """Accepted with any value. Its use adds to `no_effect_warnings`, which `serve` logs."""

    class Warn(argparse.Action):
        def __call__(self, _: object, options: argparse.Namespace, *__: Any, **___: Any) -> None:
            warnings = vars(options).setdefault("no_effect", {})
            warnings[flag] = f"{flag} has no effect: {why}"

    _add_unused(group, flag, Warn, f"No effect: {why}")


def add_refused(group: Group, flag: str, why: str) -> None:
    """Stops the start, unless it is an `--allow-...` flag that is being turned off."""

    class Refuse(argparse.Action):
        def __call__(
            self,
            parser: argparse.ArgumentParser,
            namespace: argparse.Namespace,
            values: str | Sequence[Any] | None,
            option_string: str | None = None,
        ) -> None:
            if not flag.startswith("--allow-") or BOOLEANS.get(str(values).lower(), True):
                parser.error(f"{flag} is not supported: {why}")

    _add_unused(group, flag, Refuse, f"Not supported: {why}")


def no_effect_warnings(options: argparse.Namespace) -> list[str]:
    return list(getattr(options, "no_effect", {}).values())


def _add_unused(group: Group, flag: str, action: type[argparse.Action], help: str) -> None:
    group.add_argument(
        flag,
        action=action,
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="VALUE",
        help=help.replace("%", "%%"),
    )
