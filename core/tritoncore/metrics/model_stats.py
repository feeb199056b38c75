"""The counts of one version of a model.

A success or an execution is only noted down as it happens. `tally` adds the notes up, many at a
time, which costs a request far less; whoever reads the counts calls it first. The metrics page
reads from another thread, so it copies a container before walking it.
"""

import logging
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import add, attrgetter, itemgetter, sub
from time import monotonic_ns, time
from typing import Any, Literal, TypeAlias, get_args

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError, invalid
from tritoncore.metrics import families
from tritoncore.metrics.exposition import Histogram, format_labels
from tritoncore.metrics.record import RequestRecord

FailureReason: TypeAlias = Literal["REJECTED", "CANCELED", "BACKEND", "OTHER"]
IdleSource: TypeAlias = Callable[[], dict[str, tuple[int, int]]]
_Note: TypeAlias = tuple[Any, ...]
"""Its first two fields tell its kind."""

SUMMARY_SAMPLES = 4096
# Enough that the pause for adding them up stays out of the 99th percentile.
_MOST_NOTES = 512
_note_of = attrgetter(
    *("gpu_uuid", "cache_hit", "rows", "accepted_ns", "started_ns"),
    *("compute_start_ns", "compute_end_ns", "finished_ns", "ended_ns"),
)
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
        self.by_batch_size: dict[int, tuple[int, ...]] = {}
        """The count, and the input, infer and output nanoseconds."""
        self.failures: dict[str, int] = dict.fromkeys(get_args(FailureReason), 0)
        self.failure_ns = 0
        self.cache_lookups = {"cache_hit": (0, 0), "cache_miss": (0, 0)}
        self.last_inference = 0.0
        self.histograms: dict[str, Histogram[int]] = {}
        self._summaries = summaries
        self._successes: list[_Note] = []
        self._executions: list[_Note] = []
        self._tallying = threading.Lock()
        self.configure(config)

    def configure(self, config: ModelConfig) -> None:
        """Takes a copy's tags and buckets. A histogram starts again only if its buckets change."""
        self.tally()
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
        self._successes.append(_note_of(record))
        if len(self._successes) >= _MOST_NOTES:
            self.tally()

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
        """Any thread may call it."""
        self._executions.append((gpu_uuid, rows, input_ns, infer_ns, output_ns))
        if len(self._executions) >= _MOST_NOTES:
            self.tally()

    def tally(self) -> None:
        """Brings the counts up to date. Any thread may call it."""
        with self._tallying:
            successes = _take(self._successes)
            for (gpu_uuid, cache_hit), notes in _grouped(successes):
                self._add_successes(self._totals(gpu_uuid), cache_hit, list(notes))
            if successes:
                self.last_inference = time() - (monotonic_ns() - successes[-1][-1]) / 1e9
            for (gpu_uuid, rows), notes in _grouped(_take(self._executions)):
                self._add_executions(self._totals(gpu_uuid), rows, list(notes))

    def _add_successes(self, totals: DeviceTotals, cache_hit: bool, notes: list[_Note]) -> None:
        _, _, rows, accepted, started, start, end, finished, ended = zip(*notes, strict=True)
        took = {"success": list(map(sub, ended, accepted))}
        took["queue"] = list(map(sub, started, accepted))
        totals.successes += len(notes)
        totals.request_ns += sum(took["success"])
        totals.queue_ns += sum(took["queue"])
        self._request.observe_all(took["success"])
        self._queue.observe_all(took["queue"])
        if not cache_hit:
            took["compute_input"] = list(map(sub, start, started))
            took["compute_infer"] = list(map(sub, end, start))
            took["compute_output"] = list(map(sub, finished, end))
            totals.computed += len(notes)
            totals.rows += sum(rows)
            totals.input_ns += sum(took["compute_input"])
            totals.infer_ns += sum(took["compute_infer"])
            totals.output_ns += sum(took["compute_output"])
        if self._summaries:
            for stage, durations in took.items():
                totals.recent[stage].extend(zip(ended, durations, strict=True))

    def _add_executions(self, totals: DeviceTotals, rows: int, notes: list[_Note]) -> None:
        _, sizes, *stages = zip(*notes, strict=True)
        totals.executions += len(notes)
        before = self.by_batch_size.get(rows, (0, 0, 0, 0))
        self.by_batch_size[rows] = tuple(map(add, before, (len(notes), *map(sum, stages))))
        self._batch_size.observe_all(sizes)
        self._execution.observe_all(map(sum, zip(*stages, strict=True)))

    def _totals(self, gpu_uuid: str) -> DeviceTotals:
        return self.by_device.get(gpu_uuid) or self.by_device.setdefault(gpu_uuid, DeviceTotals())


def _grouped(notes: list[_Note]) -> Iterator[tuple[_Note, Iterator[_Note]]]:
    kind = itemgetter(0, 1)
    return groupby(sorted(notes, key=kind), kind)


def _take(notes: list[_Note]) -> list[_Note]:
    """Leaves whatever another thread appends meanwhile."""
    taken = notes.copy()
    del notes[: len(taken)]
    return taken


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
