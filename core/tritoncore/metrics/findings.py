"""Turns a model's facts into sentences, and into the config lines that would help."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from tritoncore.metrics.units import spoken

Facts: TypeAlias = dict[str, Any]

_BUSY = 0.8
_STAGES = {
    "queue": "in the queue",
    "input": "on its inputs",
    "compute": "in the model",
    "output": "on its outputs",
}
_LIMITS = {
    "requests": "no more requests were waiting",
    "lengths": "the other requests had different lengths",
    "max_batch_size": "they reached max_batch_size",
    "cap": "they reached the size that tuning has chosen",
    "settings": "preferred_batch_size or a batch rule closed them",
}


def explain(model: Facts, models: list[Facts]) -> list[str]:
    counts, secs = model["counts"], model["watched_secs"]
    title = f"{model['name']}, version {model['version']}"
    if not counts["requests"]:
        return [f"{title}: 0 succeeded, {counts['failures']} failed, {model['pending']} pending."]
    if secs:
        title += f": {counts['requests'] / secs:,.1f} requests a second, over {spoken(secs)}"
    else:
        title += f": {counts['requests']:,} requests since it was loaded"
    if model["steps"]:
        lines = [*_steps(model, models)]
    else:
        lines = [_time(counts), *_batches(model), *_instances(model), *_advice(model)]
    if counts["failures"]:
        lines.insert(
            0, f"{counts['failures']:,} more failed, {counts['rejections']:,} of them turned away."
        )
    return [title, *(f"  {line}" for line in lines)]


def _mean_secs(counts: dict[str, int], stage: str = "request") -> float:
    return counts[f"{stage}_ns"] / counts["requests"] / 1e9


def _time(counts: dict[str, int]) -> str:
    parts = [
        f"{spoken(secs := _mean_secs(counts, stage))} {where} ({secs / _mean_secs(counts):.0%})"
        for stage, where in _STAGES.items()
    ]
    return f"A request takes {spoken(_mean_secs(counts))}: {', '.join(parts)}."


def _steps(ensemble: Facts, models: list[Facts]) -> Iterator[str]:
    yield f"A request takes {spoken(_mean_secs(ensemble['counts']))}."
    steps = [
        each for each in models if each["name"] in ensemble["steps"] and each["counts"]["requests"]
    ]
    if steps:
        slowest = max(steps, key=lambda each: _mean_secs(each["counts"]))
        whole, queue = (
            spoken(_mean_secs(slowest["counts"], part)) for part in ("request", "queue")
        )
        yield f"Its slowest step is '{slowest['name']}', at {whole}, of which {queue} in its queue."


def _limit_shares(counts: dict[str, int]) -> dict[str, float]:
    by_limit = {limit: counts[f"limited_by_{limit}"] for limit in _LIMITS}
    return {limit: count / (sum(by_limit.values()) or 1) for limit, count in by_limit.items()}


def _batches(model: Facts) -> Iterator[str]:
    counts, tuning = model["counts"], model["tuning"]
    if model["scheduler"] is None:
        yield "Requests run one at a time: it has no dynamic_batching."
        return
    mean = counts["rows"] / (counts["batches"] or 1)
    yield f"A batch has {mean:.1f} rows, of at most {model['max_batch_size'] or 1}."
    for limit, share in sorted(_limit_shares(counts).items(), key=lambda each: -each[1]):
        if share >= 0.1:
            yield f"{share:.0%} of batches were no larger because {_LIMITS[limit]}."
    if counts["padded_work"]:
        yield f"Padding adds {counts['padding'] / counts['padded_work']:.0%} to the work."
    if tuning and tuning["cap"]:
        unit = "elements" if model["variable_inputs"] else "rows"
        yield f"Tuning keeps a batch to {tuning['cap']:,} {unit}, as larger ones were too slow."
    if tuning and tuning["wait_ns"]:
        yield f"It waits up to {spoken(tuning['wait_ns'] / 1e9)} for callers to come back."


def _share_of_instances(counts: dict[str, int], name: str) -> float:
    return min(max(counts[name] / (counts["instance_ns"] or 1), 0), 1)


def _instances(model: Facts) -> Iterator[str]:
    if model["is_decoupled"]:
        yield "It is decoupled, so work that goes on after execute returns does not count as busy."
    count, counts = model["instances"], model["counts"]
    subject = "Its instance is" if count == 1 else f"Its {count} instances are"
    yield f"{subject} busy {1 - _share_of_instances(counts, 'idle_ns'):.0%} of the time."
    if (starved := _share_of_instances(counts, "idle_with_pending_ns")) >= 0.1:
        cause = "for the rate limiter" if model["is_rate_limited"] else "for a batch to form"
        yield f"For {starved:.0%} of the time, an instance was idle while requests waited {cause}."


def _parameter(name: str, value: str) -> str:
    return f'    parameters {{ key: "tritoncore.{name}" value {{ string_value: "{value}" }} }}'


def _advice(model: Facts) -> Iterator[str]:
    counts, largest = model["counts"], model["max_batch_size"]
    shares = _limit_shares(counts)
    is_busy = 1 - _share_of_instances(counts, "idle_ns") >= _BUSY
    is_starved = _share_of_instances(counts, "idle_with_pending_ns") >= 0.1
    if counts["queue_ns"] < 0.25 * counts["request_ns"]:
        yield "Requests hardly wait, so only a quicker model would make them quicker."
    elif model["is_rate_limited"] and is_starved:
        yield "To run more at once, raise --rate-limit-resource, or lower its rate_limiter counts."
    elif model["queue_delay_us"] and not is_busy:
        yield "Requests wait out the queue delay. Without one, the server learns when to wait:"
        yield "    dynamic_batching {}"
    elif model["scheduler"] is None and largest > 1:
        yield "Requests that wait could share a batch:"
        yield "    dynamic_batching {}"
    elif shares["lengths"] >= 0.5 and model["variable_inputs"] and not model["is_padded"]:
        yield "If padding leaves its answers unchanged, similar lengths could share a batch:"
        yield _parameter("pad", ", ".join(f"{name}=0" for name in model["variable_inputs"]))
        if model["variable_outputs"]:
            yield "With the outputs that are as long as those inputs:"
            yield _parameter("cut_back", ", ".join(model["variable_outputs"]))
    elif shares["max_batch_size"] >= 0.5 and largest > 1:
        yield "If the model can take them, allow larger batches:"
        yield f"    max_batch_size: {2 * largest}"
    elif is_busy:
        yield "It is at capacity. `tritoncore tune` can tell if another instance would help:"
        kind = (model["instance_kinds"] or ["KIND_CPU"])[0]
        count = model["instances"] // max(model["devices"], 1) + 1
        yield f"    instance_group {{ kind: {kind} count: {count} }}"
    else:
        yield "Requests wait because they come in bursts, not because it is at capacity."
