"""Check an ensemble's wiring: that every tensor has one source, and fits where it goes."""

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tritoncore.config.problems import FieldPath, Problem, Report, suggest
from tritoncore.config.schema import ModelConfig, ModelEnsembling
from tritoncore.config.source import locate
from tritoncore.config.tensors import (
    Tensor,
    any_rank_names,
    shapes_agree,
    type_name,
    with_batch_axis,
)


class _End(NamedTuple):
    """One end of a connection. `tensor` is None where the model's config is not known."""

    label: str
    field: FieldPath
    step: int | None  # None for the ensemble's own inputs and outputs.
    model: ModelConfig | None
    tensor: Tensor | None


def check_ensemble(
    config: ModelConfig,
    find: Callable[[str, int], ModelConfig | None],
    *,
    source: Path | None = None,
) -> list[Problem]:
    """Every problem in the wiring. `find(name, version)` gives a step's config, if known."""
    report = Report()
    steps = config.ensemble_scheduling.step
    if not steps:
        report.error(
            ("platform",),
            "an ensemble needs steps",
            "add ensemble_scheduling { step [ ... ] }, or name a backend in place of the platform",
        )
        return locate(report.problems, source)

    sources = {
        tensor.name: _End(f"ensemble input '{tensor.name}'", ("input", index), None, config, tensor)
        for index, tensor in enumerate(config.input)
    }
    uses = [
        (
            tensor.name,
            _End(f"ensemble output '{tensor.name}'", ("output", index), None, config, tensor),
        )
        for index, tensor in enumerate(config.output)
    ]
    for index, step in enumerate(steps):
        model = find(step.model_name, step.model_version) if step.model_name else None
        _check_step(config, index, step, model, report)
        uses += _ends(index, step, model, "input", report)
        for name, end in _ends(index, step, model, "output", report):
            if (first := sources.setdefault(name, end)) is not end:
                message = f"tensor '{name}' comes from both {first.label} and {end.label}"
                report.error(end.field, message, "give one of them another name")

    for name, use in uses:
        _check_connection(name, use, sources, report)
    _check_unused(sources, {name for name, _ in uses}, report)
    _check_cycles(config, sources, report)
    return locate(report.problems, source)


def _step_label(index: int, step: ModelEnsembling.Step) -> str:
    return f"step {index + 1} ('{step.model_name}')"


def _step_field(index: int, *rest: str) -> FieldPath:
    return ("ensemble_scheduling", "step", index, *rest)


def _check_step(
    config: ModelConfig,
    index: int,
    step: ModelEnsembling.Step,
    model: ModelConfig | None,
    report: Report,
) -> None:
    label, field = _step_label(index, step), _step_field(index)
    if not step.model_name:
        report.error(field, f"step {index + 1} names no model", 'add model_name: "..."')
    elif step.model_name == config.name and not step.model_namespace:
        report.error(field, f"{label} is the ensemble itself", "name another model")
    if step.model_version < -1:
        message = f"{label} asks for version {step.model_version}"
        report.error(
            (*field, "model_version"), message, "use a version's number, or -1: the latest"
        )
    elif step.model_version == 0 and model is None:
        message = f"{label} asks for version 0, as it does when model_version is left out"
        report.warn(field, message, "write model_version: -1 for the latest")
    for name, entries in (("input_map", step.input_map), ("output_map", step.output_map)):
        if not entries:
            report.error(field, f"{label} has no {name}", f'add {name} {{ key: "" value: "" }}')
    if model is None:
        return
    if 0 < model.max_batch_size < config.max_batch_size:
        report.error(
            field,
            f"the ensemble accepts batches of {config.max_batch_size}, "
            f"but {label} only of {model.max_batch_size}",
            "lower the ensemble's max_batch_size, or raise that model's",
        )
    for tensor in model.input:
        if not tensor.optional and tensor.name not in step.input_map:
            report.error(
                field,
                f"{label} needs input '{tensor.name}', which nothing is mapped to",
                f'add input_map {{ key: "{tensor.name}" value: "..." }}',
            )


