"""The counts of one version of a model.

The loop is the only writer. The metrics page reads from another thread without a lock, so it
copies a container before walking it, and may see one request counted in part.
"""

import logging
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from time import monotonic_ns, time
from typing import Literal, TypeAlias, get_args

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError, invalid
from tritoncore.metrics import families
from tritoncore.metrics.exposition import Histogram, format_labels
from tritoncore.metrics.record import RequestRecord

FailureReason: TypeAlias = Literal["REJECTED", "CANCELED", "BACKEND", "OTHER"]
IdleSource: TypeAlias = Callable[[], dict[str, tuple[int, int]]]

SUMMARY_SAMPLES = 4096
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
_SECONDS_BUCKETS = (*_SECONDS, 1, 2.5, 5, 10, 30, 60)

logger = logging.getLogger(__name__)


class DeviceTotals:
    """The successes on one GPU, or on none: Triton keeps a series for each."""

    __slots__ = (
        "computed",
        "executions",
        "infer_ns",
        "input_ns",
        "output_ns",
        "queue_ns",
        "recent",
        "request_ns",
        "rows",
        "successes",
    )

    def __init__(self) -> None:
        self.successes = self.computed = self.rows = self.executions = 0
        self.request_ns = self.queue_ns = self.input_ns = self.infer_ns = self.output_ns = 0
        self.recent: dict[str, deque[tuple[int, int]]] = {
            stage: deque(maxlen=SUMMARY_SAMPLES) for stage in families.STAGES
        }
        """For summaries, by stage: when each of the latest requests ended, and what it took."""

    def stages(self) -> dict[str, tuple[int, int]]:
        """Each stage's count and nanoseconds."""
        return {
            "success": (self.successes, self.request_ns),
            "queue": (self.successes, self.queue_ns),
            "compute_input": (self.computed, self.input_ns),
            "compute_infer": (self.computed, self.infer_ns),
            "compute_output": (self.computed, self.output_ns),
        }


