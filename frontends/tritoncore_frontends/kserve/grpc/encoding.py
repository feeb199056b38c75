"""Writes inference responses as wire bytes, on any thread.

What a model fixes is serialised once, so a response is a single join of those pieces, a few sizes
and tensor data. A large one is not even joined.
"""

from collections.abc import Mapping
from functools import lru_cache

from numpy import ndarray

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferResponse, Parameters
from tritoncore.tensors import DATATYPES, DType, on_host, to_raw
from tritoncore_frontends.common.offload import BLOCKING, copy_cost, strings_cost
from tritoncore_frontends.http2.calls import Outgoing, Scattered
from tritoncore_frontends.http2.frames import varint
from tritoncore_frontends.kserve.grpc import inference_pb2 as pb

# The tags of the fields that are written by hand.
_ID, _OUTPUT, _RAW_OUTPUT_CONTENTS, _SHAPE, _INFER_RESPONSE = (
    bytes([number << 3 | 2]) for number in (3, 5, 6, 3, 2)
)
_SCATTER_FROM_BYTES = 32 << 10
_MAX_MESSAGE_BYTES = 2**31 - 1024


def encode(
    response: InferResponse, placed: Mapping[str, Parameters] | None = None, streamed: bool = False
) -> Outgoing:
    """A ModelInferResponse, or a ModelStreamInferResponse flagged as its request's last or not.

    `placed` has the parameters of the outputs in shared memory.
    """
    final = response.final if streamed else None
    fields = _opening(response.model_name, response.model_version, final)
    if response.parameters:
        # Of two entries with one name the later counts, and that must be our final flag.
        fields = _parameter_fields(pb.ModelInferResponse(), response.parameters) + fields
    if response.id:
        text = response.id.encode()
        fields += _ID + varint(len(text)) + text
    parts: list[bytes | memoryview] = [fields]
    size = len(fields)
    for name, tensor in response.outputs.items():
        shape = b"".join(map(varint, tensor.shape))
        output = _name_and_datatype(name, tensor.dtype) + _SHAPE + varint(len(shape)) + shape
        raw: bytes | memoryview = b""
        if placed and name in placed:
            output += _parameter_fields(pb.ModelInferResponse.InferOutputTensor(), placed[name])
        else:
            raw = to_raw(tensor if type(tensor) is ndarray else on_host(tensor))
        fields = _OUTPUT + varint(len(output)) + output + _RAW_OUTPUT_CONTENTS + varint(len(raw))
        parts += fields, raw
        size += len(fields) + len(raw)
    if streamed:
        parts.insert(0, _INFER_RESPONSE + varint(size))
        size += len(parts[0])
    if size < _SCATTER_FROM_BYTES:
        return b"".join(parts)
    if size > _MAX_MESSAGE_BYTES:
        raise ServingError(
            f"the response takes {size} bytes, and a gRPC message holds under 2 GiB; "
            "ask for fewer outputs, or place them in shared memory",
            Code.TOO_LARGE,
        )
    return Scattered(parts, size)


def encoding_cost(response: InferResponse, placed: Mapping[str, Parameters] | None) -> int:
    cost = 0
    for name, tensor in response.outputs.items():
        if placed and name in placed:
            continue
        if not isinstance(tensor, ndarray):
            return BLOCKING
        if tensor.dtype.hasobject:
            cost += strings_cost(tensor)
        elif tensor.nbytes > _SCATTER_FROM_BYTES and not tensor.flags.c_contiguous:
            cost += copy_cost(tensor.nbytes)
    return cost


def encode_stream_error(response: InferResponse, error: ServingError) -> bytes:
    """The error, with enough of `response` to tell which request it belongs to."""
    # An empty text would read as success.
    text = (error.message or error.code.name).encode(errors="backslashreplace")
    message = pb.ModelStreamInferResponse(error_message=text.decode())
    about = message.infer_response
    about.model_name, about.model_version = response.model_name, response.model_version
    about.id = response.id
    about.parameters["triton_final_response"].bool_param = response.final
    return message.SerializeToString()


@lru_cache(4096)
def _opening(name: str, version: str, final: bool | None) -> bytes:
    message = pb.ModelInferResponse(model_name=name, model_version=version)
    if final is not None:
        message.parameters["triton_final_response"].bool_param = final
    return message.SerializeToString()


@lru_cache(4096)
def _name_and_datatype(name: str, dtype: DType) -> bytes:
    output = pb.ModelInferResponse.InferOutputTensor(name=name, datatype=DATATYPES[dtype])
    return output.SerializeToString()


def _parameter_fields(
    message: pb.ModelInferResponse | pb.ModelInferResponse.InferOutputTensor, parameters: Parameters
) -> bytes:
    target = message.parameters
    for name, value in parameters.items():
        if isinstance(value, bool):
            target[name].bool_param = value
        elif isinstance(value, str):
            target[name].string_param = value
        elif isinstance(value, float):
            target[name].double_param = value
        elif value < 2**63:
            target[name].int64_param = value
        else:
            target[name].uint64_param = value
    return message.SerializeToString()
