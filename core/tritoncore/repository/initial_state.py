"""Reads the values with which a sequence's implicit state starts."""

from pathlib import Path

from tritoncore.config.schema import ModelConfig, ModelSequenceBatching
from tritoncore.repository.folders import read_file
from tritoncore.tensors import CONFIG_DTYPES, DATATYPES, Array, from_raw, zeros


def read_initial_state(config: ModelConfig, folder: Path) -> dict[str, Array]:
    """Each state input's first value, without a batch axis. `folder` is the model's."""
    states = config.sequence_batching.state
    return {state.input_name: _initial_value(state, folder) for state in states}


def _initial_value(state: ModelSequenceBatching.State, folder: Path) -> Array:
    dtype = CONFIG_DTYPES[state.data_type]
    if not state.initial_state:
        # Triton leaves the values undefined, and gives variable dimensions the size 1.
        return zeros([abs(size) for size in state.dims], dtype)
    initial = state.initial_state[0]
    shape = tuple(initial.dims)
    if not initial.data_file:
        return zeros(shape, dtype)
    what = f"the initial state of '{state.input_name}'"
    raw = read_file(folder / "initial_state", initial.data_file, what)
    return from_raw(state.input_name, DATATYPES[dtype], shape, raw)
