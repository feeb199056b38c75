"""Prometheus's text format.

prometheus_client's writer adds `_total` to every counter, and Triton's dashboards need the names
without it.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tritoncore.errors import invalid

_HELP_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class Family(NamedTuple):
    name: str
    kind: str
    description: str

    def sample_names(self) -> set[str]:
        suffixes = {"histogram": ("_bucket", "_sum", "_count"), "summary": ("_sum", "_count")}
        return {self.name + suffix for suffix in ("", *suffixes.get(self.kind, ()))}


class Histogram:
    """Observations are kept in a unit of the caller's choice, `scale` of which make one shown."""

    def __init__(self, buckets: Sequence[float], scale: int = 1) -> None:
        self.buckets = tuple(bucket for bucket in buckets if bucket != math.inf)
        if not all(map(math.isfinite, self.buckets)) or any(a >= b for a, b in pairwise(buckets)):
            raise invalid(f"a histogram's buckets must be increasing numbers, not {list(buckets)}")
        self.scale = scale
        # Whole bounds for whole observations: comparing an int with a float is slower.
        self.bounds = self.buckets if scale == 1 else [round(b * scale) for b in self.buckets]
        self.counts = [0] * (len(self.buckets) + 1)
        self.total: float = 0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def observe_all(self, values: Iterable[int]) -> None:
        ranked = sorted(values)
        edges = [0, *(bisect_right(ranked, bound) for bound in self.bounds), len(ranked)]
        for index, (below, up_to) in enumerate(pairwise(edges)):
            self.counts[index] += up_to - below
        self.total += sum(ranked)


def format_labels(labels: Mapping[str, str]) -> str:
    return ",".join(f'{name}="{text.translate(_LABEL_ESCAPES)}"' for name, text in labels.items())


def join_labels(*parts: str) -> str:
    return ",".join(filter(None, parts))


def format_number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    if math.isfinite(value):
        return repr(float(value)).removesuffix(".0")
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"


@lru_cache
def _format_bounds(buckets: tuple[float, ...]) -> list[str]:
    return [format_number(bucket) for bucket in (*buckets, math.inf)]


class Page:
    """Takes samples in any order, and writes each family's together. `labels` come formatted."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}

    def _lines_of(self, family: Family) -> list[str]:
        if (lines := self._lines.get(family.name)) is None:
            lines = self._lines[family.name] = [
                f"# HELP {family.name} {family.description.translate(_HELP_ESCAPES)}\n",
                f"# TYPE {family.name} {family.kind}\n",
            ]
        return lines

    def add(self, family: Family, labels: str, value: float, suffix: str = "") -> None:
        braces = f"{{{labels}}}" if labels else ""
        self._lines_of(family).append(f"{family.name}{suffix}{braces} {format_number(value)}\n")

    def add_histogram(self, family: Family, labels: str, histogram: Histogram) -> None:
        # One copy, so that the buckets agree with each other while observations go on.
        counts = list(accumulate(histogram.counts.copy()))
        head = f"{family.name}_bucket{{{join_labels(labels, 'le=')}"
        bounds = _format_bounds(histogram.buckets)
        self._lines_of(family).extend(
            [f'{head}"{bound}"}} {count}\n' for bound, count in zip(bounds, counts, strict=True)]
        )
        self.add(family, labels, histogram.total / histogram.scale, "_sum")
        self.add(family, labels, counts[-1], "_count")

    def encode(self) -> bytes:
        # A folder's name need not be valid UTF-8, but the page must be.
        return "".join(map("".join, self._lines.values())).encode(errors="replace")
