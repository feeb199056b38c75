"""The tensors that the server adds to a sequence's requests: controls and implicit state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tritoncore.config.schema import ModelConfig, ModelSequenceBatching
from tritoncore.errors import ServingError, invalid
from tritoncore.messages import InferRequest
from tritoncore.scheduling.job import Job, ignore
from tritoncore.tensors import CONFIG_DTYPES, DATATYPES, Array, DType, Tensor, zeros

Control = ModelSequenceBatching.Control


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


class SequenceInputs:
    """Implements the sequence batcher's `Controls`."""

    def __init__(self, config: ModelConfig, initial_state: Mapping[str, Array]) -> None:
        self._model = config.name
        self._axis = (1,) if config.max_batch_size else ()
        self._flags: dict[int, tuple[str, list[Array]]] = {}
        self._id_name = ""
        self._id_dtype: DType | None = None
        for control_input in config.sequence_batching.control_input:
            for control in control_input.control:
                self._add_control(control_input.name, control)
        self.takes_text_ids = self._id_dtype is not None and self._id_dtype.hasobject
        self._state_input_of = {s.output_name: s.input_name for s in config.sequence_batching.state}
        self._initial = {
            name: _frozen(value.reshape(self._axis + value.shape))
            for name, value in initial_state.items()
        }

    def _add_control(self, name: str, control: ModelSequenceBatching.Control) -> None:
        if control.kind == Control.CONTROL_SEQUENCE_CORRID:
            self._id_name, self._id_dtype = name, CONFIG_DTYPES[control.data_type]
            return
        choices: list[tuple[Any, type]] = [
            (control.int32_false_true, np.int32),
            (control.fp32_false_true, np.float32),
            (control.bool_false_true, np.bool_),
        ]
        values, dtype = next(choice for choice in choices if choice[0])
        arrays = [_frozen(np.full((*self._axis, 1), value, dtype)) for value in values]
        self._flags[control.kind] = (name, arrays)

    def check_id(self, sequence_id: int | str) -> None:
        dtype = self._id_dtype
        if dtype is None:
            return
        if isinstance(sequence_id, str):
            # Half a surrogate pair, which JSON can spell, has no UTF-8.
            fits = dtype.hasobject and sequence_id.encode(errors="ignore").decode() == sequence_id
        else:
            fits = not dtype.hasobject and 0 <= sequence_id <= np.iinfo(dtype).max
        if not fits:
            raise invalid(
                f"the sequence id {sequence_id!r} does not fit '{self._id_name}', the "
                f"{DATATYPES[dtype]} control input of model '{self._model}'"
            )

    def prepare(self, job: Job, state: dict[str, Tensor]) -> None:
        self._set_controls(job, ready=True)
        if not self._initial:
            return
        if job.sequence_start:
            state.update(self._initial)
        job.inputs.update(state)
        job.outputs = tuple(dict.fromkeys([*job.wanted, *self._state_input_of]))
        job.keep_state = lambda outputs: self._keep_state(outputs, state)
        # State that grows, like a KV cache, can only be batched with state of the same shape.
        own_key = job.owner.signature.batching_key(job.inputs) if self._axis else None
        job.batching_key = (own_key, *(tensor.shape for tensor in state.values()))

    def filler(self, like: Job) -> Job:
        inputs: dict[str, Tensor] = {
            name: zeros(tensor.shape, tensor.dtype) for name, tensor in like.inputs.items()
        }
        job = Job(
            like.owner, InferRequest(self._model, inputs), like.wanted, 1, ignore, like.window
        )
        job.outputs = like.outputs
        if job.stream:
            job.on_response = lambda response: job.mark_read()
        self._set_controls(job, ready=False)
        return job

    def _set_controls(self, job: Job, ready: bool) -> None:
        truth: dict[int, bool] = {
            Control.CONTROL_SEQUENCE_START: job.sequence_start,
            Control.CONTROL_SEQUENCE_END: job.sequence_end,
            Control.CONTROL_SEQUENCE_READY: ready,
        }
        for kind, (name, arrays) in self._flags.items():
            job.inputs[name] = arrays[truth[kind]]
        if self._id_dtype is not None and ready:
            value = (
                job.sequence_id.encode() if isinstance(job.sequence_id, str) else job.sequence_id
            )
            job.inputs[self._id_name] = np.full((*self._axis, 1), value, self._id_dtype)

    def _keep_state(self, outputs: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        for output_name, input_name in self._state_input_of.items():
            tensor = outputs.get(output_name)
            if tensor is None:
                continue
            initial = self._initial[input_name]
            if tensor.dtype != initial.dtype or len(tensor.shape) != initial.ndim:
                raise ServingError(
                    f"model '{self._model}' gave the state '{output_name}' as {tensor.dtype} "
                    f"{list(tensor.shape)}, but it must be {initial.dtype} of rank {initial.ndim}"
                )
            # A view would keep its whole batch, or a backend's buffer, until the next request.
            is_view = isinstance(tensor, np.ndarray) and tensor.base is not None
            state[input_name] = np.array(tensor) if is_view else tensor
