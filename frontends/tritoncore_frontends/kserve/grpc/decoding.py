"""Reads a ModelInferRequest from its wire bytes, on any thread."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tritoncore.errors import ServingError, invalid
from tritoncore.messages import InferRequest
from tritoncore.tensors import Array, dtype_of, element_count, from_raw
from tritoncore_frontends.common.delivery import Delivery, place_of
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.offload import copy_cost
from tritoncore_frontends.common.parameters import apply_parameters
from tritoncore_frontends.http2.calls import Incoming
from tritoncore_frontends.kserve.grpc import inference_pb2 as pb
from tritoncore_frontends.kserve.grpc.wire import parse, split_field

Decoded: TypeAlias = tuple[InferRequest, Delivery | None, bool]
"""The last says whether a decoupled model's bare final flag is wanted."""

# Protobuf would copy raw contents twice. From this size on, finding them by hand costs less.
_SLICE_FROM_BYTES = 32 << 10
_RAW_INPUT_CONTENTS = 7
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
    message, raw_contents = _parse_apart(wire)
    request = InferRequest(message.model_name, {}, message.model_version, message.id)
    request.nbytes = len(wire)
    limits.check_count("inputs", inputs := message.inputs)
    delivery = _read_inputs(request, inputs[:], raw_contents, limits)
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


def decoding_cost(wire: Incoming) -> int:
    """Raw numbers are at most copied. All else is read a value at a time."""
    split = split_field(wire, _RAW_INPUT_CONTENTS)
    return len(split[0]) + copy_cost(len(wire)) if split and b"BYTES" not in split[0] else len(wire)


def identify(wire: Incoming) -> pb.ModelInferRequest:
    """The model and id that a refused request names, as far as it can be read."""
    try:
        return _parse_apart(wire)[0]
    except ServingError:
        return pb.ModelInferRequest()


def _parse_apart(wire: Incoming) -> tuple[pb.ModelInferRequest, Sequence[Incoming]]:
    """The message, and its raw contents. A large message's are views of `wire`."""
    if len(wire) >= _SLICE_FROM_BYTES and (split := split_field(wire, _RAW_INPUT_CONTENTS)):
        return parse(pb.ModelInferRequest, split[0]), split[1]
    message = parse(pb.ModelInferRequest, wire)
    return message, message.raw_input_contents[:]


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
        if (place or raw_count) and tensor.HasField("contents") and tensor.contents.ListFields():
            other = "shared memory" if place else "raw_input_contents"
            raise invalid(f"input '{name}' cannot have 'contents' as well as {other}")
        if place:
            delivery = delivery or Delivery()
            delivery.add_input(name, datatype, shape, place)
        elif not raw_count:
            tensors[name] = _from_contents(name, datatype, shape, tensor.contents)
        elif raw_used < raw_count:
            tensors[name] = from_raw(name, datatype, shape, raw_contents[raw_used])
            raw_used += 1
        else:
            raise invalid(f"input '{name}' has no entry in raw_input_contents")
    if raw_used < raw_count:
        raise invalid(f"raw_input_contents has {raw_count} entries for {raw_used} inputs")
    return delivery


def _from_contents(
    name: str, datatype: str, shape: Sequence[int], contents: pb.InferTensorContents
) -> Array:
    dtype, count = dtype_of(name, datatype), element_count(name, shape)
    expected = _CONTENTS_FIELDS.get(datatype, "raw_input_contents")
    values = ()
    for descriptor, values in contents.ListFields():  # noqa: B007
        if descriptor.name != expected:
            raise invalid(
                f"input '{name}' is {datatype}, which goes in {expected}, not {descriptor.name}"
            )
    if len(values) != count:
        raise invalid(
            f"input '{name}' has {len(values)} values in {expected}, "
            f"but its shape {list(shape)} takes {count}"
        )
    if dtype.kind == "f" and count:
        # Packed floats are already in the raw layout, at the end of their message.
        contents.DiscardUnknownFields()
        raw = contents.SerializeToString()[-count * dtype.itemsize :]
        return from_raw(name, datatype, shape, raw)
    if dtype.kind in "iu" and dtype.itemsize < 4:
        wide = np.fromiter(values, np.int64, count)
        array: Array = wide.astype(dtype)
        if (outside := wide[wide != array]).size:
            raise invalid(f"input '{name}' holds {outside[0]}, which is outside {datatype}'s range")
    else:
        array = np.fromiter(values, dtype, count)
    return array.reshape(shape)
