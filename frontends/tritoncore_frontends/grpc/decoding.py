"""Reads a ModelInferRequest from its wire bytes.

Reading fields through protobuf is most of what a small request costs, and a client's requests
seldom differ in more than their id and data. So the rest of a request is checked once, and the
result is remembered under its exact bytes. A request that even has the length of an earlier one
is compared with that one directly, without protobuf.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise, starmap
from operator import itemgetter
from struct import Struct
from typing import Any, TypeAlias

import numpy as np

from tritoncore.api import SharedMemory, Span
from tritoncore.errors import ServingError, invalid
from tritoncore.messages import InferRequest
from tritoncore.tensors import (
    DATATYPES,
    Array,
    DType,
    Tensor,
    dtype_of,
    element_count,
    from_raw,
    view_raw,
)
from tritoncore_frontends.common.classification import class_count
from tritoncore_frontends.common.delivery import place_of
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.parameters import apply_parameters
from tritoncore_frontends.grpc import inference_pb2 as pb
from tritoncore_frontends.grpc.calls import Incoming, parse
from tritoncore_frontends.grpc.wire import locate_fields, split_field

Raw: TypeAlias = bytes | memoryview

# Protobuf would copy raw contents twice. From this size on, finding them by hand costs less.
_SLICE_FROM_BYTES = 32 << 10
_ID, _RAW_INPUT_CONTENTS = 3, 7
_MAX_LAYOUTS = 1024
_MAX_LAYOUT_BYTES = 2048
_MAX_STENCILS_OF_A_LENGTH = 4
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


@dataclass(slots=True)
class Delivery:
    """What a request asks of its responses beyond plain tensors. Requests may share one."""

    classes: dict[str, int] = field(default_factory=dict)
    spans: dict[str, Span] = field(default_factory=dict)
    empty_final: bool = False


@dataclass(frozen=True, slots=True)
class _Layout:
    """A valid request with raw contents, less its id and data."""

    template: InferRequest
    delivery: Delivery | None
    inputs: Sequence[tuple[str, str, tuple[int, ...], DType, int]]
    """Name, datatype, shape, dtype and size in bytes; the last is -1 for BYTES."""
    is_sized: bool
    """Whether it has no BYTES, so that its requests are likely to be of one length."""

    def fill(self, request_id: str, raw_contents: Sequence[Raw], nbytes: int) -> InferRequest:
        tensors: dict[str, Tensor] = {}
        for (name, datatype, shape, dtype, size), raw in zip(
            self.inputs, raw_contents, strict=True
        ):
            if len(raw) != size:
                tensors[name] = from_raw(name, datatype, shape, raw)
            else:
                tensors[name] = view_raw(shape, dtype, raw)
        like = self.template
        return InferRequest(
            like.model_name,
            tensors,
            like.model_version,
            request_id,
            like.outputs,
            like.parameters.copy(),
            like.priority,
            like.timeout_us,
            like.sequence_id,
            like.sequence_start,
            like.sequence_end,
            nbytes=nbytes,
        )


@dataclass(frozen=True, slots=True)
class _Stencil:
    """A layout at one length. It cuts a message into: fixed bytes, id, fixed bytes, data, ..."""

    cut: Callable[[Incoming], tuple[Raw, ...]]
    fixed: tuple[bytes, ...]
    layout: _Layout

    @classmethod
    def of(cls, wire: Incoming, layout: _Layout) -> "_Stencil | None":
        """None unless the message has its fields in the usual order."""
        fields = locate_fields(wire) or []
        ids = [(body, end) for number, _, body, end in fields if number == _ID] or [(0, 0)]
        data = [(body, end) for number, _, body, end in fields if number == _RAW_INPUT_CONTENTS]
        if len(ids) > 1 or not data or ids[0] > data[0]:
            return None
        edges = [0, *chain(*ids, *data), len(wire)]
        cut: Callable[[Incoming], tuple[Raw, ...]]
        if len(wire) < _SLICE_FROM_BYTES:
            cut = Struct("".join(f"{end - start}s" for start, end in pairwise(edges))).unpack
        else:
            cut = partial(_views, itemgetter(*starmap(slice, pairwise(edges))))
        fixed = cut(wire)[::2]
        if sum(map(len, fixed)) > 2 * _MAX_LAYOUT_BYTES:
            return None
        return cls(cut, tuple(map(bytes, fixed)), layout)


def _views(slices: Callable[[memoryview], tuple[Raw, ...]], wire: Incoming) -> tuple[Raw, ...]:
    return slices(memoryview(wire))


def identify(wire: Incoming) -> pb.ModelInferRequest:
    """The model and id that a refused request names, as far as it can be read."""
    try:
        return _parse_apart(wire)[0]
    except ServingError:
        return pb.ModelInferRequest()


def _parse_apart(wire: Incoming) -> tuple[pb.ModelInferRequest, Sequence[Raw]]:
    """The message without its raw contents, and those. A large message's are views of `wire`."""
    if len(wire) >= _SLICE_FROM_BYTES and (split := split_field(wire, _RAW_INPUT_CONTENTS)):
        return parse(pb.ModelInferRequest, split[0]), split[1]
    message = parse(pb.ModelInferRequest, wire)
    raw_contents = message.raw_input_contents[:]
    message.ClearField("raw_input_contents")
    return message, raw_contents


def plain_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Unwraps a map of the protocol's one-of parameters. An unset one is None."""
    values = {}
    for name in parameters:
        parameter = parameters[name]
        choice = parameter.WhichOneof("parameter_choice")
        values[name] = choice and getattr(parameter, choice)
    return values


