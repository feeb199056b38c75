"""From an `InferResponse` to the body of an infer response. Nothing here touches the server."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tritoncore.api import InferResponse
from tritoncore.messages import Parameters
from tritoncore.tensors import DATATYPES, to_raw
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.common.delivery import Delivery
from tritoncore_frontends.common.offload import copy_cost, strings_cost
from tritoncore_frontends.http.exchange import JSON_TYPE
from tritoncore_frontends.kserve.rest.json_tensors import json_cost, write_values

_BINARY_HEADERS = (
    b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
)
_encode = msgspec.json.Encoder().encode


class Forms(msgspec.Struct, gc=False):
    """How the client wants its outputs."""

    all_binary: bool = False
    binary: dict[str, bool] = {}
    """For each output that it named."""
    delivery: Delivery | None = None


class Output(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: Parameters | None = None
    data: msgspec.Raw | None = None


class Body(msgspec.Struct, omit_defaults=True, gc=False):
    id: str = ""
    model_name: str | None = None
    model_version: str | None = None
    parameters: Parameters | None = None
    outputs: list[Output] | None = None


def take_placed(response: InferResponse, places: Mapping[str, Parameters]) -> dict[str, Output]:
    """Describes the outputs that have been written to shared memory, and lets go of them."""
    outputs: dict[str, Any] = response.outputs
    placed = {}
    for name, parameters in places.items():
        tensor, outputs[name] = outputs[name], None
        placed[name] = Output(name, DATATYPES[tensor.dtype], tensor.shape, parameters)
    return placed


def encoding_costs(response: InferResponse, forms: Forms) -> tuple[int, int, int]:
    """Of the outputs that go as JSON, and of those that go as binary data; and their size."""
    as_json = as_binary = size = 0
    outputs: dict[str, Any] = response.outputs
    for name, array in outputs.items():
        if array is None:
            continue
        size += array.nbytes
        if not forms.binary.get(name, forms.all_binary):
            as_json += json_cost(array)
        elif array.dtype.hasobject:
            as_binary += strings_cost(array)
        elif not array.flags.c_contiguous:
            as_binary += copy_cost(array.nbytes)
    return as_json, as_binary, size + as_json + as_binary


def encode(
    response: InferResponse,
    binary: Mapping[str, bool],
    all_binary: bool,
    placed: Mapping[str, Output],
) -> tuple[bytes, list[Buffer]]:
    """The content headers and the body."""
    entries = []
    parts: list[Buffer] = [b""]
    outputs: dict[str, Any] = response.outputs
    for name, array in outputs.items():
        if array is None:
            entries.append(placed[name])
            continue
        entry = Output(name, DATATYPES[array.dtype], array.shape)
        if binary.get(name, all_binary):
            parts.append(raw := to_raw(array))
            entry.parameters = {"binary_data_size": len(raw)}
        else:
            entry.data = msgspec.Raw(write_values(name, array))
        entries.append(entry)
    name, version = response.model_name, response.model_version
    text = parts[0] = _encode(
        Body(response.id, name, version, response.parameters or None, entries)
    )
    return _BINARY_HEADERS % len(text) if len(parts) > 1 else JSON_TYPE, parts
