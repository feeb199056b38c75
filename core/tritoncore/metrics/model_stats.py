"""The counts of one version of a model.

A success or an execution is only noted down as it happens. `tally` adds the notes up, many at a
time, which costs a request far less; whoever reads the counts calls it first. The metrics page
reads from another thread, so it copies a container before walking it.
"""

import logging
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import add, itemgetter, sub
from time import monotonic_ns, time
from typing import Literal, TypeAlias, TypeVar, get_args

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError, invalid
from tritoncore.metrics import families
from tritoncore.metrics.exposition import Family, Histogram, format_labels
from tritoncore.metrics.record import RequestRecord

FailureReason: TypeAlias = Literal["REJECTED", "CANCELED", "BACKEND", "OTHER"]
IdleSource: TypeAlias = Callable[[], dict[str, tuple[int, int]]]
_Execution: TypeAlias = tuple[str, int, int, int, int]
Note = TypeVar("Note")

SUMMARY_SAMPLES = 4096
_latest_samples = partial(deque[tuple[int, int]], maxlen=SUMMARY_SAMPLES)
# Enough that the pause for adding them up stays out of the 99th percentile.
_MOST_NOTES = 512
_SUCCESS_FIELDS = 7
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
_SECONDS_BUCKETS = (*_SECONDS, 1, 2.5, 5, 10, 30, 60)

logger = logging.getLogger(__name__)


