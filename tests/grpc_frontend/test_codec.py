"""The hand-written parts of decoding and encoding, against protobuf itself."""

import random

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.grpc_frontend.served import outputs_of, request, unwrap
from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferRequest, InferResponse
from tritoncore.tensors import DTYPES
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.http2.calls import status_of
from tritoncore_frontends.kserve.grpc import decoding, wire
from tritoncore_frontends.kserve.grpc.encoding import encode


def decode(message):
    return decoding.decode(message.SerializeToString(), Limits(4, 3))[0]


def random_array(rng):
    dtype = rng.choice(list(DTYPES.values()))
    shape = [rng.choice([0, 1, 2, 3, 31]) for _ in range(rng.randrange(4))]
    if len(shape) == 1:
        shape[0] *= 200
    array = np.empty(shape, dtype)
    if dtype.hasobject:
        array.flat = [rng.randbytes(rng.randrange(3)) for _ in range(array.size)]
    else:
        array.flat = np.frombuffer(rng.randbytes(array.size), np.uint8) % 100
    return array.T if rng.random() < 0.3 else array


def as_lists(tensors):
    return {name: array.tolist() for name, array in tensors.items()}


@pytest.mark.parametrize("seed", range(30))
def test_random_tensors_survive_both_directions(seed):
    rng = random.Random(seed)
    tensors = {f"t{n}é": random_array(rng) for n in range(rng.randrange(1, 5))}
    for id in ("", "é!", "long" * 50 * (seed % 3)):
        decoded = decode(request("m", id, tensors))
        assert (decoded.id, as_lists(decoded.inputs)) == (id, as_lists(tensors))
        assert all(array.flags.aligned for array in decoded.inputs.values())

    parameters = {"b": True, "i": -3, "u": 2**63, "f": 0.5, "s": "é"}
    response = InferResponse("m", "2", id, tensors, parameters, final=bool(seed % 2))
    plain = service_pb2.ModelInferResponse.FromString(bytes(encode(response)))
    streamed = service_pb2.ModelStreamInferResponse.FromString(
        bytes(encode(response, streamed=True))
    )
    assert (plain.model_name, plain.model_version, plain.id) == ("m", "2", id)
    assert (outputs_of(plain), unwrap(plain.parameters)) == (as_lists(tensors), parameters)
    plain.parameters["triton_final_response"].bool_param = response.final
    assert streamed.infer_response == plain


def typed(**tensors):
    inputs = [
        {
            "name": name,
            "datatype": datatype,
            "shape": [len(values)],
            "contents": {decoding._CONTENTS_FIELDS[datatype]: values},
        }
        for name, (datatype, values) in tensors.items()
    ]
    return service_pb2.ModelInferRequest(model_name="m", inputs=inputs)


