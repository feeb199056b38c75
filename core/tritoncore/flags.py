"""The kinds of flag that `tritonserver` has, for the core's options and the frontends'."""

import argparse
import math
from collections.abc import Callable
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
    warning = f"{flag} has no effect: {why}"
    group.add_argument(
        flag,
        dest="no_effect",
        action="append",
        nargs="?",
        const=warning,
        type=lambda _: warning,
        metavar="VALUE",
        help=f"No effect: {why}.".replace("%", "%%"),
    )


def no_effect_warnings(options: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(getattr(options, "no_effect", None) or ()))


def add_refused(group: Group, flag: str, why: str) -> None:
    """Stops the start, unless it is an `--allow-...` flag that is being turned off."""

    def refuse(text: str) -> None:
        if not flag.startswith("--allow-") or BOOLEANS.get(text.lower(), True):
            raise argparse.ArgumentTypeError(f"not supported: {why}")

    help = f"Not supported: {why}.".replace("%", "%%")
    group.add_argument(flag, nargs="?", const="true", type=refuse, metavar="VALUE", help=help)
