"""From the body of an infer request to an `InferRequest`. Nothing here touches the engine.

A client's requests seldom differ in more than their id and values. So the rest, the layout, is
checked once and remembered under its exact JSON.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from tritoncore.errors import ServingError, invalid
from tritoncore.messages import InferRequest
from tritoncore.tensors import Array, DType, dtype_of, element_count, from_raw, view_raw
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.parameters import apply_parameters, brief, switch
from tritoncore_frontends.http.encoding import AS_BINARY, AS_JSON, OutputForm
from tritoncore_frontends.http.exchange import Buffer
from tritoncore_frontends.http.json_tensors import read_values
from tritoncore_frontends.http.json_text import read_object

_KINDS: dict[type, str] = {list: "an array", dict: "an object", str: "a string"}
_MAX_LAYOUTS = 256
_MAX_LAYOUT_BYTES = 2048


class BinaryInput(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    start: int
    end: int
    dtype: DType | None
    """Given if those bytes are known to be just the array's memory."""


class SharedInput(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any]


@dataclass(slots=True)
class Layout:
    """A request less its id and values. Requests share it, so it is only read once it is made."""

    outputs: tuple[str, ...] = ()
    parameters: dict[str, Any] = field(default_factory=dict)
    listed_inputs: list[tuple[str, str, list[int]]] = field(default_factory=list)
    """Name, datatype and shape of those whose values are in the JSON."""
    binary_inputs: list[BinaryInput] = field(default_factory=list)
    binary_size: int = 0
    shared_inputs: list[SharedInput] = field(default_factory=list)
    default_form: OutputForm = field(default_factory=lambda: AS_JSON)
    forms: dict[str, OutputForm] = field(default_factory=dict)
    special_outputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The parameters of those that ask for more than binary or JSON."""
    is_plain: bool = False
    """Whether it has no parameters, and each input is just its bytes."""
    wants_binary: bool = False
    """Whether every output is to be sent as it is, as binary data."""


Decoded = tuple[InferRequest, Layout]
"""Only the inputs that had their values in the JSON are filled in."""


def decode_json(text: bytes, max_depth: int, limits: Limits, known: dict[bytes, Layout]) -> Decoded:
    """`known` holds layouts that passed under the same limits."""
    layout = known.get(text)
    if layout is not None and not layout.listed_inputs:
        request = InferRequest("", {}, "", "", layout.outputs)
    else:
        document = read_object(text, max_depth)
        request_id = member(document, "id", str, "the request") if "id" in document else ""
        values = _take_values(document)
        layout = _layout_of(document, limits, known)
        if not (request_id or values):
            _remember(known, text, layout)
        request = InferRequest("", {}, "", request_id, layout.outputs)
        for (name, datatype, shape), data in zip(layout.listed_inputs, values, strict=True):
            if type(data) is not list:
                if shape:
                    raise _bad_member({"data": data}, "data", list, f"input '{name}'")
                data = [data]
            request.inputs[name] = read_values(name, datatype, shape, data)
    if layout.parameters:
        apply_parameters(request, layout.parameters)
    return request, layout


def _take_values(document: dict[str, Any]) -> list[Any]:
    """Leaves only the layout. Whatever is malformed stays, for `_read_layout` to name."""
    document.pop("id", None)
    values = []
    inputs = document.get("inputs")
    for entry in inputs if type(inputs) is list else ():
        if type(entry) is dict and "data" in entry:
            values.append(entry["data"])
            entry["data"] = 0
    return values


def _layout_of(document: dict[str, Any], limits: Limits, known: dict[bytes, Layout]) -> Layout:
    try:
        key = orjson.dumps(document)
    except orjson.JSONEncodeError:
        return _read_layout(document, limits)
    layout = known.get(key)
    if layout is None:
        layout = _read_layout(document, limits)
        _remember(known, key, layout)
    return layout


def _remember(known: dict[bytes, Layout], text: bytes, layout: Layout) -> None:
    # orjson writes NaN and the infinities as null too, so that word does not tell layouts apart.
    if len(text) <= _MAX_LAYOUT_BYTES and b"null" not in text:
        if len(known) >= _MAX_LAYOUTS:
            known.clear()
        known[text] = layout


def _read_layout(document: dict[str, Any], limits: Limits) -> Layout:
    layout = Layout()
    if "parameters" in document:
        layout.parameters = dict(member(document, "parameters", dict, "the request"))
        if switch("binary_data_output", layout.parameters.pop("binary_data_output", False)):
            layout.default_form = AS_BINARY

    inputs = member(document, "inputs", list, "the request")
    limits.check_count("inputs", inputs)
    seen = set()
    for entry in inputs:
        name = member(entry, "name", str, "an input")
        if name in seen:
            raise invalid(f"input '{name}' appears twice in the request")
        seen.add(name)
        _read_input(layout, name, entry, limits)

    outputs = member(document, "outputs", list, "the request") if "outputs" in document else []
    limits.check_count("outputs", outputs)
    for entry in outputs:
        name = member(entry, "name", str, "an output")
        parameters = member(entry, "parameters", dict, "an output") if "parameters" in entry else {}
        binary = switch("binary_data", parameters.get("binary_data", layout.default_form.binary))
        layout.forms[name] = AS_BINARY if binary else AS_JSON
        if parameters.keys() - {"binary_data"}:
            layout.special_outputs[name] = parameters
    layout.outputs = tuple(layout.forms)
    if not layout.special_outputs:
        exact = [each for each in layout.binary_inputs if each.dtype is not None]
        layout.is_plain = len(exact) == len(inputs) and not layout.parameters
        forms = layout.forms.values() or [layout.default_form]
        layout.wants_binary = all(form.binary for form in forms)
    return layout


def _read_input(layout: Layout, name: str, entry: dict[str, Any], limits: Limits) -> None:
    owner = f"input '{name}'"
    datatype, shape = member(entry, "datatype", str, owner), member(entry, "shape", list, owner)
    parameters = member(entry, "parameters", dict, owner) if "parameters" in entry else {}
    limits.check_rank(name, shape)
    dtype, count = dtype_of(name, datatype), element_count(name, shape)

    is_binary = "binary_data_size" in parameters
    is_shared = "shared_memory_region" in parameters
    if is_binary + is_shared + ("data" in entry) != 1:
        raise invalid(
            f"{owner} needs exactly one of 'data', the parameter 'binary_data_size' "
            "and the parameter 'shared_memory_region'"
        )
    if is_binary:
        size = parameters["binary_data_size"]
        if type(size) is not int or size < 0:
            raise invalid(
                f"'binary_data_size' of {owner} must be a whole number, 0 or more, "
                f"not {brief(size)}"
            )
        start, layout.binary_size = layout.binary_size, layout.binary_size + size
        exact = not dtype.hasobject and size == count * dtype.itemsize
        layout.binary_inputs.append(
            BinaryInput(name, datatype, shape, start, start + size, dtype if exact else None)
        )
    elif is_shared:
        layout.shared_inputs.append(SharedInput(name, datatype, shape, parameters))
    else:
        layout.listed_inputs.append((name, datatype, shape))


def attach_binary(request: InferRequest, layout: Layout, binary: Buffer) -> None:
    """Fills in the inputs whose bytes follow the JSON. Their arrays may share `binary`."""
    if len(binary) != layout.binary_size:
        raise _wrong_size(layout, len(binary))
    for name, datatype, shape, start, end, dtype in layout.binary_inputs:
        raw = binary[start:end]
        if dtype is None:
            request.inputs[name] = from_raw(name, datatype, shape, raw)
        else:
            request.inputs[name] = view_raw(shape, dtype, raw)


def _wrong_size(layout: Layout, size: int) -> ServingError:
    for each in layout.binary_inputs:
        if each.end > size:
            return invalid(
                f"input '{each.name}' declares {each.end - each.start} bytes of binary data, but "
                f"the body has {size - each.start} left after the Inference-Header-Content-Length "
                "of JSON"
            )
    return invalid(f"the body ends with {size - layout.binary_size} bytes that no input declares")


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
    return InferRequest("", {name: array}), Layout(default_form=AS_BINARY, wants_binary=True)


@lru_cache(256)
def json_length_of(header: bytes | None, body_size: int) -> int:
    if header is None:
        return body_size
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