@pytest.mark.parametrize(
    "sound",
    [
        request("m", "id", {"a": np.arange(40), "b": np.arange(2)}, x=1),
        typed(a=("INT64", [-1, 300, 5] * 4), b=("FP64", [0.5] * 5), c=("BYTES", [b"abc"] * 9)),
    ],
)
def test_splitting_a_damaged_message_never_changes_its_meaning(sound, monkeypatch):
    def outcome(data, slice_from):
        monkeypatch.setattr(decoding, "_SLICE_FROM_BYTES", slice_from)
        try:
            return repr(decoding.decode(data, Limits())[0])
        except ServingError as error:
            return error.code

    monkeypatch.setattr(wire, "_PIECE_BYTES", 16)
    rng, sound, accepted = random.Random(0), sound.SerializeToString(), 0
    for _ in range(1500):
        data = bytearray(sound[: rng.choice([len(sound), rng.randrange(1, len(sound))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        whole = outcome(bytes(data), 1 << 20)
        assert outcome(bytes(data), 0) == whole
        accepted += isinstance(whole, str)
    assert accepted > 200


@pytest.mark.parametrize(
    ("datatype", "values"),
    [
        ("INT64", [-1, 300, 5, 2**40] * 20_000),
        ("INT8", [-128, 127, 0] * 20_000),
        ("FP32", [0.5, -2.0, 3.0] * 20_000),
        ("BYTES", [b"", b"ab\0"] * 30_000 + [b"x" * 100_000]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_library_gets_large_contents_in_small_pieces(datatype, values, monkeypatch):
    sizes, parse = [], wire.parse
    monkeypatch.setattr(wire, "parse", lambda *given: sizes.append(len(given[1])) or parse(*given))
    message = typed(x=(datatype, values))
    assert decode(message).inputs["x"].tolist() == values
    assert max(sizes) < 170_000 < message.ByteSize()


@pytest.mark.parametrize(
    ("fields", "naming"),
    [
        ({"inputs": [{}] * 20_000}, "far too many"),
        ({"id": "x" * (1 << 20)}, "names, id and shapes take"),
        ({"inputs": [{"shape": [1] * (1 << 20)}]}, "names, id and shapes take"),
        ({"parameters": {"p": {"string_param": "x" * (16 << 20)}}}, "parameters take"),
    ],
)
def test_large_message_must_be_large_for_its_tensors(fields, naming):
    message = service_pb2.ModelInferRequest(model_name="m", **fields)
    with pytest.raises(ServingError, match=naming):
        decode(message)
    assert decoding.identify(message.SerializeToString()) == ["m", "", ""]


def test_large_output_is_not_copied():
    array = np.ones(100_000, np.uint8)
    message = encode(InferResponse("m", "1", "", {"OUT": array}), streamed=True)
    assert np.shares_memory(message.pieces[-1], array)
    assert len(message) == len(bytes(message))


def test_large_input_is_a_view_of_the_message():
    data = request("m", inputs={"IN": np.ones(100_000, np.uint8)}).SerializeToString()
    decoded, *_ = decoding.decode(data, Limits())
    assert np.shares_memory(decoded.inputs["IN"], np.frombuffer(data, np.uint8))


def test_every_field_is_read():
    reserved = {"priority": 2, "timeout": 9, "sequence_start": True, "sequence_end": True}
    message = request("m", "a", outputs=[{"name": "OUT"}], sequence_id="s", own=1, **reserved)
    message.model_version = "3"
    decoded = decode(message)
    assert decoded.inputs.pop("IN").tolist() == [1, 2]
    assert decoded == InferRequest(
        "m", {}, "3", "a", ["OUT"], {"own": 1}, 2, 9, "s", True, True, nbytes=message.ByteSize()
    )


@pytest.mark.parametrize(
    ("raw", "naming"), [([bytes(7)], "takes 8"), ([bytes(8)] * 2, "2 entries for 1 inputs")]
)
def test_raw_contents_must_fit_the_inputs(raw, naming):
    message = request("m")
    message.raw_input_contents[:] = raw
    with pytest.raises(ServingError, match=naming):
        decode(message)


def tensor(datatype="INT8", shape=(1,), name="x", **contents):
    return {"name": name, "datatype": datatype, "shape": shape, "contents": contents}


@pytest.mark.parametrize(
    ("fields", "naming"),
    [
        ({"inputs": [tensor(int_contents=[128])]}, "128, which is outside INT8"),
        ({"inputs": [tensor("UINT16", uint_contents=[65536])]}, "outside UINT16"),
        ({"inputs": [tensor(fp32_contents=[1])]}, "goes in int_contents, not fp32_contents"),
        ({"inputs": [tensor("FP16", fp32_contents=[1])]}, "goes in raw_input_contents"),
        ({"inputs": [tensor(int_contents=[1, 2])]}, "2 values"),
        ({"inputs": [tensor(shape=[2**40])]}, "0 values"),
        ({"inputs": [tensor(shape=[2**40, 2**40])]}, "overflows"),
        ({"inputs": [tensor(shape=[-1])]}, "-1 in its shape"),
        ({"inputs": [tensor(shape=[1] * 4)]}, "--max-tensor-rank"),
        ({"inputs": [tensor("FP8")]}, "unknown datatype"),
        ({"inputs": [tensor(int_contents=[1])] * 2}, "given twice"),
        ({"inputs": [tensor()] * 5}, "--max-tensor-count"),
        ({"outputs": [{"name": "y"}] * 5}, "--max-tensor-count"),
        (
            {"inputs": [tensor(int_contents=[1])], "raw_input_contents": [b"1"]},
            "^contents field must not be specified when using raw_input_contents for 'x' for model",
        ),
        ({"inputs": [tensor(), tensor(name="y")], "raw_input_contents": [b"1"]}, "'y' has no"),
        ({"parameters": {"unset": {}}}, "'unset' must be"),
        ({"parameters": {"priority": {"int64_param": -1}}}, "'priority' must be"),
    ],
)
def test_mistakes_are_named(fields, naming):
    with pytest.raises(ServingError, match=naming) as caught:
        decode(service_pb2.ModelInferRequest(**fields))
    assert caught.value.code is Code.INVALID_ARGUMENT


def test_every_error_code_has_a_status():
    assert len({status_of(ServingError("", code))[0] for code in Code}) == len(Code)