class ModelStats:
    """The old and the new copy in a reload share one, so that the counters never start again."""

    def __init__(
        self, name: str, version: str, config: ModelConfig, namespace: str, *, summaries: bool
    ) -> None:
        self.name = name
        self.version = version
        self.namespace = namespace

        # Written by the scheduler.
        self.pending = 0
        self.open = 0
        """Accepted and not ended, whether pending or started."""
        self.staged = 0
        self.idle_sources: list[IdleSource] = []
        """Each maps instance names to their idle time, and the part of it with work pending."""
        self.load_duration_secs: float | None = None

        self.by_device = {"": DeviceTotals()}
        self.by_batch_size: dict[int, list[int]] = {}
        """The count, and the input, infer and output nanoseconds."""
        self.failures: dict[str, int] = dict.fromkeys(get_args(FailureReason), 0)
        self.failure_ns = 0
        self.cache_lookups = {"cache_hit": (0, 0), "cache_miss": (0, 0)}
        self.last_inference = 0.0
        self.histograms: dict[str, Histogram[int]] = {}
        self._summaries = summaries
        self.configure(config)

    def configure(self, config: ModelConfig) -> None:
        """Takes a copy's tags and buckets. A histogram starts again only if its buckets change."""
        histograms = _histograms(self.name, config)
        for name, kept in self.histograms.items():
            if kept.buckets == histograms[name].buckets:
                histograms[name] = kept
        self.histograms = histograms
        self._request = histograms[families.REQUEST_SECONDS.name]
        self._queue = histograms[families.QUEUE_SECONDS.name]
        self._execution = histograms[families.EXECUTION_SECONDS.name]
        self._batch_size = histograms[families.BATCH_SIZE.name]
        self._first_response = histograms[families.FIRST_RESPONSE.name]

        labels = {"namespace": self.namespace} if self.namespace else {}
        labels |= {"model": self.name, "version": self.version}
        for key, value in sorted(config.metric_tags.items()):
            labels["_" + re.sub(r"\W", "_", key, flags=re.ASCII)] = value
        self.labels = format_labels(labels)
        self.cached = config.response_cache.enable
        self.decoupled = config.model_transaction_policy.decoupled

    def record_success(self, record: RequestRecord) -> None:
        totals = self.by_device.get(record.gpu_uuid) or self._add_device(record.gpu_uuid)
        accepted, started = record.accepted_ns, record.started_ns
        request_ns, queue_ns = record.ended_ns - accepted, started - accepted
        totals.successes += 1
        totals.request_ns += request_ns
        totals.queue_ns += queue_ns
        if not record.cache_hit:
            compute_start, compute_end = record.compute_start_ns, record.compute_end_ns
            totals.computed += 1
            totals.rows += record.rows
            totals.input_ns += compute_start - started
            totals.infer_ns += compute_end - compute_start
            totals.output_ns += record.finished_ns - compute_end
        # `Histogram.observe`, without the cost of two calls for each request.
        histogram = self._request
        histogram.counts[bisect_left(histogram.bounds, request_ns)] += 1
        histogram.total += request_ns
        histogram = self._queue
        histogram.counts[bisect_left(histogram.bounds, queue_ns)] += 1
        histogram.total += queue_ns
        self.last_inference = time()
        if self._summaries:
            _remember(totals, record)

    def record_failure(self, reason: FailureReason, duration_ns: int) -> None:
        self.failures[reason] += 1
        self.failure_ns += duration_ns

    def record_first_response(self, duration_ns: int) -> None:
        self._first_response.observe(duration_ns)

    def record_cache(self, hit: bool, duration_ns: int) -> None:
        stage = "cache_hit" if hit else "cache_miss"
        count, total_ns = self.cache_lookups[stage]
        self.cache_lookups[stage] = count + 1, total_ns + duration_ns
        if self._summaries:
            self.by_device[""].recent[stage].append((monotonic_ns(), duration_ns))

    def record_execution(
        self, rows: int, input_ns: int, infer_ns: int, output_ns: int, gpu_uuid: str = ""
    ) -> None:
        totals = self.by_device.get(gpu_uuid) or self._add_device(gpu_uuid)
        totals.executions += 1
        batch = self.by_batch_size.get(rows) or self.by_batch_size.setdefault(rows, [0, 0, 0, 0])
        batch[0] += 1
        batch[1] += input_ns
        batch[2] += infer_ns
        batch[3] += output_ns
        self._batch_size.observe(rows)
        self._execution.observe(input_ns + infer_ns + output_ns)

    def _add_device(self, gpu_uuid: str) -> DeviceTotals:
        return self.by_device.setdefault(gpu_uuid, DeviceTotals())


def _remember(totals: DeviceTotals, record: RequestRecord) -> None:
    recent, now = totals.recent, record.ended_ns
    recent["success"].append((now, now - record.accepted_ns))
    recent["queue"].append((now, record.started_ns - record.accepted_ns))
    if not record.cache_hit:
        recent["compute_input"].append((now, record.compute_start_ns - record.started_ns))
        recent["compute_infer"].append((now, record.compute_end_ns - record.compute_start_ns))
        recent["compute_output"].append((now, record.finished_ns - record.compute_end_ns))


def _histograms(model_name: str, config: ModelConfig) -> dict[str, Histogram[int]]:
    """Empty ones by family name, with the buckets that the config's `model_metrics` asks for."""
    largest = max(config.max_batch_size, 1)
    powers = [1 << power for power in range((largest - 1).bit_length() + 1)]
    histograms: dict[str, Histogram[int]] = {
        families.REQUEST_SECONDS.name: Histogram(_SECONDS_BUCKETS, 10**9),
        families.QUEUE_SECONDS.name: Histogram(_SECONDS_BUCKETS, 10**9),
        families.EXECUTION_SECONDS.name: Histogram(_SECONDS_BUCKETS, 10**9),
        families.BATCH_SIZE.name: Histogram(powers),
        families.FIRST_RESPONSE.name: Histogram((100, 500, 2000, 5000), 10**6),
    }
    for control in config.model_metrics.metric_control:
        name, buckets = control.metric_identifier.family, control.histogram_options.buckets
        if name not in histograms:
            logger.warning(
                "model '%s': model_metrics for '%s' has no effect: the histograms are %s",
                *(model_name, name, ", ".join(histograms)),
            )
        elif buckets:
            try:
                histograms[name] = Histogram(buckets, histograms[name].scale)
            except ServingError as error:
                raise invalid(f"model_metrics for '{name}': {error}") from None
    return histograms
