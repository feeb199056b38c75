"""The families that the server exports for each model. Triton's keep their names and units."""

from tritoncore.metrics.exposition import Family

RESERVED_NAMES: set[str] = set()


def _family(name: str, kind: str, description: str) -> Family:
    family = Family(name, kind, description)
    RESERVED_NAMES.update(family.sample_names())
    return family


SUCCESSES = _family("nv_inference_request_success", "counter", "Requests that succeeded")
FAILURES = _family("nv_inference_request_failure", "counter", "Requests that failed, by reason")
ROWS = _family("nv_inference_count", "counter", "Rows inferred, cache hits left out")
EXECUTIONS = _family("nv_inference_exec_count", "counter", "Batches executed")
PENDING = _family(
    "nv_inference_pending_request_count", "gauge", "Requests accepted and not yet started"
)
FIRST_RESPONSE = _family(
    "nv_inference_first_response_histogram_ms",
    "histogram",
    "Milliseconds from a request's acceptance to its first response",
)
LOAD_DURATION = _family("nv_model_load_duration_secs", "gauge", "Seconds that the last load took")
CACHE_HITS = _family("nv_cache_num_hits_per_model", "counter", "Requests answered from the cache")
CACHE_MISSES = _family("nv_cache_num_misses_per_model", "counter", "Requests not in the cache")


def _timed(counter: str, summary: str, what: str) -> tuple[Family, Family]:
    return (
        _family(counter, "counter", f"Total microseconds {what}"),
        _family(summary, "summary", f"Microseconds {what}"),
    )


# By the stage's name in the statistics extension.
STAGES = {
    stage: _timed(f"nv_inference_{name}_duration_us", f"nv_inference_{name}_summary_us", what)
    for stage, name, what in [
        ("success", "request", "from a request's acceptance to its last response"),
        ("queue", "queue", "that requests were pending"),
        ("compute_input", "compute_input", "that requests spent on gathering inputs"),
        ("compute_infer", "compute_infer", "that requests spent in the model"),
        ("compute_output", "compute_output", "that requests spent on scattering outputs"),
    ]
} | {
    stage: _timed(f"nv_{stage}_duration_per_model", f"nv_{stage}_summary_per_model", what)
    for stage, what in [
        ("cache_hit", "spent in the cache on hits"),
        ("cache_miss", "spent in the cache on misses"),
    ]
}

UNFINISHED = _family(
    "tritoncore_unfinished_requests", "gauge", "Requests that have started and not yet ended"
)
STAGED = _family("tritoncore_staged_batches", "gauge", "Batches formed and waiting for an instance")
IDLE = _family(
    "tritoncore_instance_idle_seconds_total", "counter", "Seconds that an instance had no batch"
)
IDLE_WITH_PENDING = _family(
    "tritoncore_instance_idle_with_pending_seconds_total",
    "counter",
    "Seconds that an instance had no batch while its model had pending requests",
)
BATCH_LIMITS = "requests", "lengths", "max_batch_size", "cap", "settings"
LIMITED = _family("tritoncore_batches_total", "counter", "Batches, by what kept them from growing")
PADDED_WORK = _family("tritoncore_padded_work_total", "counter", "Rows times their own lengths")
PADDING = _family("tritoncore_padding_total", "counter", "Rows times the lengths of their padding")
CAP = _family("tritoncore_batch_cap", "gauge", "The learned limit on a batch; 0 for none")
WAIT = _family("tritoncore_batch_wait_seconds", "gauge", "The learned wait for returning callers")
REQUEST_SECONDS = _family(
    "tritoncore_request_duration_seconds",
    "histogram",
    "Seconds from a successful request's acceptance to its last response",
)
QUEUE_SECONDS = _family(
    "tritoncore_queue_duration_seconds",
    "histogram",
    "Seconds that a successful request was pending",
)
EXECUTION_SECONDS = _family(
    "tritoncore_execution_duration_seconds", "histogram", "Seconds that a batch took to execute"
)
DURATIONS = REQUEST_SECONDS, QUEUE_SECONDS, EXECUTION_SECONDS
BATCH_SIZE = _family("tritoncore_batch_size", "histogram", "Rows in an executed batch")
