"""What the commands share: their options, and printing what they found."""

import argparse
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil


def parser(
    description: str | None, *, peer: bool = False, seconds: float = 0, rounds: int = 0
) -> argparse.ArgumentParser:
    """Adds each of the usual options that is given a default."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if peer:
        text = "a folder with the commands tritonserver and perf_analyzer (default: install them)"
        options.add_argument("--peer", type=Path, metavar="DIR", help=text)
    if seconds:
        text = f"the length of each measurement (default: {seconds})"
        options.add_argument("--seconds", type=float, default=seconds, help=text)
    if rounds:
        text = f"report the medians of this many interleaved rounds (default: {rounds})"
        options.add_argument("--rounds", type=int, default=rounds, help=text)
    return options


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    cells = [list(rows[0]), *([_format(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in cells)


def machine() -> str:
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    processor = names[0].partition(":")[2].strip() if names else platform.machine()
    return (
        f"{len(os.sched_getaffinity(0))} logical CPUs of {processor}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )


def _format(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
