"""Runs made-up batches, since torch profiles, compiles and allocates on meeting a new size."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tritoncore.backend import CONFIG_DTYPES, ModelConfig, ModelContext, ServingError, Tensor
from tritoncore_pytorch.program import Program

# torch.compile compiles for 1 row, for 2, and then for any number. TorchScript optimises a graph
# on its second run.
_FIRST_SIZES = (1, 1, 2, 2, 3, 3)
_PATIENCE_SECS = 5
_MOST_BYTES = 256 << 20
_VARIABLE_SIZE = 32
"""It survives the strides of most image models."""


def dims_of(tensor: Any) -> list[int]:
    """Of a config's input or output, as the model sees it."""
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def warm_up(
    model: ModelContext, program: Program, run: Callable[[Mapping[str, Tensor]], object]
) -> None:
    """A failure is only logged: the model may be right to refuse made-up values."""
    config = model.config
    if (
        config.model_warmup
        or config.HasField("sequence_batching")
        or config.batch_input
        or any(tensor.allow_ragged_batch for tensor in config.input)
        or program.keeps_state
    ):
        return
    limit = config.max_batch_size
    first = [min(rows, limit) for rows in _FIRST_SIZES] if limit > 1 else [limit] * 3
    later = sorted({*config.dynamic_batching.preferred_batch_size, limit} - {*first})
    secs_per_row = 0.0
    with _buffers_restored(program.module):
        for rows in (*first, *later):
            inputs = _blank_inputs(config, program, rows)
            if rows in later and rows * secs_per_row > _PATIENCE_SECS:
                return
            if sum(tensor.nbytes for tensor in inputs.values()) > _MOST_BYTES:
                return
            started = time.monotonic()
            try:
                run(inputs)
            except ServingError as error:
                message = "it is not warmed up; give it a model_warmup. On blank inputs, %s"
                model.logger.warning(message, error)
                return
            secs_per_row = (time.monotonic() - started) / max(rows, 1)


def _blank_inputs(config: ModelConfig, program: Program, rows: int) -> dict[str, Tensor]:
    declared = program.inputs
    inputs: dict[str, Tensor] = {}
    for tensor in config.input:
        shape = [rows] * (config.max_batch_size > 0) + dims_of(tensor)
        for axis in (axis for axis, size in enumerate(shape) if size < 0):
            shape[axis] = _VARIABLE_SIZE
            if tensor.name in declared:
                size = declared[tensor.name].sizes[axis]
                shape[axis] = max(size.least, min(_VARIABLE_SIZE, size.most or _VARIABLE_SIZE))
        dtype = CONFIG_DTYPES[tensor.data_type]
        # Ones, since a zero may be a divisor, a length or a mask that hides everything.
        inputs[tensor.name] = np.broadcast_to(
            np.array(b"1" if dtype.hasobject else 1, dtype), shape
        )
    return inputs


@contextmanager
def _buffers_restored(module: torch.nn.Module | None) -> Iterator[None]:
    saved = {name: buffer.clone() for name, buffer in module.named_buffers()} if module else {}
    yield
    with torch.inference_mode():
        for name, buffer in module.named_buffers() if module else ():
            if name in saved and not torch.equal(buffer, saved[name]):
                buffer.resize_as_(saved[name]).copy_(saved[name])
