"""Fuzz the gRPC request decoder: any bytes give a request or a client error, and nothing else.

Slicing a large message by hand must also agree with protobuf's reading of the same bytes.

python fuzz/grpc_request.py -max_total_time=60 [CORPUS_FOLDER]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import atheris

with atheris.instrument_imports(include=["tritoncore.tensors", "tritoncore_frontends"]):
    from tritoncore.errors import Code, ServingError
    from tritoncore.messages import InferResponse
    from tritoncore.tensors import to_raw
    from tritoncore_frontends.common.limits import Limits
    from tritoncore_frontends.http2.calls import status_of
    from tritoncore_frontends.kserve.grpc import decoding
    from tritoncore_frontends.kserve.grpc import inference_pb2 as pb
    from tritoncore_frontends.kserve.grpc.encoding import encode

REGION = {
    "shared_memory_region": {"string_param": "r"},
    "shared_memory_byte_size": {"int64_param": 4},
}
SEEDS = [
    {
        "model_name": "m",
        "id": "1",
        "inputs": [
            {"name": "a", "datatype": "FP32", "shape": [1, 2]},
            {"name": "b", "datatype": "BYTES", "shape": [1]},
        ],
        "raw_input_contents": [bytes(8), b"\2\0\0\0hi"],
        "outputs": [{"name": "y", "parameters": {"classification": {"int64_param": 2}}}],
    },
    {
        "inputs": [
            {"name": "a", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, -1]}},
            {"name": "b", "datatype": "FP64", "shape": [], "contents": {"fp64_contents": [0.5]}},
            {"name": "c", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b""]}},
        ],
        "parameters": {
            "sequence_id": {"uint64_param": 7},
            "sequence_start": {"bool_param": True},
            "triton_enable_empty_final_response": {"bool_param": True},
            "own": {"double_param": 1.5},
        },
    },
    {
        "inputs": [{"name": "a", "datatype": "BF16", "shape": [2], "parameters": REGION}],
        "outputs": [{"name": "y", "parameters": REGION}],
    },
]


def outcome(wire: bytes) -> object:
    try:
        request, delivery, wants_bare_flag = decoding.decode(wire, Limits())
    except ServingError as error:
        assert error.code is Code.INVALID_ARGUMENT
        decoding.identify(wire)
        return status_of(error)[0]
    echo = InferResponse(request.model_name, "1", request.id, request.inputs, request.parameters)
    pb.ModelStreamInferResponse.FromString(bytes(encode(echo, streamed=True)))
    tensors = [(name, x.dtype, x.shape, bytes(to_raw(x))) for name, x in request.inputs.items()]
    # Parameters are compared as text, because NaN differs from itself.
    parameters = sorted(map(repr, request.parameters.items()))
    wishes = delivery and vars(delivery), wants_bare_flag
    return replace(request, inputs={}, parameters={}), tensors, parameters, wishes


def try_one(wire: bytes) -> None:
    expected = outcome(wire)
    with patch.object(decoding, "_SLICE_FROM_BYTES", 0):
        assert outcome(wire) == expected


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for index, seed in enumerate(SEEDS):
            Path(folder, str(index)).write_bytes(pb.ModelInferRequest(**seed).SerializeToString())
        atheris.Setup([*sys.argv, folder], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