class DeviceTotals:
    """The successes on one GPU, or on none: Triton keeps a series for each."""

    def __init__(self) -> None:
        self.rows = self.executions = 0
        self.counts: Counter[str] = Counter()
        """This and the rest are by stage."""
        self.ns: Counter[str] = Counter()
        self.recent: defaultdict[str, deque[tuple[int, int]]] = defaultdict(_latest_samples)
        """For summaries: when each of the latest requests ended, and what it took."""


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
        self.awaiting_load = 0
        """Pending too, but in no copy's queue yet."""
        self.open = 0
        """Accepted and not ended, whether pending or started."""
        self.staged = 0
        self.batching: Counter[str] = Counter()
        """The batches by what limited them, and the elements of "work" and of "padding"."""
        self.tuning: Callable[[], dict[str, int]] | None = None
        """Gives the newest copy's "cap" and "wait_ns", each 0 for none, if it is tuned."""
        self.idle_sources: list[IdleSource] = []
        """Each maps instance names to their idle time, and the part of it with work pending."""
        self.load_duration_secs: float | None = None

        self.by_device = defaultdict(DeviceTotals, {"": DeviceTotals()})
        self.by_batch_size: dict[int, tuple[int, ...]] = {}
        """The count, and the input, infer and output nanoseconds."""
        self.failures: dict[str, int] = dict.fromkeys(get_args(FailureReason), 0)
        self.failure_ns = 0
        self.last_inference = 0.0
        self.histograms: dict[Family, Histogram] = {}
        self._summaries = summaries
        self._successes: defaultdict[str | None, list[int]] = defaultdict(list)
        """By GPU, with cache hits under None: the fields of one success after another's."""
        self._executions: list[_Execution] = []
        self._tallying = threading.Lock()
        self.configure(config)

    def configure(self, config: ModelConfig) -> None:
        """Takes a copy's tags and buckets. A histogram starts again only if its buckets change."""
        self.tally()
        histograms = _histograms(self.name, config)
        self.histograms = histograms | {
            family: kept
            for family, kept in self.histograms.items()
            if kept.buckets == histograms[family].buckets
        }

        labels = {"namespace": self.namespace} if self.namespace else {}
        labels |= {"model": self.name, "version": self.version}
        for key, value in sorted(config.metric_tags.items()):
            labels["_" + re.sub(r"\W", "_", key, flags=re.ASCII)] = value
        self.labels = format_labels(labels)
        self.cached = config.response_cache.enable
        self.decoupled = config.model_transaction_policy.decoupled

    def record_success(self, record: RequestRecord) -> None:
        notes = self._successes[None if record.cache_hit else record.gpu_uuid]
        notes += (
            record.rows,
            record.accepted_ns,
            record.started_ns,
            record.compute_start_ns,
            record.compute_end_ns,
            record.finished_ns,
            record.ended_ns,
        )
        if len(notes) >= _MOST_NOTES * _SUCCESS_FIELDS:
            self.tally()

    def record_failure(self, reason: FailureReason, duration_ns: int) -> None:
        self.failures[reason] += 1
        self.failure_ns += duration_ns

    def record_first_response(self, duration_ns: int) -> None:
        self.histograms[families.FIRST_RESPONSE].observe(duration_ns)

    def record_cache(self, hit: bool, duration_ns: int) -> None:
        stage = "cache_hit" if hit else "cache_miss"
        totals = self.by_device[""]
        totals.counts[stage] += 1
        totals.ns[stage] += duration_ns
        if self._summaries:
            totals.recent[stage].append((monotonic_ns(), duration_ns))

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
            for gpu_uuid, notes in self._successes.copy().items():
                if taken := _take(notes):
                    self._add_successes(self.by_device[gpu_uuid or ""], gpu_uuid is None, taken)
            kind = itemgetter(0, 1)
            for (gpu_uuid, rows), alike in groupby(sorted(_take(self._executions), key=kind), kind):
                self._add_executions(self.by_device[gpu_uuid], rows, list(alike))

    def _add_successes(self, totals: DeviceTotals, cache_hit: bool, notes: list[int]) -> None:
        columns = (notes[field::_SUCCESS_FIELDS] for field in range(_SUCCESS_FIELDS))
        rows, accepted, started, start, end, finished, ended = columns
        self.last_inference = max(self.last_inference, time() - (monotonic_ns() - ended[-1]) / 1e9)
        self.histograms[families.REQUEST_SECONDS].observe_all(map(sub, ended, accepted))
        self.histograms[families.QUEUE_SECONDS].observe_all(map(sub, started, accepted))
        spans = {"success": (accepted, ended), "queue": (accepted, started)}
        if not cache_hit:
            totals.rows += sum(rows)
            spans["compute_input"] = started, start
            spans["compute_infer"] = start, end
            spans["compute_output"] = end, finished
        for stage, (since, until) in spans.items():
            totals.counts[stage] += len(rows)
            totals.ns[stage] += sum(until) - sum(since)
            if self._summaries:
                totals.recent[stage].extend(zip(ended, map(sub, until, since), strict=True))

    def _add_executions(self, totals: DeviceTotals, rows: int, notes: list[_Execution]) -> None:
        _, sizes, *stages = zip(*notes, strict=True)
        totals.executions += len(notes)
        before = self.by_batch_size.get(rows, (0, 0, 0, 0))
        self.by_batch_size[rows] = tuple(map(add, before, (len(notes), *map(sum, stages))))
        self.histograms[families.BATCH_SIZE].observe_all(sizes)
        self.histograms[families.EXECUTION_SECONDS].observe_all(map(sum, zip(*stages, strict=True)))


def _take(notes: list[Note]) -> list[Note]:
    """Leaves whatever another thread appends meanwhile."""
    taken = notes.copy()
    del notes[: len(taken)]
    return taken


def _histograms(model_name: str, config: ModelConfig) -> dict[Family, Histogram]:
    """Empty ones, with the buckets that the config's `model_metrics` asks for."""
    largest = max(config.max_batch_size, 1)
    powers = [1 << power for power in range((largest - 1).bit_length() + 1)]
    histograms = {family: Histogram(_SECONDS_BUCKETS, 10**9) for family in families.DURATIONS}
    histograms[families.BATCH_SIZE] = Histogram(powers)
    histograms[families.FIRST_RESPONSE] = Histogram((100, 500, 2000, 5000), 10**6)
    named = {family.name: family for family in histograms}
    for control in config.model_metrics.metric_control:
        name, buckets = control.metric_identifier.family, control.histogram_options.buckets
        if name not in named:
            logger.warning(
                "model '%s': model_metrics for '%s' has no effect: the histograms are %s",
                *(model_name, name, ", ".join(named)),
            )
        elif buckets:
            try:
                histograms[named[name]] = Histogram(buckets, histograms[named[name]].scale)
            except ServingError as error:
                raise invalid(f"model_metrics for '{name}': {error}") from None
    return histograms
