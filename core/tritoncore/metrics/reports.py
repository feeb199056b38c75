"""A model's counts as Prometheus series, and as the statistics extension's JSON."""

import math
import time
from typing import Any

from tritoncore.metrics import families
from tritoncore.metrics.exposition import Page, format_labels, format_number, join_labels
from tritoncore.metrics.model_stats import DeviceTotals, ModelStats
from tritoncore.metrics.options import MetricsOptions

_SUMMARY_WINDOW_NS = 60 * 10**9
_COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")
_CACHE_STAGES = {"cache_hit": families.CACHE_HITS, "cache_miss": families.CACHE_MISSES}


def add_series(page: Page, stats: ModelStats, options: MetricsOptions) -> None:
    """For any thread."""
    stats.tally()
    labels = stats.labels
    for gpu_uuid, totals in stats.by_device.copy().items():
        device = join_labels(labels, gpu_uuid and format_labels({"gpu_uuid": gpu_uuid}))
        page.add(families.SUCCESSES, device, totals.counts["success"])
        page.add(families.ROWS, device, totals.rows)
        page.add(families.EXECUTIONS, device, totals.executions)
        for stage in ("success", "queue", *_COMPUTE_STAGES):
            _add_stage(page, device, stage, totals, options, stats.cached)
    for reason, count in stats.failures.items():
        page.add(families.FAILURES, f'{labels},reason="{reason}"', count)
    if stats.cached:
        for stage, family in _CACHE_STAGES.items():
            page.add(family, labels, stats.by_device[""].counts[stage])
            _add_stage(page, labels, stage, stats.by_device[""], options, True)
    if stats.load_duration_secs is not None:
        page.add(families.LOAD_DURATION, labels, stats.load_duration_secs)
    _add_scheduling(page, stats)

    histograms = [families.BATCH_SIZE]
    if options.histogram_latencies:
        histograms += families.DURATIONS
        if stats.decoupled:
            histograms.append(families.FIRST_RESPONSE)
    for family in histograms:
        page.add_histogram(family, labels, stats.histograms[family])


def _add_stage(
    page: Page, labels: str, stage: str, totals: DeviceTotals, options: MetricsOptions, cached: bool
) -> None:
    counter, summary = families.STAGES[stage]
    if options.counter_latencies:
        page.add(counter, labels, totals.ns[stage] // 1000)
    # As in Triton: quantiles over hits and misses together would describe neither.
    if options.summary_latencies and not (cached and stage == "success"):
        oldest = time.monotonic_ns() - _SUMMARY_WINDOW_NS
        ranked = sorted(
            [ns // 1000 for ended, ns in totals.recent[stage].copy() if ended >= oldest]
        )
        for quantile in options.summary_quantiles:
            value = ranked[max(math.ceil(quantile * len(ranked)) - 1, 0)] if ranked else math.nan
            page.add(summary, join_labels(labels, f'quantile="{format_number(quantile)}"'), value)
        page.add(summary, labels, totals.ns[stage] // 1000, "_sum")
        page.add(summary, labels, totals.counts[stage], "_count")


def _add_scheduling(page: Page, stats: ModelStats) -> None:
    pending, accepted = stats.pending, stats.open
    page.add(families.PENDING, stats.labels, pending + stats.awaiting_load)
    page.add(families.UNFINISHED, stats.labels, max(accepted - pending, 0))
    page.add(families.STAGED, stats.labels, stats.staged)
    for limit in families.BATCH_LIMITS:
        if count := stats.batching[limit]:
            page.add(families.LIMITED, f'{stats.labels},limit="{limit}"', count)
    if work := stats.batching["work"]:
        page.add(families.PADDED_WORK, stats.labels, work)
        page.add(families.PADDING, stats.labels, stats.batching["padding"])
    if tuning := stats.tuning:
        page.add(families.CAP, stats.labels, tuning()["cap"])
        page.add(families.WAIT, stats.labels, tuning()["wait_ns"] / 1e9)
    # During a reload both copies have an instance of each name; the newer one is shown.
    idle = {name: ns for source in stats.idle_sources.copy() for name, ns in source().items()}
    for name, (idle_ns, with_pending_ns) in idle.items():
        # Prometheus keeps the label "instance" for the address that it scraped.
        labels = join_labels(stats.labels, format_labels({"model_instance": name}))
        page.add(families.IDLE, labels, idle_ns / 1e9)
        page.add(families.IDLE_WITH_PENDING, labels, with_pending_ns / 1e9)


def totals(stats: ModelStats) -> dict[str, Any]:
    """What the page charts. `latency` maps a bucket's upper bound, in seconds, to its count."""
    stats.tally()
    devices = stats.by_device.copy().values()
    latency = stats.histograms[families.REQUEST_SECONDS]
    buckets = zip((*latency.buckets, "Infinity"), latency.counts, strict=True)
    return {
        "requests": sum(each.counts["success"] for each in devices),
        "failures": sum(stats.failures.values()),
        "request_ns": sum(each.ns["success"] for each in devices),
        "queue_ns": sum(each.ns["queue"] for each in devices),
        "batches": sum(each.executions for each in devices),
        "rows": sum(each.rows for each in devices),
        "pending": stats.pending,
        "latency": {bound: count for bound, count in buckets if count},
    }


def statistics(stats: ModelStats) -> dict[str, Any]:
    """One entry of "model_stats". For the loop."""
    stats.tally()
    devices = stats.by_device.copy().values()
    stages = {
        stage: {
            "count": sum(totals.counts[stage] for totals in devices),
            "ns": sum(totals.ns[stage] for totals in devices),
        }
        for stage in families.STAGES
    }
    stages["fail"] = {"count": sum(stats.failures.values()), "ns": stats.failure_ns}
    return {
        "name": stats.name,
        "version": stats.version,
        "last_inference": int(stats.last_inference * 1000),
        "inference_count": sum(totals.rows for totals in devices),
        "execution_count": sum(totals.executions for totals in devices),
        "inference_stats": stages,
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
