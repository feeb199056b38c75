"""A model's counts as Prometheus series, and as the statistics extension's JSON."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from tritoncore.metrics import families
from tritoncore.metrics.exposition import Page, format_labels, join_labels
from tritoncore.metrics.model_stats import DeviceTotals, ModelStats
from tritoncore.metrics.options import MetricsOptions

_SUMMARY_WINDOW_NS = 60 * 10**9
_COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")


def add_series(page: Page, stats: ModelStats, options: MetricsOptions) -> None:
    """For any thread."""
    stats.tally()
    labels = stats.labels
    for gpu_uuid, totals in stats.by_device.copy().items():
        device = join_labels(labels, gpu_uuid and format_labels({"gpu_uuid": gpu_uuid}))
        page.add(families.SUCCESSES, device, totals.successes)
        page.add(families.ROWS, device, totals.rows)
        page.add(families.EXECUTIONS, device, totals.executions)
        _add_stages(page, device, totals.stages(), totals, options)
    for reason, count in stats.failures.items():
        page.add(families.FAILURES, f'{labels},reason="{reason}"', count)
    if stats.cached:
        page.add(families.CACHE_HITS, labels, stats.cache_lookups["cache_hit"][0])
        page.add(families.CACHE_MISSES, labels, stats.cache_lookups["cache_miss"][0])
        _add_stages(page, labels, stats.cache_lookups, stats.by_device[""], options)
    if stats.load_duration_secs is not None:
        page.add(families.LOAD_DURATION, labels, stats.load_duration_secs)
    _add_scheduling(page, stats)

    histograms = [families.BATCH_SIZE]
    if options.histogram_latencies:
        histograms += [families.REQUEST_SECONDS, families.QUEUE_SECONDS, families.EXECUTION_SECONDS]
        if stats.decoupled:
            histograms.append(families.FIRST_RESPONSE)
    for family in histograms:
        page.add_histogram(family, labels, stats.histograms[family.name])


def _add_stages(
    page: Page,
    labels: str,
    stages: dict[str, tuple[int, int]],
    totals: DeviceTotals,
    options: MetricsOptions,
) -> None:
    for stage, (count, total_ns) in stages.items():
        counter, summary = families.STAGES[stage]
        if options.counter_latencies:
            page.add(counter, labels, total_ns // 1000)
        if options.summary_latencies:
            quantiles = _quantiles_us(totals.recent[stage], options.summary_quantiles)
            page.add_summary(summary, labels, count, total_ns // 1000, quantiles)


def _quantiles_us(
    recent: deque[tuple[int, int]], quantiles: Sequence[float]
) -> list[tuple[float, float]]:
    oldest = time.monotonic_ns() - _SUMMARY_WINDOW_NS
    ranked = sorted([took for ended, took in recent.copy() if ended >= oldest])
    if not ranked:
        return [(quantile, math.nan) for quantile in quantiles]
    return [
        (quantile, ranked[max(math.ceil(quantile * len(ranked)) - 1, 0)] // 1000)
        for quantile in quantiles
    ]


def _add_scheduling(page: Page, stats: ModelStats) -> None:
    pending, accepted = stats.pending, stats.open
    page.add(families.PENDING, stats.labels, pending)
    page.add(families.UNFINISHED, stats.labels, max(accepted - pending, 0))
    page.add(families.STAGED, stats.labels, stats.staged)
    # During a reload both copies have an instance of each name; the newer one is shown.
    idle = {name: ns for source in stats.idle_sources.copy() for name, ns in source().items()}
    for name, (idle_ns, with_pending_ns) in idle.items():
        # Prometheus keeps the label "instance" for the address that it scraped.
        labels = join_labels(stats.labels, format_labels({"model_instance": name}))
        page.add(families.IDLE, labels, idle_ns / 1e9)
        page.add(families.IDLE_WITH_PENDING, labels, with_pending_ns / 1e9)


def statistics(stats: ModelStats) -> dict[str, Any]:
    """One entry of "model_stats". For the loop."""
    stats.tally()
    devices = stats.by_device.copy().values()
    by_device = [totals.stages() for totals in devices]
    stages = {
        stage: (
            sum(each[stage][0] for each in by_device),
            sum(each[stage][1] for each in by_device),
        )
        for stage in by_device[0]
    }
    stages |= {"fail": (sum(stats.failures.values()), stats.failure_ns), **stats.cache_lookups}
    return {
        "name": stats.name,
        "version": stats.version,
        "last_inference": int(stats.last_inference * 1000),
        "inference_count": sum(totals.rows for totals in devices),
        "execution_count": sum(totals.executions for totals in devices),
        "inference_stats": {
            stage: {"count": count, "ns": ns} for stage, (count, ns) in stages.items()
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": size}
            | {
                stage: {"count": count, "ns": ns}
                for stage, ns in zip(_COMPUTE_STAGES, times, strict=True)
            }
            for size, (count, *times) in sorted(stats.by_batch_size.copy().items())
        ],
        "memory_usage": [],
    }