class RequestDecoder:
    def __init__(self, limits: Limits, shared_memory: SharedMemory) -> None:
        self._limits = limits
        self._shared_memory = shared_memory
        self._layouts: dict[bytes, _Layout] = {}
        self._stencils: dict[int, list[_Stencil]] = {}

    def decode(self, wire: Incoming) -> tuple[InferRequest, Delivery | None]:
        for stencil in self._stencils.get(len(wire), ()):
            pieces = stencil.cut(wire)
            # Any other id is left to protobuf, which checks its UTF-8.
            if pieces[::2] == stencil.fixed and (text := bytes(pieces[1])).isascii():
                request = stencil.layout.fill(text.decode(), pieces[3::2], len(wire))
                return request, stencil.layout.delivery

        message, raw_contents = _parse_apart(wire)
        request_id, message.id = message.id, ""
        key = message.SerializeToString() if raw_contents else b""
        layout = self._layouts.get(key)
        if layout and len(layout.inputs) == len(raw_contents):
            request = layout.fill(request_id, raw_contents, len(wire))
            if layout.is_sized and request_id.isascii():
                self._add_stencil(wire, layout)
            return request, layout.delivery

        request = InferRequest(message.model_name, {}, message.model_version, request_id)
        request.nbytes = len(wire)
        delivery = self._read(request, message, raw_contents)
        # Regions come and go, so a request that names one is always read afresh.
        uses_regions = len(request.inputs) > len(raw_contents) or (delivery and delivery.spans)
        if 0 < len(key) <= _MAX_LAYOUT_BYTES and not uses_regions:
            self._remember(key, request, delivery)
        return request, delivery

    def _remember(self, key: bytes, request: InferRequest, delivery: Delivery | None) -> None:
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
            self._stencils.clear()
        template = replace(request, id="", inputs={}, parameters=request.parameters.copy())
        inputs = [
            (name, DATATYPES[x.dtype], x.shape, x.dtype, -1 if x.dtype.hasobject else x.nbytes)
            for name, x in request.inputs.items()
        ]
        self._layouts[key] = _Layout(template, delivery, inputs, all(x[-1] >= 0 for x in inputs))

    def _add_stencil(self, wire: Incoming, layout: _Layout) -> None:
        if len(self._stencils) >= _MAX_LAYOUTS:
            self._stencils.clear()
        stencils = self._stencils.setdefault(len(wire), [])
        if len(stencils) < _MAX_STENCILS_OF_A_LENGTH and (stencil := _Stencil.of(wire, layout)):
            stencils.append(stencil)

    def _read(
        self, request: InferRequest, message: pb.ModelInferRequest, raw_contents: Sequence[Raw]
    ) -> Delivery | None:
        self._read_inputs(request, message.inputs, raw_contents)
        delivery = self._read_outputs(request, message.outputs)
        if message.parameters:
            parameters = plain_values(message.parameters)
            apply_parameters(request, parameters)
            if parameters.get("triton_enable_empty_final_response"):
                delivery = delivery or Delivery()
                delivery.empty_final = True
        return delivery

    def _read_inputs(
        self,
        request: InferRequest,
        inputs: Sequence[pb.ModelInferRequest.InferInputTensor],
        raw_contents: Sequence[Raw],
    ) -> None:
        self._limits.check_count("inputs", inputs)
        tensors, raw_count, raw_used = request.inputs, len(raw_contents), 0
        for tensor in inputs:
            name, datatype, dimensions = tensor.name, tensor.datatype, tensor.shape
            if name in tensors:
                raise invalid(f"input '{name}' is given twice")
            self._limits.check_rank(name, dimensions)
            shape = dimensions[:]
            span = self._span(name, tensor.parameters) if tensor.parameters else None
            if (span or raw_count) and tensor.HasField("contents") and tensor.contents.ListFields():
                other = "shared memory" if span else "raw_input_contents"
                raise invalid(f"input '{name}' cannot have 'contents' as well as {other}")
            if span:
                tensors[name] = span.read(name, datatype, shape)
                request.nbytes += span.byte_size
            elif not raw_count:
                tensors[name] = _from_contents(name, datatype, shape, tensor.contents)
            elif raw_used < raw_count:
                tensors[name] = from_raw(name, datatype, shape, raw_contents[raw_used])
                raw_used += 1
            else:
                raise invalid(f"input '{name}' has no entry in raw_input_contents")
        if raw_used < raw_count:
            raise invalid(f"raw_input_contents has {raw_count} entries for {raw_used} inputs")

    def _read_outputs(
        self,
        request: InferRequest,
        outputs: Sequence[pb.ModelInferRequest.InferRequestedOutputTensor],
    ) -> Delivery | None:
        self._limits.check_count("outputs", outputs)
        request.outputs = tuple(output.name for output in outputs)
        delivery = None
        for name, output in zip(request.outputs, outputs, strict=True):
            if output.parameters:
                delivery = delivery or Delivery()
                parameters = plain_values(output.parameters)
                if count := class_count(name, parameters):
                    delivery.classes[name] = count
                if span := self._span(name, output.parameters):
                    delivery.spans[name] = span
                    request.device_outputs |= span.on_device
        return delivery

    def _span(self, name: str, parameters: Mapping[str, Any]) -> Span | None:
        place = place_of(name, plain_values(parameters))
        return place and self._shared_memory.span(name, *place)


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
