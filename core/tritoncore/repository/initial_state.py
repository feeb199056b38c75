"""Reads the values with which a sequence's implicit state starts."""

from pathlib import Path

from tritoncore.config.schema import ModelConfig, ModelSequenceBatching
from tritoncore.repository.folders import read_tensor
from tritoncore.tensors import CONFIG_DTYPES, Array, zeros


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
    shape = list(initial.dims)
    if not initial.data_file:
        return zeros(shape, dtype)
    name = f"'{initial.name}' " * bool(initial.name)
    what = f"the initial state {name}of '{state.input_name}'"
    return read_tensor(folder / "initial_state", initial.data_file, what, dtype, shape)
