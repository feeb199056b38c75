"""What `tritoncore explain` is told about a model: counts that only grow, and its settings now."""

from typing import Any

from tritoncore.config.schema import ModelInstanceGroup
from tritoncore.metrics.families import BATCH_LIMITS
from tritoncore.scheduling.model import ServedModel


def facts_of(model: ServedModel) -> dict[str, Any]:
    stats, config, instances = model.stats, model.config, model.instances
    stats.tally()
    devices = list(stats.by_device.values())
    idle = [each.idle_times() for each in instances]
    counts = {
        "requests": sum(each.counts["success"] for each in devices),
        "failures": sum(stats.failures.values()),
        "rejections": stats.failures["REJECTED"],
        "batches": sum(each.executions for each in devices),
        "rows": sum(rows * count for rows, (count, *_) in stats.by_batch_size.copy().items()),
        "request_ns": sum(each.ns["success"] for each in devices),
        "queue_ns": sum(each.ns["queue"] for each in devices),
        "input_ns": sum(each.ns["compute_input"] for each in devices),
        "compute_ns": sum(each.ns["compute_infer"] for each in devices),
        "output_ns": sum(each.ns["compute_output"] for each in devices),
        "instance_ns": sum(each.age_ns for each in instances),
        "idle_ns": sum(total for total, _ in idle),
        "idle_with_pending_ns": sum(part for _, part in idle),
        "padded_work": stats.batching["work"],
        "padding": stats.batching["padding"],
        **{f"limited_by_{limit}": stats.batching[limit] for limit in BATCH_LIMITS},
    }
    sizes = sorted(model.tuner.sizes.copy().items()) if model.tuner else []
    return {
        "name": model.name,
        "version": model.version,
        "counts": counts,
        "pending": stats.pending,
        "scheduler": config.WhichOneof("scheduling_choice"),
        "max_batch_size": config.max_batch_size,
        "queue_delay_us": config.dynamic_batching.max_queue_delay_microseconds,
        "instances": len(instances),
        "instance_kinds": sorted(
            {ModelInstanceGroup.Kind.Name(each.group.kind) for each in instances}
        ),
        "devices": len({each.device_id for each in instances}),
        "is_rate_limited": any(each.claim and each.claim.needs for each in instances),
        "is_decoupled": model.decoupled,
        "is_padded": bool(model.pad),
        "variable_inputs": [port.name for port in model.signature.measured_inputs],
        "variable_outputs": [each.name for each in config.output if -1 in each.dims],
        "steps": list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step)),
        "tuning": stats.tuning and stats.tuning(),
        "batch_times": [
            {"cost": round(size.cost, 1), "ns": round(size.ns), "batches": size.count}
            for _, size in sizes
        ],
    }
