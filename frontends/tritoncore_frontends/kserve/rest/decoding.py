"""From the body of an infer request to an `InferRequest`. Nothing here touches the server."""

from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
import numpy as np

from tritoncore.api import InferRequest
from tritoncore.errors import invalid
from tritoncore.tensors import Array, dtype_of, element_count, from_raw
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.common.delivery import Delivery, place_of
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.offload import copy_cost
from tritoncore_frontends.common.parameters import apply_parameters, brief, switch
from tritoncore_frontends.kserve.rest.encoding import Forms
from tritoncore_frontends.kserve.rest.json_tensors import read_tensor
from tritoncore_frontends.kserve.rest.json_text import check_depth, read_as

Data = TypeVar("Data")
BinaryInput: TypeAlias = tuple[str, str, list[int], int]
"""Its name, datatype, shape and size in bytes."""
Decoded: TypeAlias = tuple[InferRequest, Forms, list[BinaryInput], int]
"""The request lacks its binary inputs. The last is what attaching those will cost."""


class Input(msgspec.Struct, Generic[Data], gc=False):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = None
    data: Data = None  # type: ignore[assignment]


class Output(msgspec.Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class Body(msgspec.Struct, Generic[Data], gc=False):
    inputs: list[Input[Data]]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[Output] | None = None


# Values are left as text until their datatype is known.
_BODY = msgspec.json.Decoder(Body[msgspec.Raw])
_NULL = msgspec.Raw(b"null")


def decode(text: Buffer, max_depth: int, limits: Limits) -> Decoded:
    text = bytes(text)
    check_depth(text, max_depth)
    try:
        body: Body[Any] = _BODY.decode(text)
    except (ValueError, msgspec.DecodeError):
        body = read_as(Body[Any], text, max_depth)
    request, forms = InferRequest("", {}, "", body.id or ""), Forms()
    if body.parameters:
        apply_parameters(request, body.parameters)
        forms.all_binary = body.parameters.get("binary_data_output") or False
    if body.outputs:
        limits.check_count("outputs", body.outputs)
        for output in body.outputs:
            _note_output(forms, output.name, output.parameters or {})
        request.outputs = tuple(forms.binary)

    limits.check_count("inputs", body.inputs)
    binary_inputs, seen, cost = [], set(), 0
    for entry in body.inputs:
        name, datatype, shape = entry.name, entry.datatype, entry.shape
        if name in seen:
            raise invalid(f"input '{name}' appears twice in the request")
        seen.add(name)
        limits.check_rank(name, shape)
        size = place = None
        if parameters := entry.parameters:
            size = parameters.get("binary_data_size")
            if size is None or len(parameters) > 1:
                place = place_of(name, parameters)
        has_data = entry.data is not None and entry.data != _NULL
        if has_data + (size is not None) + (place is not None) != 1:
            raise invalid(
                f"input '{name}' needs exactly one of 'data', the parameter 'binary_data_size' "
                "and the parameter 'shared_memory_region'"
            )
        if has_data:
            request.inputs[name] = read_tensor(name, datatype, shape, entry.data)
        elif place is not None:
            forms.delivery = forms.delivery or Delivery()
            forms.delivery.add_input(name, datatype, shape, place)
        elif type(size) is int and size >= 0:
            binary_inputs.append((name, datatype, shape, size))
            cost += size if datatype == "BYTES" else copy_cost(size)
        else:
            raise invalid(
                f"'binary_data_size' of input '{name}' must be a whole number, 0 or more, "
                f"not {brief(size)}"
            )
    return request, forms, binary_inputs, cost


def _note_output(forms: Forms, name: str, parameters: dict[str, Any]) -> None:
    binary = parameters.pop("binary_data", None)
    forms.binary[name] = forms.all_binary if binary is None else switch("binary_data", binary)
    if parameters:
        forms.delivery = forms.delivery or Delivery()
        forms.delivery.add_output(name, parameters)


def attach_binary(request: InferRequest, inputs: Sequence[BinaryInput], binary: Buffer) -> None:
    """Fills in the inputs whose bytes follow the JSON. Their arrays may share `binary`."""
    start = 0
    for name, datatype, shape, size in inputs:
        raw = binary[start : start + size]
        if len(raw) < size:
            raise invalid(
                f"input '{name}' declares {size} bytes of binary data, but the body has "
                f"{len(raw)} left after the Inference-Header-Content-Length of JSON"
            )
        request.inputs[name] = from_raw(name, datatype, shape, raw)
        start += size
    if start < len(binary):
        raise invalid(f"the body ends with {len(binary) - start} bytes that no input declares")


def decode_raw(body: Buffer, metadata: dict[str, Any], batched: bool) -> Decoded:
    """A body that is nothing but the bytes of its model's one input."""
    inputs = metadata["inputs"]
    if len(inputs) != 1:
        raise invalid(
            "a raw binary request (Inference-Header-Content-Length: 0) needs a model with one "
            f"input, and this one has {len(inputs)}"
        )
    name, datatype, shape = inputs[0]["name"], inputs[0]["datatype"], list(inputs[0]["shape"])
    if batched:
        shape[0] = 1
    array: Array
    if datatype == "BYTES":
        if any(size not in (1, -1) for size in shape):
            raise invalid(f"a raw binary request is one string, but input '{name}' is {shape}")
        array = np.array([bytes(body)], object).reshape([1] * len(shape))
    else:
        if shape.count(-1) > 1:
            raise invalid(
                f"a raw binary request cannot tell the shape of input '{name}', "
                f"since {shape} has more than one variable dimension"
            )
        step = element_count(name, [abs(size) for size in shape])
        step *= dtype_of(name, datatype).itemsize
        shape = [len(body) // (step or 1) if size == -1 else size for size in shape]
        array = from_raw(name, datatype, shape, body)
    return InferRequest("", {name: array}), Forms(all_binary=True), [], 0
