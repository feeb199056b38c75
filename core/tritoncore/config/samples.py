"""A first request for a model, made from its config alone: as data, as curl and as Python."""

import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import quote

from tritoncore.config.schema import ModelConfig

Keys: TypeAlias = Mapping[str, tuple[str, str]]
"""For each header: what comes before its key, and the environment variable that holds the key."""

BEARER: Keys = {"Authorization": ("Bearer ", "API_KEY")}
_MOST_WRITTEN_OUT = 32
_WHOLE_SEQUENCE = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}


@dataclass(frozen=True)
class SampleInput:
    name: str
    datatype: str
    shape: list[int]
    value: str | float
    """Of every element."""


@dataclass(frozen=True)
class Sample:
    path: str
    inputs: list[SampleInput]
    parameters: dict[str, Any]
    streams: bool
    takes_file: bool
    curl: str
    python: str


def file_input(config: ModelConfig, metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """The input that a file can fill: the only one that is needed, if it takes one string."""
    needed = _needed(config, metadata["inputs"])
    if len(needed) == 1 and needed[0]["datatype"] == "BYTES" and set(needed[0]["shape"]) <= {1, -1}:
        return needed[0]
    return None


def sample(config: ModelConfig, metadata: Mapping[str, Any], url: str, keys: Keys) -> Sample:
    """`url` is the server's."""
    streams = config.model_transaction_policy.decoupled
    path = f"/v2/models/{quote(config.name, safe='', errors='replace')}"
    path += "/generate_stream" if streams else "/infer"
    inputs = [_sample_input(each) for each in _needed(config, metadata["inputs"])]
    parameters = _WHOLE_SEQUENCE if config.HasField("sequence_batching") else {}
    takes_file = not streams and not parameters and file_input(config, metadata) is not None

    source = _body_source(inputs, parameters, streams)
    key = "".join(f' -H "{name}: {start}${variable}"' for name, (start, variable) in keys.items())
    curl = f"curl{' -N' * streams} {shlex.quote(url + path)}{key}"
    if any(math.prod(each.shape) > _MOST_WRITTEN_OUT for each in inputs):
        program = f"import json; print(json.dumps({source}))"
        curl = f"python3 -c {shlex.quote(program)} |\n  {curl} -d @-"
    else:
        data = [[each.value] * math.prod(each.shape) for each in inputs]
        curl += f" \\\n  -d {shlex.quote(json.dumps(_body(inputs, data, parameters, streams)))}"
    python = _python(url + path, source, streams, keys)
    return Sample(path, inputs, parameters, streams, takes_file, curl, python)


def _needed(config: ModelConfig, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A request needs one input, even if each is optional."""
    optional = {each.name for each in config.input if each.optional}
    return [each for each in inputs if each["name"] not in optional] or inputs[:1]


def _sample_input(spec: Mapping[str, Any]) -> SampleInput:
    datatype, declared = spec["datatype"], spec["shape"]
    # An image has to be large enough to survive its pooling.
    free = 1 if datatype == "BYTES" else 64 if len(declared) >= 4 else 4
    shape = [free if size == -1 else size for size in declared]
    if len(declared) > 1 and declared[0] == -1:
        shape[0] = 1
    values: dict[str, str | float] = {"BYTES": "Hello", "BOOL": True}
    value = values.get(datatype, 1 if "INT" in datatype else 0.5)
    return SampleInput(spec["name"], datatype, shape, value)


def _body(
    inputs: list[SampleInput], data: list[Any], parameters: dict[str, Any], streams: bool
) -> dict[str, Any]:
    pairs = zip(inputs, data, strict=True)
    if streams:
        return {each.name: values for each, values in pairs} | parameters
    tensors = [
        {"name": each.name, "datatype": each.datatype, "shape": each.shape, "data": values}
        for each, values in pairs
    ]
    return {"inputs": tensors} | ({"parameters": parameters} if parameters else {})


class _Code(str):
    """Text that is already Python."""


def _body_source(inputs: list[SampleInput], parameters: dict[str, Any], streams: bool) -> str:
    data = [_Code(f"[{_source(each.value)}] * {math.prod(each.shape)}") for each in inputs]
    return _source(_body(inputs, data, parameters, streams))


def _source(value: object) -> str:
    """Like `repr`, but with double quotes, which need no escape in a shell's single ones."""
    match value:
        case _Code():
            return value
        case str():
            return json.dumps(value, ensure_ascii=False)
        case list():
            return f"[{', '.join(map(_source, value))}]"
        case dict():
            return f"{{{', '.join(f'{_source(k)}: {_source(v)}' for k, v in value.items())}}}"
    return repr(value)


def _python(url: str, body: str, streams: bool, keys: Keys) -> str:
    lines = ["import os"] * bool(keys) + ["import requests", "", f"url = {_source(url)}"]
    lines.append(f"body = {body}")
    if keys:
        headers = {
            name: _Code(f'"{start}" + ' * bool(start) + f'os.environ["{variable}"]')
            for name, (start, variable) in keys.items()
        }
        lines.append(f"headers = {_source(headers)}")
    options = ", headers=headers" * bool(keys) + ", stream=True" * streams
    lines.append(f"response = requests.post(url, json=body{options})")
    if streams:
        lines += ["for line in filter(None, response.iter_lines()):", "    print(line.decode())"]
    else:
        lines.append("print(response.json())")
    return "\n".join(lines)
