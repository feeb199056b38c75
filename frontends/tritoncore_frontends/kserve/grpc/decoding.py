"""Reads a ModelInferRequest from its wire bytes, on any thread."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tritoncore.errors import invalid
from tritoncore.messages import InferRequest
from tritoncore.tensors import DTYPES, Array, dtype_of, element_count, from_raw
from tritoncore_frontends.common.delivery import Delivery, place_of
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.offload import LARGE, copy_cost
from tritoncore_frontends.common.parameters import MAX_PARAMETERS, apply_parameters
from tritoncore_frontends.http2.calls import Incoming
from tritoncore_frontends.kserve.grpc import inference_pb2 as pb
from tritoncore_frontends.kserve.grpc.wire import (
    check_size,
    contents_in_pieces,
    leading_texts,
    opening,
    parse,
    split,
)

Decoded: TypeAlias = tuple[InferRequest, Delivery | None, bool]
"""The last says whether a decoupled model's bare final flag is wanted."""

# Protobuf would copy raw contents twice. From this size on, finding them by hand costs less.
_SLICE_FROM_BYTES = 32 << 10
_PARAMETERS, _INPUTS, _RAW_INPUT_CONTENTS, _CONTENTS = 4, 5, 7, 5
_MAX_PARAMETER_BYTES, _DESCRIPTION_BYTES_PER_TENSOR = 16 << 20, 1024
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    "INT8": "int_contents",
    "INT16": "int_contents",
    "INT32": "int_contents",
    "INT64": "int64_contents",
    "UINT8": "uint_contents",
    "UINT16": "uint_contents",
    "UINT32": "uint_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def decode(wire: Incoming, limits: Limits) -> Decoded:
    # Protobuf's containers are slow to iterate over, and quick to slice.
    raw_contents: Sequence[Incoming]
    if len(wire) < _SLICE_FROM_BYTES:
        message, typed_contents = parse(pb.ModelInferRequest, wire), None
        raw_contents = message.raw_input_contents[:]
    else:
        message, raw_contents, typed_contents = _parse_apart(wire, limits)
    request = InferRequest(message.model_name, {}, message.model_version, message.id)
    request.nbytes = len(wire)
    limits.check_count("inputs", inputs := message.inputs)
    delivery = _read_inputs(request, inputs[:], raw_contents, typed_contents, limits)
    if outputs := message.outputs:
        limits.check_count("outputs", outputs)
        names = request.outputs = []
        for output in outputs[:]:
            names.append(output.name)
            if output.parameters:
                delivery = delivery or Delivery()
                delivery.add_output(output.name, plain_values(output.parameters))
    if not (parameters := message.parameters):
        return request, delivery, False
    apply_parameters(request, values := plain_values(parameters))
    if None in values.values():
        name = next(name for name, value in values.items() if value is None)
        raise invalid(f"parameter {name!r:.80} must be given a value")
    return request, delivery, values.get("triton_enable_empty_final_response", False)


def decoding_cost(wire: Incoming, limits: Limits) -> int:
    """Raw numbers are at most copied. All else is read a value at a time."""
    inputs, raw, _ = split(wire, (_INPUTS, _RAW_INPUT_CONTENTS), _max_fields(limits))
    rest = len(wire) - sum(map(len, raw))
    return (
        len(wire) if rest > LARGE or b"BYTES" in b"".join(inputs) else rest + copy_cost(len(wire))
    )


def identify(wire: Incoming) -> list[str]:
    """The model, version and id that a refused request names, as far as it can be read."""
    return leading_texts(wire, _max_fields(Limits()))


def _max_fields(limits: Limits) -> int:
    """Well above the limits, so that a request just over one is told which."""
    return 4 * max(limits.max_tensor_count, MAX_PARAMETERS) + 4 * MAX_PARAMETERS


def _parse_apart(
    wire: Incoming, limits: Limits
) -> tuple[pb.ModelInferRequest, list[memoryview], list[list[memoryview]]]:
    """The message less its tensors' data; views of the raw contents, and of each input's typed."""
    numbers = _PARAMETERS, _INPUTS, _RAW_INPUT_CONTENTS
    parameters, inputs, raw, others = split(wire, numbers, _max_fields(limits))
    limits.check_count("inputs", inputs)
    check_size("the request's parameters take", parameters, _MAX_PARAMETER_BYTES)
    kept: list[Incoming] = [*others]
    typed = []
    for tensor in inputs:
        contents, rest = split(tensor, [_CONTENTS], MAX_PARAMETERS)
        kept += opening(_INPUTS, sum(map(len, rest))), *rest
        typed.append(contents)
    limit = _DESCRIPTION_BYTES_PER_TENSOR * max(limits.max_tensor_count, Limits().max_tensor_count)
    check_size("the request's names, id and shapes take", kept, limit)
    for parameter in parameters:
        kept += opening(_PARAMETERS, len(parameter)), parameter
    return parse(pb.ModelInferRequest, b"".join(kept)), raw, typed


