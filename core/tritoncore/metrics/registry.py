"""Everything that one server counts, and the page that shows it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from tritoncore.backend.services import MetricFamily, MetricKind
from tritoncore.config.schema import ModelConfig
from tritoncore.metrics import reports
from tritoncore.metrics.custom import CustomMetrics
from tritoncore.metrics.exposition import Family, Page, format_labels
from tritoncore.metrics.model_stats import ModelStats
from tritoncore.metrics.options import parse_options
from tritoncore.settings import Settings

if TYPE_CHECKING:
    from tritoncore.devices.readings import DeviceCollector

logger = logging.getLogger(__name__)


class Counted(Protocol):
    @property
    def stats(self) -> ModelStats: ...


class Metrics:
    """For the loop, except that any thread may call `render` and `family`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options = parse_options(settings.metrics_config)
        self._models: dict[tuple[str, str, str], ModelStats] = {}
        self._copies: dict[ModelStats, list[ModelConfig]] = {}
        self._gauges: dict[Family, Callable[[], float]] = {}
        self._custom = CustomMetrics()
        self._devices_lock = threading.Lock()

    def acquire(
        self, name: str, version: str, config: ModelConfig, namespace: str = ""
    ) -> ModelStats:
        """The counts for a new copy of a model, shared with any copy that it will replace."""
        stats = self._models.get((namespace, name, version))
        if stats is None:
            summaries = self._options.summary_latencies
            stats = ModelStats(name, version, config, namespace, summaries=summaries)
            self._models[namespace, name, version] = stats
        self._copies.setdefault(stats, []).append(config)
        return stats

    def release(self, stats: ModelStats, config: ModelConfig) -> None:
        """A model's series go with its last copy.

        Tags and buckets are those of the oldest copy, so one that fails to load changes nothing.
        """
        copies = self._copies[stats]
        copies.remove(config)
        if copies:
            stats.configure(copies[0])
        else:
            del self._copies[stats], self._models[stats.namespace, stats.name, stats.version]

    def family(self, name: str, description: str, kind: MetricKind) -> MetricFamily:
        return self._custom.family(name, description, kind)

    def watch(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Adds a server-wide gauge. `read` is called on the thread that renders the page."""
        self._gauges[Family(name, "gauge", description)] = read

    def statistics(self, models: Iterable[Counted]) -> list[dict[str, Any]]:
        return [reports.statistics(model.stats) for model in models]

    def render(self) -> bytes:
        page = Page()
        for stats in self._models.copy().values():
            reports.add_series(page, stats, self._options)
            # Offers the GIL, for which the loop would otherwise wait a whole switch interval.
            time.sleep(0)
        for family, read in self._gauges.copy().items():
            page.add(family, "", read())
        self._custom.add_series(page)
        if self._settings.allow_gpu_metrics or self._settings.allow_cpu_metrics:
            try:
                self._add_device_readings(page)
            except Exception:
                logger.exception("the CPU and GPU metrics could not be read")
        return page.encode()

    def _add_device_readings(self, page: Page) -> None:
        with self._devices_lock:
            readings = list(self._devices.collect())
        for reading in readings:
            family = Family(reading.name, reading.type, reading.documentation)
            for sample in reading.samples:
                page.add(family, format_labels(sample.labels), sample.value)

    @cached_property
    def _devices(self) -> "DeviceCollector":
        """Made at the first scrape: a server that nobody scrapes never loads NVML."""
        from tritoncore.devices.readings import DeviceCollector

        settings = self._settings
        return DeviceCollector(
            settings.allow_gpu_metrics, settings.allow_cpu_metrics, settings.metrics_interval_ms
        )
