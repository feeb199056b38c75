"""From the body of an infer request to an `InferRequest`. Nothing here touches the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tritoncore.errors import ServingError, invalid
from tritoncore.messages import InferRequest
from tritoncore.tensors import Array, dtype_of, element_count, from_raw
from tritoncore_frontends.http.exchange import Buffer
from tritoncore_frontends.http.json_tensors import read_tensor
from tritoncore_frontends.http.json_text import read_object
from tritoncore_frontends.limits import Limits
from tritoncore_frontends.parameters import apply_parameters, brief

_KINDS: dict[type, str] = {list: "an array", dict: "an object", str: "a string"}


class SharedInput(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any]


@dataclass(slots=True)
class Decoded:
    """A request's JSON, understood. Only the inputs that had their values in it are filled in."""

    request: InferRequest
    binary_inputs: list[tuple[str, str, list[int], int]]
    """Name, datatype, shape and size, in the order of their bytes."""
    shared_inputs: list[SharedInput]
    output_parameters: dict[str, dict[str, Any]]
    binary_output: bool


def decode_json(text: bytes, max_depth: int, limits: Limits) -> Decoded:
    document = read_object(text, max_depth)
    request = InferRequest("", {})
    decoded = Decoded(request, [], [], {}, False)
    if "id" in document:
        request.id = member(document, "id", str, "the request")
    if "parameters" in document:
        parameters = member(document, "parameters", dict, "the request")
        apply_parameters(request, parameters)
        decoded.binary_output = parameters.get("binary_data_output", False)

    inputs = member(document, "inputs", list, "the request")
    limits.check_count("inputs", inputs)
    seen = set()
    for entry in inputs:
        name = member(entry, "name", str, "an input")
        if name in seen:
            raise invalid(f"input '{name}' appears twice in the request")
        seen.add(name)
        _decode_input(decoded, name, entry, limits)

    if "outputs" in document:
        outputs = member(document, "outputs", list, "the request")
        limits.check_count("outputs", outputs)
        wanted = decoded.output_parameters
        for entry in outputs:
            name = member(entry, "name", str, "an output")
            has_parameters = "parameters" in entry
            wanted[name] = member(entry, "parameters", dict, "an output") if has_parameters else {}
        request.outputs = tuple(wanted)
    return decoded


def _decode_input(decoded: Decoded, name: str, entry: dict[str, Any], limits: Limits) -> None:
    datatype, shape = entry.get("datatype"), entry.get("shape")
    parameters = entry.get("parameters", {})
    if type(datatype) is not str:
        raise _bad_member(entry, "datatype", str, f"input '{name}'")
    if type(shape) is not list:
        raise _bad_member(entry, "shape", list, f"input '{name}'")
    if type(parameters) is not dict:
        raise _bad_member(entry, "parameters", dict, f"input '{name}'")
    limits.check_rank(name, shape)

    is_binary = "binary_data_size" in parameters
    is_shared = "shared_memory_region" in parameters
    if is_binary + is_shared + ("data" in entry) != 1:
        raise invalid(
            f"input '{name}' needs exactly one of 'data', the parameter 'binary_data_size' "
            "and the parameter 'shared_memory_region'"
        )
    if is_binary:
        size = parameters["binary_data_size"]
        if type(size) is not int or size < 0:
            raise invalid(
                f"'binary_data_size' of input '{name}' must be a whole number, 0 or more, "
                f"not {brief(size)}"
            )
        decoded.binary_inputs.append((name, datatype, shape, size))
    elif is_shared:
        dtype_of(name, datatype)
        element_count(name, shape)
        decoded.shared_inputs.append(SharedInput(name, datatype, shape, parameters))
    else:
        values = entry["data"]
        if type(values) is not list:
            if shape:
                raise _bad_member(entry, "data", list, f"input '{name}'")
            values = [values]
        decoded.request.inputs[name] = read_tensor(name, datatype, shape, values)


def attach_binary(decoded: Decoded, binary: Buffer) -> None:
    """Fills in the inputs whose bytes follow the JSON. Their arrays may share `binary`."""
    start = 0
    for name, datatype, shape, size in decoded.binary_inputs:
        end = start + size
        if end > len(binary):
            raise invalid(
                f"input '{name}' declares {size} bytes of binary data, but the body has "
                f"{len(binary) - start} left after the Inference-Header-Content-Length of JSON"
            )
        decoded.request.inputs[name] = from_raw(name, datatype, shape, binary[start:end])
        start = end
    if start != len(binary):
        raise invalid(f"the body ends with {len(binary) - start} bytes that no input declares")


def decode_raw(body: Buffer, inputs: Sequence[dict[str, Any]], batched: bool) -> Decoded:
    """A body that is nothing but the one input's bytes. `inputs` are the model's metadata."""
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
    return Decoded(InferRequest("", {name: array}), [], [], {}, True)


def json_length_of(header: bytes, body_size: int) -> int:
    digits = header.strip()
    if not digits.isdigit() or len(digits) > 19 or int(digits) > body_size:
        raise invalid(
            f"Inference-Header-Content-Length must be a whole number up to the body's {body_size} "
            f"bytes, not {brief(digits.decode('latin-1'))}"
        )
    return int(digits)


def member(container: Any, key: str, kind: type, owner: str) -> Any:
    """The value of a required key of a JSON object."""
    if type(container) is dict and type(value := container.get(key)) is kind:
        return value
    raise _bad_member(container, key, kind, owner)


def _bad_member(container: Any, key: str, kind: type, owner: str) -> ServingError:
    if type(container) is not dict:
        return invalid(f"{owner} must be a JSON object, not {brief(container)}")
    expected = _KINDS[kind]
    if key not in container:
        return invalid(f"{owner} needs '{key}', which is {expected}")
    return invalid(f"'{key}' of {owner} must be {expected}, not {brief(container[key])}")