def plain_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Unwraps a map of the protocol's one-of parameters. An unset one is None."""
    values = {}
    for name in parameters:
        parameter = parameters[name]
        choice = parameter.WhichOneof("parameter_choice")
        values[name] = choice and getattr(parameter, choice)
    return values


def _read_inputs(
    request: InferRequest,
    inputs: Sequence[pb.ModelInferRequest.InferInputTensor],
    raw_contents: Sequence[Incoming],
    typed_contents: list[list[memoryview]] | None,
    limits: Limits,
) -> Delivery | None:
    tensors, raw_count, raw_used = request.inputs, len(raw_contents), 0
    delivery, names = None, set()
    for tensor in inputs:
        name, datatype, dimensions = tensor.name, tensor.datatype, tensor.shape
        if name in names:
            raise invalid(f"input '{name}' is given twice")
        names.add(name)
        limits.check_rank(name, dimensions)
        shape = dimensions[:]
        place = place_of(name, plain_values(tensor.parameters)) if tensor.parameters else None
        pieces: Iterable[pb.InferTensorContents] = ()
        if typed_contents:
            pieces = contents_in_pieces(typed_contents[len(names) - 1])
        elif tensor.HasField("contents"):
            pieces = [tensor.contents]
        if pieces and (place or raw_count) and any(piece.ListFields() for piece in pieces):
            other = "shared memory" if place else "raw_input_contents"
            raise invalid(  # In Triton's words, which its example clients look for.
                f"contents field must not be specified when using {other} for '{name}' "
                f"for model '{request.model_name}'"
            )
        if place:
            delivery = delivery or Delivery()
            delivery.add_input(name, datatype, shape, place)
        elif not raw_count:
            tensors[name] = _from_contents(name, datatype, shape, pieces, request.nbytes)
        elif raw_used < raw_count:
            tensors[name] = from_raw(name, datatype, shape, raw_contents[raw_used])
            raw_used += 1
        else:
            raise invalid(f"input '{name}' has no entry in raw_input_contents")
    if raw_used < raw_count:
        raise invalid(f"raw_input_contents has {raw_count} entries for {raw_used} inputs")
    return delivery


def _from_contents(
    name: str,
    datatype: str,
    shape: Sequence[int],
    pieces: Iterable[pb.InferTensorContents],
    wire_size: int,
) -> Array:
    dtype, count = dtype_of(name, datatype), element_count(name, shape)
    expected = _CONTENTS_FIELDS.get(datatype, "raw_input_contents")
    # Each value takes a byte at least, so a larger shape is only a claim.
    array, found = np.empty(count if count <= wire_size else 0, dtype), 0
    for piece in pieces:
        for descriptor, values in piece.ListFields():
            if descriptor.name != expected:
                raise invalid(
                    f"input '{name}' is {datatype}, which goes in {expected}, not {descriptor.name}"
                )
            start, found = found, found + len(values)
            if found <= array.size:
                array[start:found] = _convert(name, datatype, piece, values)
    if found != count:
        raise invalid(
            f"input '{name}' has {found} values in {expected}, "
            f"but its shape {list(shape)} takes {count}"
        )
    return array.reshape(shape)


def _convert(
    name: str, datatype: str, piece: pb.InferTensorContents, values: Sequence[Any]
) -> Array:
    dtype, count = DTYPES[datatype], len(values)
    if dtype.kind == "f":
        # Packed floats are already in the raw layout, at the end of their message.
        piece.DiscardUnknownFields()
        return np.frombuffer(piece.SerializeToString()[-count * dtype.itemsize :], dtype)
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return np.fromiter(values, dtype, count)
    wide = np.fromiter(values, np.int64, count)
    if (outside := wide[wide != wide.astype(dtype)]).size:
        raise invalid(f"input '{name}' holds {outside[0]}, which is outside {datatype}'s range")
    return wide
