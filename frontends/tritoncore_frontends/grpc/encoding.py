"""Writes inference responses as wire bytes.

All that surrounds a tensor is serialised once and cached, so a response is a single join of
cached pieces and tensor data. A large one is not even joined.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from numpy import ndarray

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferResponse
from tritoncore.tensors import DATATYPES, DType, Tensor, on_host, to_raw
from tritoncore_frontends.grpc import inference_pb2 as pb
from tritoncore_frontends.grpc.calls import Outgoing, Scattered
from tritoncore_frontends.grpc.wire import field_prefix

Values: TypeAlias = Mapping[str, bool | int | float | str]

_ID, _RAW_OUTPUT_CONTENTS = 3, 6
_INFER_RESPONSE = 2
_SCATTER_FROM_BYTES = 32 << 10
_MAX_MESSAGE_BYTES = 2**31 - 1024


def encode_response(
    response: InferResponse, placed: Mapping[str, Values] | None = None, streamed: bool = False
) -> Outgoing:
    """A ModelInferResponse, or a ModelStreamInferResponse flagged as its request's last or not.

    `placed` has the parameters of the outputs in shared memory.
    """
    final = response.final if streamed else None
    opening = _opening(response.model_name, response.model_version, final)
    parts: list[bytes | memoryview] = [opening]
    size = len(opening)
    if response.id:
        text = response.id.encode()
        fields = field_prefix(_ID, len(text)) + text
        parts.append(fields)
        size += len(fields)
    for name, tensor in response.outputs.items():
        raw: bytes | memoryview = b""
        if placed and name in placed:
            fields = _placed_output_fields(name, tensor, placed[name])
        else:
            raw = to_raw(tensor if type(tensor) is ndarray else on_host(tensor))
            fields = _output_fields(name, tensor.dtype, tensor.shape, len(raw))
        parts += fields, raw
        size += len(fields) + len(raw)
    if response.parameters:
        # Of two entries with one name the later counts, and that must be our final flag.
        fields = _parameter_fields(response.parameters)
        parts.insert(0, fields)
        size += len(fields)
    if streamed:
        fields = field_prefix(_INFER_RESPONSE, size)
        parts.insert(0, fields)
        size += len(fields)
    if size < _SCATTER_FROM_BYTES:
        return b"".join(parts)
    if size > _MAX_MESSAGE_BYTES:
        raise ServingError(
            f"the response takes {size} bytes, and a gRPC message holds under 2 GiB; "
            "ask for fewer outputs, or place them in shared memory",
            Code.TOO_LARGE,
        )
    return Scattered(parts, size)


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
def _output_fields(name: str, dtype: DType, shape: tuple[int, ...], size: int) -> bytes:
    """The output's description, then the prefix of its `size` bytes of raw contents."""
    message = pb.ModelInferResponse()
    message.outputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    return message.SerializeToString() + field_prefix(_RAW_OUTPUT_CONTENTS, size)


def _placed_output_fields(name: str, tensor: Tensor, parameters: Values) -> bytes:
    message = pb.ModelInferResponse(raw_output_contents=[b""])
    output = message.outputs.add(name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape)
    _set_parameters(output.parameters, parameters)
    return message.SerializeToString()


def _parameter_fields(parameters: Values) -> bytes:
    message = pb.ModelInferResponse()
    _set_parameters(message.parameters, parameters)
    return message.SerializeToString()


def _set_parameters(target: Mapping[str, pb.InferParameter], parameters: Values) -> None:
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
