"""Rules for the dynamic batcher and the sequence batcher."""

from collections.abc import Sequence

from tritoncore.config.problems import FieldPath, Report
from tritoncore.config.rules.tensors import check_dims
from tritoncore.config.schema import (
    TYPE_INT32,
    TYPE_INT64,
    TYPE_STRING,
    TYPE_UINT32,
    TYPE_UINT64,
    ModelConfig,
    ModelQueuePolicy,
    ModelSequenceBatching,
)
from tritoncore.config.tensors import shapes_agree, type_name

_ID_TYPES = (TYPE_UINT64, TYPE_INT64, TYPE_UINT32, TYPE_INT32, TYPE_STRING)


def check_scheduling(config: ModelConfig, report: Report, *, complete: bool) -> None:
    if config.HasField("dynamic_batching"):
        sizes = config.dynamic_batching.preferred_batch_size
        _check_preferred_sizes(config, sizes, ("dynamic_batching",), report, complete)
        _check_priorities(config, report)
    if config.HasField("sequence_batching"):
        _check_strategy(config, report, complete)
        _check_controls(config, report)
        _check_states(config, report)

    if config.response_cache.enable:
        if config.model_transaction_policy.decoupled:
            message = "the responses of a decoupled model cannot be cached"
            report.error(("response_cache",), message, "remove response_cache")
        elif config.HasField("sequence_batching"):
            message = "response_cache has no effect on sequences, whose answers depend on state"
            report.warn(("response_cache",), message, "remove response_cache")


def _check_preferred_sizes(
    config: ModelConfig, sizes: Sequence[int], block: FieldPath, report: Report, complete: bool
) -> None:
    field = (*block, "preferred_batch_size")
    limit_is_known = complete or config.max_batch_size > 0
    if any(size < 1 for size in sizes):
        report.error(field, "a preferred_batch_size is below 1", "remove it")
    elif sizes and limit_is_known and max(sizes) > config.max_batch_size:
        message = (
            f"preferred_batch_size {max(sizes)} exceeds max_batch_size {config.max_batch_size}"
        )
        report.error(field, message, "lower it, or raise max_batch_size")


def _check_priorities(config: ModelConfig, report: Report) -> None:
    batching = config.dynamic_batching
    levels = batching.priority_levels
    policies: dict[FieldPath, ModelQueuePolicy] = {
        ("dynamic_batching", "default_queue_policy"): batching.default_queue_policy
    }
    if levels and not 1 <= batching.default_priority_level <= levels:
        named = "default_priority_level" if batching.default_priority_level else "priority_levels"
        report.error(
            ("dynamic_batching", named),
            f"default_priority_level is {batching.default_priority_level}",
            f"with priority_levels: {levels}, set it between 1 and {levels}",
        )
    for level in sorted(batching.priority_queue_policy):
        field = ("dynamic_batching", "priority_queue_policy", level)
        policies[field] = batching.priority_queue_policy[level]
        if not levels:
            message = f"the queue policy of priority {level} has no effect without priority_levels"
            report.warn(field, message, "set priority_levels, or use default_queue_policy")
        elif not 1 <= level <= levels:
            message = f"there is a queue policy for priority {level}, but no such level"
            report.error(field, message, f"use a key between 1 and {levels}")

    if not batching.preserve_ordering:
        return
    if levels > 1:
        report.error(
            ("dynamic_batching", "preserve_ordering"),
            "preserve_ordering cannot be combined with several priority levels",
            "remove one of the two",
        )
    for where, policy in policies.items():
        if policy.timeout_action == ModelQueuePolicy.DELAY and policy.default_timeout_microseconds:
            message = "preserve_ordering cannot be combined with timeout_action: DELAY"
            report.error((*where, "timeout_action"), message, "use REJECT")


