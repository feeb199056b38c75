"""The requests that `tritoncore tune` replays: read from a file, or made from the config."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tritoncore.config.problems import suggest
from tritoncore.config.schema import ModelConfig, ModelInput
from tritoncore.errors import invalid
from tritoncore.tensors import CONFIG_DTYPES, Array

Sample: TypeAlias = dict[str, Array]

VARIABLE_SIZE = 32
_MADE = 16


def make_samples(config: ModelConfig, shapes: Mapping[str, Sequence[int]]) -> list[Sample]:
    """Of one row each. Integers are 1, which suits both a token id and its mask."""
    names = [each.name for each in config.input]
    for name in shapes.keys() - names:
        raise invalid(f"--shape names no input '{name}'; {suggest(name, names)}")
    chance = np.random.default_rng(0)

    def make(port: ModelInput) -> Array:
        dims = shapes.get(port.name, [VARIABLE_SIZE if size < 0 else size for size in port.dims])
        shape, dtype = (*_batch_axis(config, port), *dims), CONFIG_DTYPES[port.data_type]
        if dtype.hasobject:
            return np.full(shape, b"A few words, as an example.", dtype)
        return np.ones(shape, dtype) if dtype.kind in "biu" else chance.random(shape).astype(dtype)

    ports = [each for each in config.input if not each.optional or each.name in shapes]
    return [{port.name: make(port) for port in ports} for _ in range(_MADE)]


def read_samples(path: Path, config: ModelConfig) -> list[Sample]:
    """Takes perf_analyzer's input data, or the JSON bodies of requests, in a list or one a line."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        samples = [_sample(each, config) for each in _requests(text)]
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from None
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise invalid(
            f"{path} is neither request bodies nor perf_analyzer data: {problem}"
        ) from None
    if not samples:
        raise invalid(f"{path} holds no requests")
    return samples


def _batch_axis(config: ModelConfig, port: ModelInput) -> tuple[int, ...]:
    return (1,) if config.max_batch_size and not port.is_shape_tensor else ()


def _requests(text: str) -> Iterator[Any]:
    try:
        documents = [json.loads(text)]
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        documents = [json.loads(line) for line in text.split("\n") if line.strip()]
    for document in documents:
        yield from document if isinstance(document, list) else document.get("data", [document])


def _sample(request: Any, config: ModelConfig) -> Sample:
    ports = {each.name: each for each in config.input}
    listed = request.get("inputs")
    is_body = isinstance(listed, list) and all(isinstance(each, dict) for each in listed)
    given = {each["name"]: each for each in listed} if is_body else request
    sample = {}
    for name, value in given.items():
        if (port := ports.get(name)) is None:
            raise ValueError(f"the model has no input '{name}'")
        if is_body:
            data, shape = value["data"], value["shape"]
        else:
            value = value if isinstance(value, dict) else {"content": value}
            data, shape = (
                value["content"],
                (*_batch_axis(config, port), *value.get("shape", port.dims)),
            )
        dtype = CONFIG_DTYPES[port.data_type]
        if dtype.hasobject:
            data = [item.encode() for item in np.array(data, object).flat]
        sample[name] = np.array(data, dtype).reshape(shape)
    return sample
