"""The metrics that models and backends define. Any thread may use them: one lock guards all.

Each caller gets a handle of its own on a shared family or series, which lasts until the last
handle is closed.
"""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from tritoncore.backend.services import MetricKind
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.metrics.exposition import Family, Histogram, Page, format_labels
from tritoncore.metrics.families import RESERVED_NAMES

_METRIC_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_KINDS = get_args(MetricKind)
_SERVER_PREFIXES = ("nv_cache_", "nv_cpu_", "nv_energy_", "nv_gpu_", "nv_pinned_", "tritoncore_")


@dataclass(slots=True)
class _Series:
    histogram: Histogram | None
    value: float = 0.0
    handles: int = 0


@dataclass(slots=True)
class _SharedFamily:
    family: Family
    series: dict[str, _Series] = field(default_factory=dict)
    handles: set["FamilyHandle"] = field(default_factory=set)


class CustomMetrics:
    def __init__(self) -> None:
        # Reentrant, because a handle may be closed by a finaliser, which can run anywhere.
        self.lock = threading.RLock()
        self.families: dict[str, _SharedFamily] = {}

    def family(self, name: str, description: str, kind: str) -> "FamilyHandle":
        if kind not in _KINDS:
            raise invalid(f"metric '{name}' has the kind {kind!r}; use one of {', '.join(_KINDS)}")
        if not _METRIC_NAME.fullmatch(name):
            raise invalid(
                f"{name!r} is not a metric name: use letters, digits, '_' and ':', "
                "and do not start with a digit"
            )
        family = Family(name, kind, description)
        with self.lock:
            if (shared := self.families.get(name)) is None:
                self._check_unused(family)
                shared = self.families[name] = _SharedFamily(family)
            elif shared.family.kind != kind:
                raise ServingError(
                    f"metric '{name}' already exists as a {shared.family.kind}", Code.ALREADY_EXISTS
                )
            shared.handles.add(handle := FamilyHandle(self, shared))
        return handle

    def _check_unused(self, family: Family) -> None:
        """One clash of names would make Prometheus refuse the whole page."""
        names = family.sample_names()
        if names & RESERVED_NAMES or family.name.startswith(_SERVER_PREFIXES):
            raise invalid(f"the metric name '{family.name}' is kept for the server's own metrics")
        for other in list(self.families.values()):
            if names & other.family.sample_names():
                raise ServingError(
                    f"metric '{family.name}' clashes with the series of '{other.family.name}'",
                    Code.ALREADY_EXISTS,
                )

    def add_series(self, page: Page) -> None:
        # Copies rather than the lock, which the loop would otherwise wait for during a scrape.
        for shared in self.families.copy().values():
            for labels, series in shared.series.copy().items():
                if series.histogram:
                    page.add_histogram(shared.family, labels, series.histogram)
                else:
                    page.add(shared.family, labels, series.value)


@dataclass(eq=False)
class FamilyHandle:
    registry: CustomMetrics
    shared: _SharedFamily
    metrics: set["MetricHandle"] = field(default_factory=set)

    def metric(
        self, labels: Mapping[str, str], buckets: Sequence[float] | None = None
    ) -> "MetricHandle":
        name, kind = self.shared.family.name, self.shared.family.kind
        for label, text in labels.items():
            if not _LABEL_NAME.fullmatch(label) or (label == "le" and kind == "histogram"):
                raise invalid(f"metric '{name}' cannot have a label named {label!r}")
            if not isinstance(text, str):
                raise invalid(f"label '{label}' of metric '{name}' must be a string, not {text!r}")
        if (kind == "histogram") != (buckets is not None):
            raise invalid(
                f"{kind} '{name}' {'needs' if buckets is None else 'cannot have'} buckets"
            )
        fresh = _Series(None if buckets is None else Histogram(buckets))
        # To Prometheus an empty label is the same as none.
        key = format_labels({label: text for label, text in sorted(labels.items()) if text})
        with self.registry.lock:
            if self not in self.shared.handles:
                raise invalid(f"the family of metric '{name}' has been closed")
            series = self.shared.series.setdefault(key, fresh)
            series.handles += 1
            self.metrics.add(handle := MetricHandle(self, key, series))
        return handle

    def close(self) -> None:
        """Also closes the metrics made through this handle."""
        with self.registry.lock:
            for metric in list(self.metrics):
                metric.close()
            if self.shared.handles == {self}:
                del self.registry.families[self.shared.family.name]
            self.shared.handles.discard(self)


@dataclass(eq=False)
class MetricHandle:
    _owner: FamilyHandle
    _labels: str
    _series: _Series

    def value(self) -> float:
        self._require("value", "counter", "gauge")
        return self._series.value

    def increment(self, amount: float) -> None:
        family = self._require("increment", "counter", "gauge")
        if family.kind == "counter" and not amount >= 0:
            raise invalid(f"counter '{family.name}' can only go up, not by {amount}")
        with self._owner.registry.lock:
            self._series.value += float(amount)

    def set(self, value: float) -> None:
        self._require("set", "gauge")
        with self._owner.registry.lock:
            self._series.value = float(value)

    def observe(self, value: float) -> None:
        self._require("observe", "histogram")
        assert self._series.histogram
        with self._owner.registry.lock:
            self._series.histogram.observe(float(value))

    def close(self) -> None:
        with self._owner.registry.lock:
            if self in self._owner.metrics:
                self._owner.metrics.remove(self)
                self._series.handles -= 1
                if not self._series.handles:
                    del self._owner.shared.series[self._labels]

    def _require(self, operation: str, *kinds: str) -> Family:
        family = self._owner.shared.family
        if self not in self._owner.metrics:
            raise invalid(f"metric '{family.name}', or its family, has been closed")
        if family.kind not in kinds:
            message = f"{family.kind} '{family.name}' does not support {operation}"
            raise ServingError(message, Code.UNSUPPORTED)
        return family
