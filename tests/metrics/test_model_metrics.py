import math
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.protobuf import text_format

from tests.metrics.records import new_metrics, record, samples, values
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError
from tritoncore.metrics import families
from tritoncore.metrics.reports import statistics

DECOUPLED = "model_transaction_policy { decoupled: true }"
FIRST_RESPONSE = "nv_inference_first_response_histogram_ms"


def acquire(metrics, config="", name="m", namespace=""):
    return metrics.acquire(name, "1", text_format.Parse(config, ModelConfig()), namespace)


def buckets_for(family, buckets):
    return f"""model_metrics {{ metric_control {{
        metric_identifier {{ family: "{family}" }} histogram_options {{ buckets: {buckets} }}
    }} }}"""


def test_counters_have_tritons_names_and_units():
    metrics = new_metrics()
    stats = acquire(metrics)
    stats.record_success(record(rows=2))
    stats.record_success(record(rows=3))
    stats.record_execution(5, 2000, 3000, 4000, "")
    stats.record_failure("BACKEND", 10)
    page = metrics.render().decode().splitlines()
    for name, value in {
        "request_success": 2,
        "count": 5,
        "exec_count": 1,
        "request_duration_us": 21,
        "queue_duration_us": 2,
        "compute_input_duration_us": 4,
        "compute_infer_duration_us": 6,
        "compute_output_duration_us": 8,
    }.items():
        assert f'nv_inference_{name}{{model="m",version="1"}} {value}' in page
        assert f"# TYPE nv_inference_{name} counter" in page
    failures = values(metrics, "nv_inference_request_failure", by="reason")
    assert failures == {"REJECTED": 0, "CANCELED": 0, "BACKEND": 1, "OTHER": 0}


def test_each_gpu_has_its_series_and_statistics_add_them_up():
    metrics = new_metrics()
    stats = acquire(metrics)
    for uuid in ("GPU-a", "GPU-b", "GPU-b"):
        stats.record_success(record(rows=2, gpu_uuid=uuid))
        stats.record_execution(2, 1, 2, 3, uuid)
    assert values(metrics, "nv_inference_count", "gpu_uuid") == {None: 0, "GPU-a": 2, "GPU-b": 4}
    entry = statistics(stats)
    assert (entry["inference_count"], entry["execution_count"]) == (6, 3)
    assert entry["inference_stats"]["compute_infer"] == {"count": 3, "ns": 9000}
    (batch,) = entry["batch_stats"]
    assert (batch["batch_size"], batch["compute_output"]) == (2, {"count": 3, "ns": 9})


def test_cache_hit_is_a_success_and_no_inference():
    metrics = new_metrics()
    stats = acquire(metrics, "response_cache { enable: true }")
    acquire(metrics, name="uncached")
    stats.record_cache(True, 7000)
    stats.record_success(record(cache_hit=True))
    assert values(metrics, "nv_cache_num_hits_per_model", "model") == {"m": 1}
    assert values(metrics, "nv_cache_hit_duration_per_model") == [7]
    entry = statistics(stats)
    counts = {
        stage: each["count"] for stage, each in entry["inference_stats"].items() if each["ns"]
    }
    assert (counts, entry["inference_count"]) == ({"success": 1, "queue": 1, "cache_hit": 1}, 0)


def test_scheduling_gauges():
    metrics = new_metrics()
    stats = acquire(metrics)
    stats.open, stats.pending, stats.staged = 7, 5, 1
    stats.idle_sources += [lambda: {"m_0": (1, 1)}, lambda: {"m_0": (2 * 10**9, 10**8)}]
    assert values(metrics, "nv_inference_pending_request_count") == [5]
    assert values(metrics, "tritoncore_unfinished_requests") == [2]
    assert values(metrics, "tritoncore_staged_batches") == [1]
    assert values(metrics, "tritoncore_instance_idle_seconds_total") == [2]
    assert values(metrics, "tritoncore_instance_idle_with_pending_seconds_total") == [0.1]


