"""Rules for the model as a whole: its backend, versions, instances, files and metrics."""

import math
import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise

from tritoncore.config.defaults import BACKEND_OF_PLATFORM, ENSEMBLE, is_ensemble, unknown_platform
from tritoncore.config.problems import FieldPath, Report
from tritoncore.config.schema import ModelConfig, ModelInstanceGroup

_NOT_FOR_ENSEMBLES = ("instance_group", "optimization")


def check_model(config: ModelConfig, report: Report) -> None:
    _check_backend(config, report)
    if config.max_batch_size < 0:
        fix = "use 0 for a model without a batch axis"
        report.error(("max_batch_size",), "max_batch_size is negative", fix)
    _check_versions(config, report)
    for index, group in enumerate(config.instance_group):
        _check_group(config, group, ("instance_group", index), report)
    for field, folder, name in named_files(config):
        if "\0" in name or _leaves_model_folder(folder, name):
            message = f"{name!r} is not a path inside the model's folder"
            report.error(field, message, "move the file there, or link to it from there")
    for index, agent in enumerate(config.model_repository_agents.agents):
        if not agent.name:
            field = ("model_repository_agents", "agents", index)
            report.error(field, "a repository agent has no name", 'add name: "..."')
    _check_metrics(config, report)


def named_files(config: ModelConfig) -> Iterator[tuple[FieldPath, str | None, str]]:
    """Each file that a config names, with the subfolder that holds it (None: each version's)."""
    if config.default_model_filename:
        yield ("default_model_filename",), None, config.default_model_filename
    for capability, name in config.cc_model_filenames.items():
        yield ("cc_model_filenames", capability), None, name
    if config.runtime:
        yield ("runtime",), None, config.runtime
    for index, output in enumerate(config.output):
        if output.label_filename:
            yield ("output", index, "label_filename"), ".", output.label_filename
    for index, sample in enumerate(config.model_warmup):
        for name, data in sample.inputs.items():
            if data.input_data_file:
                field: FieldPath = ("model_warmup", index, "inputs", name, "input_data_file")
                yield field, "warmup", data.input_data_file
    for index, state in enumerate(config.sequence_batching.state):
        for position, initial in enumerate(state.initial_state):
            if initial.data_file:
                field = ("sequence_batching", "state", index, "initial_state", position)
                yield (*field, "data_file"), "initial_state", initial.data_file


def _leaves_model_folder(folder: str | None, name: str) -> bool:
    path = posixpath.normpath(posixpath.join(folder or "1", name.replace("\\", "/")))
    return path.partition("/")[0] in ("", "..") or bool(re.match(r"[A-Za-z]:[/\\]", name))


def _check_backend(config: ModelConfig, report: Report) -> None:
    if is_ensemble(config):
        if config.platform not in ("", ENSEMBLE):
            message = f"a model with ensemble_scheduling cannot have platform '{config.platform}'"
            report.error(("platform",), message, 'write platform: "ensemble"')
        for field, _ in config.ListFields():
            if field.name in _NOT_FOR_ENSEMBLES:
                message = f"an ensemble cannot have {field.name}, since it runs nothing itself"
                report.error((field.name,), message, "set it on the models of its steps")
        return

    implied = BACKEND_OF_PLATFORM.get(config.platform)
    if not config.backend:
        if config.platform and implied is None:
            report.problems += unknown_platform(config.platform).problems
    elif not re.fullmatch(r"\w[\w.-]*", config.backend):
        message = f"{config.backend!r} is not the name of a backend"
        report.error(("backend",), message, 'use a plain name, such as "python"')
    elif config.backend in BACKEND_OF_PLATFORM.values() and implied not in (None, config.backend):
        message = f"platform '{config.platform}' does not belong to backend '{config.backend}'"
        report.error(("platform",), message, "remove `platform`")


def _check_versions(config: ModelConfig, report: Report) -> None:
    policy = config.version_policy
    if policy.HasField("latest") and not policy.latest.num_versions:
        message = "the version policy selects no version"
        report.error(("version_policy", "latest"), message, "set num_versions to 1 or more")
    if policy.HasField("specific") and min(policy.specific.versions, default=-1) < 0:
        message = "the version policy needs the numbers of version folders"
        report.error(("version_policy", "specific"), message, "write versions: [1], for example")


def _check_group(
    config: ModelConfig, group: ModelInstanceGroup, field: FieldPath, report: Report
) -> None:
    if group.count < 0:
        message = "an instance group's count is negative, so the default is used"
        report.warn((*field, "count"), message, "use 1 or more")
    if any(gpu < 0 for gpu in group.gpus):
        report.error((*field, "gpus"), "a GPU id is negative", "ids count from 0")
    if group.gpus and group.kind in (group.KIND_CPU, group.KIND_MODEL):
        message = f"an instance group of {group.Kind.Name(group.kind)} lists gpus"
        report.error((*field, "gpus"), message, "remove `gpus`, or use KIND_GPU")
    if group.profile and config.backend not in ("", "tensorrt"):
        message = "only TensorRT models have optimisation profiles"
        report.error((*field, "profile"), message, "remove `profile`")
    if group.secondary_devices and config.backend not in ("onnxruntime", "python"):
        message = "secondary_devices (NVDLA) is not supported"
        report.error((*field, "secondary_devices"), message, "build the model for the GPU alone")
    for index, resource in enumerate(group.rate_limiter.resources):
        if not resource.name:
            where = (*field, "rate_limiter", "resources", index)
            report.warn(where, "a rate limiter resource has no name", 'add name: "..."')


def _check_metrics(config: ModelConfig, report: Report) -> None:
    for index, control in enumerate(config.model_metrics.metric_control):
        field = ("model_metrics", "metric_control", index)
        if not control.metric_identifier.family:
            fix = 'add metric_identifier { family: "..." }'
            report.error(field, "a metric_control names no metric", fix)
        buckets = control.histogram_options.buckets
        if not buckets or not all(a < b for a, b in pairwise([-math.inf, *buckets, math.inf])):
            message = "a metric_control needs finite histogram buckets in rising order"
            fix = "write histogram_options { buckets: [1, 10, 100] }, for example"
            report.error((*field, "histogram_options"), message, fix)
