import time
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from tritoncore.metrics import Metrics
from tritoncore.settings import Settings


def record(queue=1000, gather=2000, infer=3000, scatter=4000, **fields):
    """A request that has just ended, 500 ns after its outputs were ready."""
    times = {"ended_ns": time.monotonic_ns()}
    for name, duration in [
        ("finished_ns", 500),
        ("compute_end_ns", scatter),
        ("compute_start_ns", infer),
        ("started_ns", gather),
        ("accepted_ns", queue),
    ]:
        times[name] = min(times.values()) - duration
    defaults = {"id": "", "rows": 1, "gpu_uuid": "", "cache_hit": False}
    return SimpleNamespace(**defaults | times | fields)


def new_metrics(**config):
    return Metrics(
        Settings(allow_cpu_metrics=False, allow_gpu_metrics=False, metrics_config=config)
    )


def samples(metrics, name):
    """The labels and value of each sample with exactly this name, by Prometheus's own parser."""
    # Without the TYPE lines, which would make it add "_total" to counters.
    lines = [line for line in metrics.render().decode().split("\n") if not line.startswith("#")]
    return [
        (sample.labels, sample.value)
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == name
    ]


def values(metrics, name, by=None):
    found = samples(metrics, name)
    return {labels.get(by): value for labels, value in found} if by else [v for _, v in found]