def test_histograms_and_summaries_agree_with_a_direct_count():
    metrics, generator = new_metrics(summary_latencies="true"), random.Random(1)
    stats = acquire(metrics)
    waits = sorted([10**6, *(round(10 ** generator.uniform(3, 11.5)) for _ in range(999))])
    for wait in generator.sample(waits, len(waits)):
        stats.record_success(record(queue=wait))
    buckets = values(metrics, "tritoncore_queue_duration_seconds_bucket", "le")
    assert buckets == {le: sum(wait / 1e9 <= float(le) for wait in waits) for le in buckets}
    assert buckets["+Inf"] == 1000
    assert values(metrics, "tritoncore_queue_duration_seconds_sum") == [sum(waits) / 1e9]
    quantiles = values(metrics, "nv_inference_queue_summary_us", "quantile")
    assert (quantiles["0.5"], quantiles["0.99"]) == (waits[499] // 1000, waits[989] // 1000)


def test_nothing_is_lost_or_counted_twice_while_other_threads_scrape_and_execute():
    metrics = new_metrics()
    stats = acquire(metrics)
    kinds = [record(gpu_uuid="GPU-a"), record(), record(cache_hit=True)]
    with ThreadPoolExecutor(2) as pool:
        scrapes = pool.submit(lambda: [metrics.render() for _ in range(200)])
        runs = pool.submit(lambda: [stats.record_execution(2, 1, 1, 1) for _ in range(30_000)])
        for each in kinds * 20_000:
            stats.record_success(each)
    assert scrapes.result() and runs.result()
    entry = statistics(stats)
    assert entry["inference_stats"]["success"] == {"count": 60_000, "ns": 60_000 * 10_500}
    assert (entry["inference_count"], entry["execution_count"]) == (40_000, 30_000)


def test_quantiles_forget_old_requests_and_the_count_does_not():
    metrics = new_metrics(summary_latencies="1", summary_quantiles="0.5:0.05")
    acquire(metrics).record_success(record(ended_ns=time.monotonic_ns() - 61 * 10**9))
    assert math.isnan(*values(metrics, "nv_inference_queue_summary_us"))
    assert values(metrics, "nv_inference_queue_summary_us_count") == [1]


def test_latencies_can_be_turned_off():
    metrics = new_metrics(counter_latencies="false", histogram_latencies="off")
    acquire(metrics, DECOUPLED)
    assert not re.search(rb"duration|summary|first_response", metrics.render())


@pytest.mark.parametrize(
    "config", [{"colour": "1"}, {"summary_latencies": "2"}, {"summary_quantiles": "50:1"}]
)
def test_bad_metrics_config_is_refused_by_name(config):
    with pytest.raises(ServingError, match=next(iter(config))):
        new_metrics(**config)


def test_first_response_histogram_takes_a_models_buckets(caplog):
    metrics = new_metrics()
    acquire(metrics, buckets_for("unheard_of", [1]), name="plain")
    assert "'unheard_of' has no effect" in caplog.text
    acquire(metrics, DECOUPLED + buckets_for(FIRST_RESPONSE, [1, 2.5])).record_first_response(
        2_000_000
    )
    assert values(metrics, f"{FIRST_RESPONSE}_bucket", "le") == {"1": 0, "2.5": 1, "+Inf": 1}
    assert values(metrics, f"{FIRST_RESPONSE}_sum", "model") == {"m": 2}
    with pytest.raises(ServingError, match="increasing"):
        acquire(metrics, buckets_for(FIRST_RESPONSE, [2, 1]), name="bad")


def test_counts_outlive_a_reload_and_go_with_the_last_copy():
    metrics = new_metrics()
    old = acquire(metrics)
    old.record_success(record())
    new = acquire(metrics)
    metrics.release(old, ModelConfig())
    assert values(metrics, "nv_inference_request_success") == [1]
    assert values(metrics, "tritoncore_request_duration_seconds_count") == [1]
    metrics.release(new, ModelConfig())
    assert metrics.render() == b""


@pytest.mark.parametrize(("gone", "team"), [("new", "old"), ("old", "new")])
def test_tags_are_those_of_the_copy_that_stays(gone, team):
    metrics = new_metrics()
    configs = {name: ModelConfig(metric_tags={"team": name}) for name in ("old", "new")}
    for config in configs.values():
        stats = metrics.acquire("m", "1", config)
    metrics.release(stats, configs[gone])
    assert [labels["_team"] for labels, _ in samples(metrics, "nv_inference_count")] == [team]


def test_names_and_tags_stay_text():
    metrics, name = new_metrics(), 'a"} 1\nb\\n{é'
    acquire(metrics, r'metric_tags { key: "cost-centre" value: "x\"\n" }', name, "shop")
    ((labels, _),) = samples(metrics, "nv_inference_count")
    assert labels == {"namespace": "shop", "model": name, "version": "1", "_cost_centre": 'x"\n'}


def test_no_name_extends_a_triton_counters():
    """Dashboards select those with patterns, and some scrapers by prefix."""
    metrics = new_metrics(summary_latencies="true")
    acquire(metrics, DECOUPLED)
    kinds = dict(re.findall(r"# TYPE (\S+) (\S+)", metrics.render().decode()))
    counters = [name for name, kind in kinds.items() if kind == "counter"]
    names = families.RESERVED_NAMES
    assert [name for name in names for c in counters if name.startswith(c + "_")] == []


def test_manual_lists_every_family():
    metrics = new_metrics()
    stats = acquire(metrics, DECOUPLED + "response_cache { enable: true }")
    stats.idle_sources.append(lambda: {"m_0": (0, 0)})
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    names = re.findall(r"# TYPE (\S+)", metrics.render().decode())
    assert [name for name in names if f"`{name}`" not in manual] == []