def _check_strategy(config: ModelConfig, report: Report, complete: bool) -> None:
    sequences = config.sequence_batching
    oldest = ("sequence_batching", "oldest")
    _check_preferred_sizes(config, sequences.oldest.preferred_batch_size, oldest, report, complete)
    if sequences.oldest.max_candidate_sequences < 0:
        field = (*oldest, "max_candidate_sequences")
        report.error(field, "max_candidate_sequences is negative", "use 1 or more")
    if not 0 <= sequences.direct.minimum_slot_utilization <= 1:
        report.error(
            ("sequence_batching", "direct", "minimum_slot_utilization"),
            "minimum_slot_utilization is not a fraction",
            "use a value from 0 to 1",
        )


def _check_controls(config: ModelConfig, report: Report) -> None:
    names, kinds = set(), set()
    for index, entry in enumerate(config.sequence_batching.control_input):
        field = ("sequence_batching", "control_input", index)
        label = f"control_input '{entry.name}'"
        if not entry.name:
            report.error(field, "a control_input has no name", 'add name: "..."')
        elif entry.name in names or len(entry.control) > 1:
            report.error(field, f"{label} carries several controls", "give each its own tensor")
        names.add(entry.name)
        for position, control in enumerate(entry.control):
            where = (*field, "control", position)
            if control.kind in kinds:
                report.error(where, f"{label} repeats a kind of control", "use each kind once")
            kinds.add(control.kind)
            _check_control(control, where, label, report)


def _check_control(
    control: ModelSequenceBatching.Control, field: FieldPath, label: str, report: Report
) -> None:
    given = (control.int32_false_true, control.fp32_false_true, control.bool_false_true)
    lengths = [len(values) for values in given if values]
    if control.kind != ModelSequenceBatching.Control.CONTROL_SEQUENCE_CORRID:
        if lengths != [2]:
            fix = "give one of int32_false_true, fp32_false_true or bool_false_true, as in [0, 1]"
            report.error(field, f"{label} needs one pair of values, for false and true", fix)
    elif lengths or control.data_type not in _ID_TYPES:
        report.error(
            field,
            f"{label} carries the sequence's id, so it needs a data_type and no false/true pair",
            f"use one of: {', '.join(map(type_name, _ID_TYPES))}",
        )


def _check_states(config: ModelConfig, report: Report) -> None:
    sequences = config.sequence_batching
    inputs = {entry.name for entry in sequences.control_input}
    outputs = set()
    for index, state in enumerate(sequences.state):
        field, label = ("sequence_batching", "state", index), f"state '{state.input_name}'"
        for name in ("input_name", "output_name", "data_type", "dims"):
            if not getattr(state, name):
                report.error(field, f"{label} has no {name}", "add it")
        if state.input_name in inputs or state.output_name in outputs:
            report.error(field, f"{label} reuses another state's or a control's name", "rename it")
        inputs.add(state.input_name)
        outputs.add(state.output_name)
        check_dims(state.dims, (*field, "dims"), label, report)

        if len(state.initial_state) > 1:
            message = f"{label} has {len(state.initial_state)} initial states"
            report.error((*field, "initial_state", 1), message, "keep one")
        for initial in state.initial_state[:1]:
            _check_initial_state(state, initial, (*field, "initial_state", 0), report)


def _check_initial_state(
    state: ModelSequenceBatching.State,
    initial: ModelSequenceBatching.InitialState,
    field: FieldPath,
    report: Report,
) -> None:
    label = f"the initial value of state '{state.input_name}'"
    if initial.data_type != state.data_type:
        message = f"{label} is {type_name(initial.data_type)}, unlike the state"
        report.error((*field, "data_type"), message, f"use {type_name(state.data_type)}")
    if any(size < 0 for size in initial.dims) or not shapes_agree(initial.dims, state.dims):
        message = f"{label} has dims {list(initial.dims)}"
        report.error((*field, "dims"), message, f"give fixed sizes that fit {list(state.dims)}")
    if initial.WhichOneof("state_data") is None:
        report.error(field, f"{label} has no data", 'add zero_data: true or data_file: "..."')
