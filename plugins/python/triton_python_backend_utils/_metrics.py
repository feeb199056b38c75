"""Custom metrics, which appear on the server's metrics page for as long as they are held."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from enum import IntEnum

from . import _host
from ._errors import TritonModelException, member, printable


class MetricKind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class _Held:
    """Something on the server, known by its handle."""

    _handle = 0

    def _open(self, service: str, *arguments: object) -> None:
        self._opener, self._pid = _host.current, os.getpid()
        self._handle = self._opener.ask(service, *arguments)

    @property
    def _host(self) -> _host.Host:
        """A fork has its own way to the server."""
        return self._opener if self._pid == os.getpid() else _host.current

    def __del__(self) -> None:
        if self._handle and self._pid == os.getpid():
            self._opener.tell("close_metric", self._handle)


class Metric(_Held):
    """One series. Instances that ask for the same labels share it."""

    def __init__(
        self, family: MetricFamily, labels: Mapping[str, str], buckets: Iterable[float] | None
    ) -> None:
        if (buckets is None) == (family._kind == MetricKind.HISTOGRAM):
            raise TritonModelException("a histogram needs buckets, and no other kind takes them")
        if not isinstance(labels, Mapping):
            raise TritonModelException(f"labels must be a dict, not {type(labels).__name__}")
        self._family = family
        plain = {printable(name): printable(value) for name, value in labels.items()}
        bounds = None if buckets is None else [float(bound) for bound in buckets]
        self._open("open_metric", family._handle, plain, bounds)

    def increment(self, value: float) -> None:
        self._require("increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if self._family._kind == MetricKind.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter cannot be incremented by {value}")
        self._host.tell("increment", self._handle, float(value))

    def set(self, value: float) -> None:
        self._require("set", MetricKind.GAUGE)
        self._host.tell("set", self._handle, float(value))

    def observe(self, value: float) -> None:
        self._require("observe", MetricKind.HISTOGRAM)
        self._host.tell("observe", self._handle, float(value))

    def value(self) -> float:
        self._require("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(self._host.ask("value", self._handle))

    def _require(self, operation: str, *kinds: MetricKind) -> None:
        if self._family._kind not in kinds:
            raise TritonModelException(f"a {self._family._kind.name.lower()} has no {operation}()")


class MetricFamily(_Held):
    MetricKind = MetricKind
    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: int) -> None:
        self._kind = member(MetricKind, kind)
        self._open("open_family", printable(name), printable(description), self._kind.name.lower())

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        return Metric(self, labels or {}, buckets)
