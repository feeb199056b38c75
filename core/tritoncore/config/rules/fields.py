"""Rules that look at every field alike: odd values, and fields that have no effect here."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from tritoncore.config.problems import FieldPath, Report, suggest
from tritoncore.config.reader import PLACEHOLDER
from tritoncore.config.schema import ModelConfig

# Fields that are accepted, so that Triton's configs load, and why each changes nothing.
NO_EFFECT = {
    "instance_group.host_policy": "instances are not bound to NUMA nodes",
    "optimization.cuda.output_copy_stream": "each batch in flight has a stream of its own",
    "optimization.eager_batching": "batches are always staged ahead",
    "optimization.gather_kernel_buffer_threshold": "batches are gathered without a kernel",
    "sequence_batching.state.use_growable_memory": "any state may grow",
    "sequence_batching.state.use_same_buffer_for_input_output": (
        "a state's output always becomes its next input"
    ),
}

# Fields that only some of our backends read. Other backends are left to judge for themselves.
_OUR_BACKENDS = ("onnxruntime", "tensorrt", "python", "pytorch")
READ_ONLY_BY = {
    "instance_group.secondary_devices": ("tensorrt",),  # Which refuses it.
    "input.is_non_linear_format_io": ("tensorrt",),  # Which refuses it.
    "output.is_non_linear_format_io": ("tensorrt",),
    "model_operations.op_library_filename": ("onnxruntime",),
    "optimization.cuda.busy_wait_events": ("tensorrt",),
    "optimization.cuda.graph_spec": ("tensorrt",),
    "optimization.cuda.graphs": ("tensorrt",),
    "optimization.execution_accelerators": ("onnxruntime",),
    "optimization.graph.level": ("onnxruntime",),
    "optimization.priority": ("tensorrt",),
}


def check_fields(config: ModelConfig, report: Report) -> None:
    warned = set()
    for path, name, field, value in _set_fields(config, (), ""):
        if field.enum_type and value not in field.enum_type.values_by_number:
            fix = suggest("", field.enum_type.values_by_name)
            report.error(path, f"{value} is not a valid {field.enum_type.name}", fix)
        elif isinstance(value, str) and (placeholder := PLACEHOLDER.search(value)):
            message = f"the placeholder {placeholder[0]} was never filled in"
            report.warn(path, message, "put a value there, unless the model expects this text")
        if name not in warned and (reason := _why_no_effect(config, name)):
            warned.add(name)
            report.warn(path, f"{name} has no effect: {reason}", "remove it")


def _why_no_effect(config: ModelConfig, name: str) -> str | None:
    readers = READ_ONLY_BY.get(name, _OUR_BACKENDS)
    if config.backend in _OUR_BACKENDS and config.backend not in readers:
        return f"the {config.backend} backend does not use it"
    if name == "runtime" and not config.runtime.endswith(".py"):
        return "backends are Python packages, not shared libraries"
    return NO_EFFECT.get(name)


def _set_fields(
    message: Message, path: FieldPath, prefix: str
) -> Iterator[tuple[FieldPath, str, Any, Any]]:
    """Every value that is set, at any depth, with its path, dotted name and descriptor."""
    for field, content in message.ListFields():
        entries: list[tuple[FieldPath, Any]] = [((), content)]
        if field.message_type and field.message_type.GetOptions().map_entry:
            entries = [((key,), content[key]) for key in sorted(content)]
        elif field.is_repeated:
            entries = [((index,), value) for index, value in enumerate(content)]
        for label, value in entries:
            where = (*path, field.name, *label)
            yield where, prefix + field.name, field, value
            if isinstance(value, Message):
                yield from _set_fields(value, where, f"{prefix}{field.name}.")
