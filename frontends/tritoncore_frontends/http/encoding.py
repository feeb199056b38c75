"""From an `InferResponse` to the body of an infer response. Nothing here touches the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from tritoncore.messages import InferResponse
from tritoncore.tensors import DATATYPES, on_host, to_raw
from tritoncore_frontends.classification import classify
from tritoncore_frontends.http.exchange import JSON_TYPE, Buffer
from tritoncore_frontends.http.json_tensors import write_values
from tritoncore_frontends.shared_memory import Span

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


def arrange(
    response: InferResponse, forms: dict[str, OutputForm], default: OutputForm
) -> tuple[dict[str, Any], list[Buffer]]:
    """The response's document, whose "data" are still arrays, and the bytes that follow it."""
    entries = []
    blobs = []
    for name, tensor in response.outputs.items():
        form = forms.get(name, default)
        if form.classes:
            tensor = classify(name, on_host(tensor), form.classes, form.labels, form.batched)
        entry: dict[str, Any] = {
            "name": name,
            "datatype": DATATYPES[tensor.dtype],
            "shape": tensor.shape,
        }
        if form.span is not None:
            entry["parameters"] = form.span.write(name, tensor)
        elif form.binary:
            blob = to_raw(on_host(tensor))
            blobs.append(blob)
            entry["parameters"] = {"binary_data_size": len(blob)}
        else:
            entry["data"] = on_host(tensor)
        entries.append(entry)

    document: dict[str, Any] = {"id": response.id} if response.id else {}
    document["model_name"] = response.model_name
    document["model_version"] = response.model_version
    if response.parameters:
        document["parameters"] = response.parameters
    document["outputs"] = entries
    return document, blobs


def render(document: dict[str, Any]) -> bytes:
    for entry in document["outputs"]:
        if "data" in entry:
            entry["data"] = orjson.Fragment(write_values(entry["name"], entry["data"]))
    return orjson.dumps(document)


def content_headers(text: bytes, blobs: list[Buffer]) -> bytes:
    return _BINARY_HEADERS % len(text) if blobs else JSON_TYPE
