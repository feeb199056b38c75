"""From an `InferResponse` to the body of an infer response. Nothing here touches the engine.

The JSON around a tensor is written once for each name and shape, and then reused.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from tritoncore.api import Span
from tritoncore.messages import InferResponse
from tritoncore.tensors import DATATYPES, Array, DType, on_host, to_raw
from tritoncore_frontends.common.classification import classify
from tritoncore_frontends.http.exchange import JSON_TYPE, Buffer, response_head
from tritoncore_frontends.http.json_tensors import write_values

_BINARY_HEADERS = (
    b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
)


@dataclass(slots=True)
class OutputForm:
    """How the client wants one output."""

    binary: bool
    span: Span | None = None
    classes: int = 0
    labels: Sequence[str] = ()
    batched: bool = False


AS_JSON = OutputForm(binary=False)
AS_BINARY = OutputForm(binary=True)


def place_outputs(response: InferResponse, forms: Mapping[str, OutputForm]) -> dict[str, bytes]:
    """Writes outputs to shared memory, and gives their entries. The rest end up on the host."""
    entries = {}
    for name, tensor in response.outputs.items():
        form = forms.get(name, AS_JSON)
        if form.classes:
            tensor = classify(name, on_host(tensor), form.classes, form.labels, form.batched)
        if form.span is None:
            response.outputs[name] = on_host(tensor)
        else:
            parameters = orjson.dumps(form.span.write(name, tensor))
            opening = _opening(name, tensor.dtype, tensor.shape)
            entries[name] = b'%b"parameters":%b}' % (opening, parameters)
    return entries


def json_entry(name: str, array: Array) -> bytes:
    return b'%b"data":%b}' % (_opening(name, array.dtype, array.shape), write_values(name, array))


def encode(
    response: InferResponse,
    forms: Mapping[str, OutputForm],
    default: OutputForm,
    ready: Mapping[str, bytes] | None = None,
) -> tuple[bytes, list[Buffer]]:
    """The content headers and the body. `ready` holds the entries that are written already."""
    entries = []
    parts: list[Buffer] = [b""]
    outputs: dict[str, Any] = response.outputs
    for name, array in outputs.items():
        if ready and name in ready:
            entries.append(ready[name])
        elif forms.get(name, default).binary:
            parts.append(raw := to_raw(array))
            entries.append(_binary_entry(name, array.dtype, array.shape, len(raw)))
        else:
            entries.append(json_entry(name, array))
    about = _about(response.model_name, response.model_version)
    if response.id:
        about = b'"id":%b,%b' % (orjson.dumps(response.id), about)
    if response.parameters:
        about += b'"parameters":%b,' % orjson.dumps(response.parameters)
    text = parts[0] = _document(about, entries)
    return _BINARY_HEADERS % len(text) if len(parts) > 1 else JSON_TYPE, parts


@lru_cache(4096)
def binary_opening(model_name: str, model_version: str, *outputs: Any) -> tuple[bytes, int] | None:
    """All of a plain binary response that precedes its tensors, and the size of those.

    `outputs` has each one's name, dtype and shape in turn. None if those do not tell the size.
    """
    entries, total = [], 0
    for name, dtype, shape in zip(outputs[::3], outputs[1::3], outputs[2::3], strict=True):
        if dtype.hasobject:
            return None
        total += (size := math.prod(shape) * dtype.itemsize)
        entries.append(_binary_entry(name, dtype, shape, size))
    text = _document(_about(model_name, model_version), entries)
    headers = _BINARY_HEADERS % len(text) if entries else JSON_TYPE
    return response_head(200, headers, len(text) + total) + text, total


def _document(about: bytes, entries: list[bytes]) -> bytes:
    return b'{%b"outputs":[%b]}' % (about, b",".join(entries))


def _members(**values: object) -> bytes:
    """Of a JSON object, each with a comma after it."""
    return orjson.dumps(values)[1:-1] + b","


@lru_cache(4096)
def _about(model_name: str, model_version: str) -> bytes:
    return _members(model_name=model_name, model_version=model_version)


@lru_cache(4096)
def _opening(name: str, dtype: DType, shape: tuple[int, ...]) -> bytes:
    return b"{" + _members(name=name, datatype=DATATYPES[dtype], shape=shape)


@lru_cache(4096)
def _binary_entry(name: str, dtype: DType, shape: tuple[int, ...], size: int) -> bytes:
    return b'%b"parameters":{"binary_data_size":%d}}' % (_opening(name, dtype, shape), size)
