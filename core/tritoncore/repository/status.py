"""A model's rows for the page: the index's, with how each version runs and what it has done."""

from typing import Any

from tritoncore.config.schema import ModelInstanceGroup
from tritoncore.metrics import reports
from tritoncore.repository.entry import Entry
from tritoncore.scheduling import ServedModel


def status_rows(entry: Entry) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [row | {"namespace": entry.namespace} for row in entry.index()]
    shares = dict(entry.revision.options.traffic) if entry.revision else {}
    for row in rows:
        if copy := entry.versions.get(int(row.get("version", -1))):
            model = copy.served
            row["backend"] = model.config.backend or model.config.platform
            row["devices"] = _devices(model)
            row["is_default"] = model is entry.routes.get("")
            row["counts"] = reports.totals(model.stats)
            if shares:
                row["share"] = shares.get(copy.number, 0) / 100
    # A version that has been replaced is of no interest beside those that serve.
    return [row for row in rows if row.get("reason") != "unloaded"] or rows[-1:]


def _devices(model: ServedModel) -> list[str]:
    counts: dict[str, int] = {}
    for group in model.config.instance_group:
        if group.kind == ModelInstanceGroup.KIND_GPU:
            names = [f"GPU {ordinal}" for ordinal in group.gpus]
        else:
            names = ["its own choice" if group.kind == ModelInstanceGroup.KIND_MODEL else "CPU"]
        for name in names:
            counts[name] = counts.get(name, 0) + group.count
    return [name if count == 1 else f"{count} on {name}" for name, count in counts.items()]