def _ends(
    index: int, step: ModelEnsembling.Step, model: ModelConfig | None, kind: str, report: Report
) -> list[tuple[str, _End]]:
    """A step's inputs or outputs, each with the ensemble's name for its tensor."""
    declared: Iterable[Tensor] = getattr(model, kind, ())
    tensors = {tensor.name: tensor for tensor in declared}
    label = _step_label(index, step)
    ends = []
    for key, name in sorted(getattr(step, f"{kind}_map").items()):
        field = _step_field(index, f"{kind}_map", key)
        # A config that lists no tensors is yet to be completed by its backend.
        if tensors and key not in tensors:
            fix = suggest(key, tensors)
            if name in tensors:
                fix = "swap key and value: the key is the model's own name for the tensor"
            report.error(field, f"{label} has no {kind} '{key}'", fix)
        end = _End(f"{kind} '{key}' of {label}", field, index, model, tensors.get(key))
        ends.append((name, end))
    return ends


def _check_connection(name: str, use: _End, sources: dict[str, _End], report: Report) -> None:
    origin = sources.get(name)
    if use.step is None and (origin is None or origin.step is None):
        produced = [other for other, end in sources.items() if end.step is not None]
        fix = f"make it the value of an output_map, or {suggest(name, produced)}"
        report.error(use.field, f"no step produces {use.label}", fix)
        return
    if origin is None:
        message = f"{use.label} reads tensor '{name}', which no step or ensemble input provides"
        report.error(use.field, message, suggest(name, sources))
        return
    if origin.tensor is None or use.tensor is None:
        return

    sent, wanted = origin.tensor.data_type, use.tensor.data_type
    if sent and wanted and sent != wanted:
        report.error(
            use.field,
            f"tensor '{name}' is {type_name(sent)} as {origin.label}, "
            f"but {type_name(wanted)} as {use.label}",
            "give both the same data_type",
        )
    if not _shapes_fit(origin, use):
        report.error(
            use.field,
            f"tensor '{name}' has shape {_shape(origin)} as {origin.label}, "
            f"but {_shape(use)} as {use.label}",
            "make the dims agree; a model with max_batch_size above 0 adds a first axis to them",
        )
    if getattr(origin.tensor, "optional", False) and not getattr(use.tensor, "optional", True):
        report.warn(
            use.field,
            f"{origin.label} is optional, but {use.label} is required",
            "requests that leave it out will fail: mark both optional, or neither",
        )


def _shape(end: _End) -> list[int] | None:
    if end.model is None or end.tensor is None or not end.tensor.dims:
        return None
    if end.tensor.name in any_rank_names(end.model):
        return None
    if end.tensor.is_shape_tensor:
        return list(end.tensor.dims)
    return with_batch_axis(end.model, end.tensor.dims)


def _shapes_fit(origin: _End, use: _End) -> bool:
    sent, wanted = _shape(origin), _shape(use)
    if sent is None or wanted is None or shapes_agree(sent, wanted):
        return True
    # As in Triton, equal dims also pass between a model that batches and one that does not.
    assert origin.tensor is not None and use.tensor is not None
    return shapes_agree(origin.tensor.dims, use.tensor.dims)


def _check_unused(sources: dict[str, _End], used: set[str], report: Report) -> None:
    for name, end in sources.items():
        if name in used:
            continue
        if end.step is None:
            fix = "make it the value of an input_map, or remove it"
            report.error(end.field, f"no step reads {end.label}", fix)
        else:
            message = f"nothing reads tensor '{name}', from {end.label}"
            if any(each.step == end.step and other in used for other, each in sources.items()):
                report.warn(end.field, message, "remove it from the output_map")
            else:
                fix = "remove the step, unless it is there for its effects"
                report.warn(end.field, f"{message}; the step still runs for every request", fix)


def _check_cycles(config: ModelConfig, sources: dict[str, _End], report: Report) -> None:
    steps = config.ensemble_scheduling.step
    producers = {name: end.step for name, end in sources.items() if end.step is not None}
    waits_for = {
        index: {producers[name]: name for name in step.input_map.values() if name in producers}
        for index, step in enumerate(steps)
    }
    try:
        TopologicalSorter(waits_for).prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1]
        chain = _step_label(cycle[0], steps[cycle[0]])
        for producer, reader in pairwise(cycle):
            chain += f" -> '{waits_for[reader][producer]}' -> {_step_label(reader, steps[reader])}"
        message = f"the steps form a cycle: {chain}"
        report.error(_step_field(cycle[0]), message, "a step cannot depend on its own output")
