"""Lengths of time, as people type and read them."""

import argparse
import re

_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60}


def duration(text: str) -> float:
    """In seconds. A bare number could be either of two units, unless it is 0."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(\D*)", text.strip().lower())
    if not match or (match[2] not in _SECONDS and (match[2] or float(match[1]))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time with a unit, such as 150ms or 2s")
    return float(match[1]) * _SECONDS.get(match[2], 0)


def spoken(secs: float) -> str:
    unit = "s" if secs >= 1 else "ms" if secs >= 1e-3 else "µs"
    value = secs / _SECONDS[unit]
    return f"{value:.{int(value < 10)}f} {unit}"
