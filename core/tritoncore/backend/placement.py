"""Turns a model's `instance_group` into one placement for each instance."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tritoncore.backend.contexts import Backend, DeviceKind
from tritoncore.config.schema import ModelConfig, ModelInstanceGroup
from tritoncore.devices.gpus import Gpu, inventory
from tritoncore.devices.trials import gpu_problem
from tritoncore.errors import invalid
from tritoncore.settings import Settings

logger = logging.getLogger(__name__)
_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True, slots=True)
class Placement:
    name: str
    """Unique in the model, and the same whatever the group's `count`."""
    group: ModelInstanceGroup
    kind: DeviceKind
    device_id: int | None
    gpu_uuid: str
    model_filename: str


def place(config: ModelConfig, backend: Backend, settings: Settings) -> list[Placement]:
    """Fills in `config.instance_group`. It may start the CUDA driver, so keep it off the loop."""
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    default_filename = config.default_model_filename or backend.default_model_filename
    placements: dict[str, Placement] = {}
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        gpus: Sequence[Gpu | None] = _complete(config, group, backend, settings)
        for number in range(group.count):
            for gpu in gpus or [None]:
                name = f"{group.name}_{number}"
                if gpu and len(gpus) > 1:
                    name += f"_gpu{gpu.ordinal}"
                # Triton allows a group name, or a GPU id, to be repeated.
                while name in placements:
                    name += f"_{index}"
                if gpu is None:
                    placements[name] = Placement(
                        name, group, _kind(group), None, "", default_filename
                    )
                else:
                    filename = config.cc_model_filenames.get(gpu.compute_capability)
                    placements[name] = Placement(
                        name, group, "GPU", gpu.ordinal, gpu.uuid, filename or default_filename
                    )
    return list(placements.values())


def _complete(
    config: ModelConfig, group: ModelInstanceGroup, backend: Backend, settings: Settings
) -> list[Gpu]:
    """Fills in the group's kind, count and GPUs."""
    subject = f"instance group '{group.name}' of model '{config.name}'"
    minimum = settings.min_supported_compute_capability
    kinds = backend.device_kinds

    usable: dict[int, Gpu] = {}
    problems: dict[int, str] = {}
    why = ""
    if "GPU" in kinds and group.kind in (group.KIND_AUTO, group.KIND_GPU):
        usable, problems = _sort_gpus(backend, minimum, group.gpus)
        why = "; ".join([inventory().describe("; "), *problems.values()])

    if group.kind == group.KIND_AUTO:
        if "GPU" in kinds and (group.gpus or kinds == ("GPU",) or usable):
            group.kind = group.KIND_GPU
        else:
            group.kind = group.KIND_CPU if "CPU" in kinds else group.KIND_MODEL
        if problems and not group.gpus and kinds != ("GPU",):
            _warn_once(config, "uses only some GPUs" if usable else "runs on the CPU", problems)

    if group.kind == group.KIND_GPU and not (usable if "GPU" in kinds else inventory().gpus):
        why = why or inventory().describe("; ")
        wanted = f"the GPUs {list(group.gpus)}" if group.gpus else "a GPU"
        reason = f"{subject} asks for {wanted}, but no GPU is available ({why})"
        if "CPU" not in kinds:
            raise invalid(f"{reason}. The '{config.backend}' backend cannot run on the CPU")
        if not settings.gpu_fallback_to_cpu:
            raise invalid(
                f"{reason}. Change KIND_GPU to KIND_CPU, or start the server with "
                "--gpu-fallback-to-cpu to run such groups on the CPU"
            )
        logger.warning("%s. It runs on the CPU, because of --gpu-fallback-to-cpu", reason)
        group.kind = group.KIND_CPU
        del group.gpus[:]

    kind = _kind(group)
    if kind not in kinds:
        raise invalid(
            f"{subject} has KIND_{kind}, but the '{config.backend}' backend takes only "
            + " or ".join(f"KIND_{name}" for name in kinds)
        )
    if group.count < 1:
        group.count = backend.default_cpu_instances if kind == "CPU" else 1
    if kind != "GPU":
        if group.gpus:
            raise invalid(f"{subject} has KIND_{kind}, so it cannot list 'gpus'")
        return []

    if not group.gpus:
        group.gpus.extend(usable)
    for ordinal in group.gpus:
        if ordinal not in usable:
            raise invalid(
                f"{subject} asks for GPU {ordinal}, but the usable ids are {list(usable)}. These "
                f"are CUDA ordinals, not nvidia-smi's indices ({why})"
            )
    return [usable[ordinal] for ordinal in group.gpus]


def _kind(group: ModelInstanceGroup) -> DeviceKind:
    return cast("DeviceKind", ModelInstanceGroup.Kind.Name(group.kind).removeprefix("KIND_"))


def _sort_gpus(
    backend: Backend, minimum: float, listed: Sequence[int]
) -> tuple[dict[int, Gpu], dict[int, str]]:
    """The usable ones, and what is wrong with the others. No trial touches an unlisted card."""
    usable, problems = {}, {}
    for gpu in inventory().gpus:
        number = gpu.ordinal
        if float(gpu.compute_capability) < minimum:
            problems[number] = f"GPU {number} is below --min-supported-compute-capability={minimum}"
        elif (number in listed or not listed) and (problem := gpu_problem(backend.gpu_trial, gpu)):
            problems[number] = f"the backend cannot use GPU {number}: {problem}"
        else:
            usable[number] = gpu
    return usable, problems


def _warn_once(config: ModelConfig, outcome: str, problems: dict[int, str]) -> None:
    """A load places its model several times."""
    first = next(iter(problems.values()))
    if (config.name, first) not in _warned:
        _warned.add((config.name, first))
        logger.warning("Model '%s' %s, because %s", config.name, outcome, first)
