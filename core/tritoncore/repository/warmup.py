"""Turns a config's `model_warmup` samples into requests, and runs them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tritoncore.config.schema import ModelConfig, ModelInput, ModelWarmup
from tritoncore.config.tensors import translate
from tritoncore.errors import ServingError, as_serving_error, invalid
from tritoncore.messages import InferRequest
from tritoncore.repository.folders import read_tensor
from tritoncore.scheduling import InstanceRunner, ServedModel, warm_up
from tritoncore.tensors import CONFIG_DTYPES, Array, zeros


@dataclass(frozen=True)
class Sample:
    name: str
    count: int
    rows: int
    row: dict[str, Array]

    def requests(self, model_name: str, version: str) -> list[InferRequest]:
        """One batch. As in Triton, each of its rows is a request."""
        return [InferRequest(model_name, dict(self.row), version) for _ in range(self.rows)]


def read_samples(folder: Path, config: ModelConfig) -> list[Sample]:
    samples = []
    for sample in config.model_warmup:
        try:
            row = _row(folder, config, sample)
        except ServingError as error:
            raise invalid(f"warm-up sample '{sample.name}': {error.message}") from None
        samples.append(Sample(sample.name, sample.count or 1, sample.batch_size, row))
    return samples


async def run_samples(
    samples: list[Sample], served: ServedModel, runner: InstanceRunner | None
) -> None:
    for sample in samples:
        try:
            for _ in range(sample.count):
                await warm_up(served, runner, sample.requests(served.name, served.version))
        except Exception as error:
            cause = as_serving_error(error)
            message = f"warm-up sample '{sample.name}' failed: {cause.message}"
            raise ServingError(message, cause.code) from error


def _row(folder: Path, config: ModelConfig, sample: ModelWarmup) -> dict[str, Array]:
    declared = {each.name: each for each in config.input}
    row = {}
    for name, given in sample.inputs.items():
        # A sequence's control inputs are given here too, and are not among the declared ones.
        spec = declared.get(name, ModelInput())
        array = _values(folder, name, given)
        if spec.HasField("reshape"):
            array = array.reshape(translate(given.dims, spec.dims, spec.reshape.shape))
        if config.max_batch_size and not spec.is_shape_tensor:
            array = array[np.newaxis]
        row[name] = array
    return row


def _values(folder: Path, name: str, given: ModelWarmup.Input) -> Array:
    shape = list(given.dims)
    dtype = CONFIG_DTYPES[given.data_type]
    if given.input_data_file:
        what = f"the input_data_file of '{name}'"
        return read_tensor(folder / "warmup", given.input_data_file, what, dtype, shape)
    if dtype.hasobject or not given.random_data:
        return zeros(shape, dtype)
    # Random bytes would make NaNs, and token ids far outside any vocabulary.
    values = np.random.default_rng(0).random(shape, np.float32)
    return np.asarray(values.round() if dtype.kind in "biu" else values).astype(dtype)
