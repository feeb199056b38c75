"""Everything that one server counts, and the page that shows it."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping

from tritoncore.backend.services import MetricKind
from tritoncore.config.schema import ModelConfig
from tritoncore.metrics import reports
from tritoncore.metrics.custom import CustomMetrics
from tritoncore.metrics.exposition import Family, Page, format_labels
from tritoncore.metrics.model_stats import ModelStats
from tritoncore.metrics.options import parse_options
from tritoncore.metrics.readings import DeviceReadings
from tritoncore.settings import Settings

logger = logging.getLogger(__name__)

Series = Iterable[tuple[Mapping[str, str], float]]
"""The labels and the value of each."""


class Metrics:
    """For the loop, except that any thread may call `render` and `family`."""

    def __init__(self, settings: Settings) -> None:
        self._options = parse_options(settings.metrics_config)
        self._models: dict[tuple[str, str, str], ModelStats] = {}
        self._copies: dict[ModelStats, list[ModelConfig]] = {}
        self._watched: dict[Family, Callable[[], Series]] = {}
        self._custom = CustomMetrics()
        self.family = self._custom.family
        self._devices = DeviceReadings(
            settings.allow_gpu_metrics, settings.allow_cpu_metrics, settings.metrics_interval_ms
        )
        self.device_use = self._devices.use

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

    def watch(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Adds a server-wide gauge. `read` is called on the thread that renders the page."""
        self.watch_series(name, "gauge", description, lambda: [({}, read())])

    def watch_series(
        self, name: str, kind: MetricKind, description: str, read: Callable[[], Series]
    ) -> None:
        self._watched[Family(name, kind, description)] = read

    def render(self) -> bytes:
        page = Page()
        for stats in self._models.copy().values():
            reports.add_series(page, stats, self._options)
            # Offers the GIL, for which the loop would otherwise wait a whole switch interval.
            time.sleep(0)
        for family, read in self._watched.copy().items():
            for labels, value in read():
                page.add(family, format_labels({k: v for k, v in labels.items() if v}), value)
        self._custom.add_series(page)
        try:
            for reading in self._devices.read():
                page.add(*reading)
        except Exception:
            logger.exception("the CPU and GPU metrics could not be read")
        return page.encode()
