import gzip
import json
import math
import random
import zlib

import msgspec
import numpy as np
import pytest

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferRequest
from tritoncore.tensors import DTYPES
from tritoncore_frontends.common.classification import classify
from tritoncore_frontends.common.compression import Inflation, compress
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.parameters import apply_parameters, header_pattern
from tritoncore_frontends.http.content_coding import choose_coding
from tritoncore_frontends.kserve.rest import decoding, generate
from tritoncore_frontends.kserve.rest.json_tensors import read_tensor, write_values
from tritoncore_frontends.kserve.rest.json_text import read_as

INPUT = {"name": "X", "datatype": "INT8", "shape": [1], "data": [1]}


def decode(document):
    return decoding.decode(json.dumps(document).encode(), 100, Limits(3, 4))


def read_object(text, depth):
    return read_as(dict, text, depth)


def decode_raw(body, inputs, batched):
    return decoding.decode_raw(body, {"inputs": inputs}, batched)


@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BYTES", "BOOL"}))
def test_every_bit_pattern_survives_json(datatype):
    dtype = DTYPES[datatype]
    array = np.frombuffer(random.Random(1).randbytes(4096 * dtype.itemsize), dtype)
    with np.errstate(invalid="ignore"):
        values = read_object(b'{"data":%b}' % write_values("X", array), 9)["data"]
        back = read_tensor("X", datatype, array.shape, values)
        same = back.view(f"u{dtype.itemsize}") == array.view(f"u{dtype.itemsize}")
        assert (same | (np.isnan(back) & np.isnan(array))).all()


def test_floats_are_written_as_triton_writes_them():
    array = np.array([np.nan, np.inf, -np.inf, 0.1], np.float32)
    assert write_values("X", array) == b"[NaN,Infinity,-Infinity,0.10000000149011612]"


@pytest.mark.parametrize(
    ("datatype", "value", "shown"),
    [
        ("INT8", 128, "128"),
        ("UINT8", -1, "-1"),
        ("UINT64", 2**64, "18446744073709551616"),
        ("INT32", 1.0, "1.0"),
        ("INT32", True, "true"),
        ("FP32", "1", "'1'"),
        ("FP32", None, "null"),
        ("FP32", 1e39, "1e+39"),
        ("FP16", 65520, "65520"),
        ("BF16", 3.4e38, "3.4e+38"),
        ("FP64", 10**400, "1000"),
        ("BOOL", 1, "1"),
        ("BYTES", {}, "an object"),
    ],
)
def test_value_that_does_not_fit_is_named(datatype, value, shown):
    good = {"BOOL": True, "BYTES": "a"}.get(datatype, 0)
    with pytest.raises(ServingError) as caught:
        read_tensor("X", datatype, [2], [good, value])
    assert f"element 1 of input 'X' is {shown}" in caught.value.message
    assert caught.value.code is Code.INVALID_ARGUMENT


def test_any_nesting_counts_in_order():
    array = read_tensor("X", "INT32", [2, 2], [[1], [[2], 3], [], 4])
    assert array.tolist() == [[1, 2], [3, 4]]


def nest(rng, values):
    if len(values) < 2 or rng.random() < 0.1:
        return values
    cut = rng.randrange(len(values))
    return [nest(rng, values[:cut]), *[[]] * rng.randrange(3), *nest(rng, values[cut:])]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("datatype", ["INT64", "FP64", "BOOL", "BYTES"])
def test_large_data_reads_the_same_in_pieces(datatype, seed):
    rng = random.Random(seed)
    make = {
        "INT64": lambda: rng.randrange(-(2**63), 2**63),
        "FP64": lambda: rng.uniform(-1, 1) * 10 ** rng.randrange(-30, 30),
        "BOOL": lambda: rng.random() < 0.5,
        "BYTES": lambda: "".join(rng.choices('a ",[]\\é', k=rng.randrange(6))),
    }[datatype]
    values = [make() for _ in range(20_000)]

    def read():
        text = json.dumps(nest(rng, values), indent=rng.choice([None, 0]))
        return read_tensor("X", datatype, [100, 200], msgspec.Raw(text.encode()))

    array = read()
    assert json.loads(write_values("X", array)) == values
    values[19_000] = None
    with pytest.raises(ServingError, match="element 19000 of input 'X' is null"):
        read()


def test_null_stands_for_what_is_left_out():
    nulls = {"id": None, "outputs": None, "parameters": {"priority": None}}
    request = decode({"inputs": [INPUT | {"parameters": None}]} | nulls)[0]
    assert (request.id, request.priority, request.inputs["X"].tolist()) == ("", 0, [1])
    entry = INPUT | {"data": None, "parameters": {"binary_data_size": 1}}
    assert decode({"inputs": [entry], "parameters": None})[2] == [("X", "INT8", [1], 1)]


@pytest.mark.parametrize(
    "change", [lambda text: text.encode("utf-16"), lambda text: text.encode() + b"\0"]
)
def test_infer_takes_json_as_other_tools_write_it(change):
    text = json.dumps({"inputs": [INPUT | {"datatype": "FP32", "data": [-math.inf]}], "id": "é"})
    request = decoding.decode(change(text), 9, Limits())[0]
    assert (request.id, request.inputs["X"].tolist()) == ("é", [-math.inf])


@pytest.mark.parametrize("text", [b'{"a":1,"a":2}', b'{"a":1,"parameters":{"a":2}}'])
def test_generate_refuses_a_field_with_two_values(text):
    with pytest.raises(ServingError, match="'a' is given twice"):
        generate.decode(text, 9, [])
    assert generate.decode(text.replace(b"2", b"1"), 9, []).parameters == {"a": 1}


def test_scalar_may_be_a_bare_value():
    scalar = decode({"inputs": [INPUT | {"shape": [], "data": 7}]})[0].inputs["X"]
    assert (scalar.shape, scalar.item()) == ((), 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_encodings(encoding):
    document = read_object('{"é": -Infinity}'.encode(encoding), 4)
    assert document == {"é": -math.inf}


@pytest.mark.parametrize("text", [b"{", b'{"a":"\xe9"}', rb'{"a":"\ud800","b":NaN}', b"{}{}"])
def test_bad_json(text):
    with pytest.raises(ServingError, match="not valid JSON"):
        read_object(text, 4)


def test_depth_counts_brackets_outside_strings():
    assert read_object(rb'{"a":[[["[[[[\"[[[[\\"]]]}', 4) == {"a": [[['[[[["[[[[\\']]]}
    for text in (rb'{"a\\":[[[[1]]]]}', b"[" * 100_000, '{"∀":[[[[]]]]}'.encode("utf-16")):
        with pytest.raises(ServingError, match="--http-max-json-depth"):
            read_object(text, 4)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({}, "missing required field `inputs`"),
        ({"inputs": [3]}, r"got `int` - at `\$.inputs\[0\]`"),
        ({"inputs": [INPUT], "id": 5}, r"got `int` - at `\$.id`"),
        ({"inputs": [INPUT, INPUT]}, "'X' appears twice"),
        ({"inputs": [INPUT] * 4}, "--max-tensor-count"),
        ({"inputs": [INPUT | {"shape": [1] * 5}]}, "--max-tensor-rank"),
        ({"inputs": [INPUT | {"shape": [-1]}]}, "-1 in its shape"),
        ({"inputs": [INPUT | {"shape": [2**40]}]}, "has 1 values"),
        ({"inputs": [INPUT | {"datatype": "int8"}]}, "unknown datatype"),
        ({"inputs": [INPUT | {"parameters": {"binary_data_size": 1}}]}, "exactly one of"),
        ({"inputs": [INPUT], "parameters": {"a": [1]}}, "'a' must be a string"),
        ({"inputs": [INPUT], "parameters": {"triton_a": 1}}, "reserved prefix"),
        ({"inputs": [INPUT], "parameters": {"timeout": -1}}, "'timeout' must be"),
        ({"inputs": [INPUT], "parameters": {"sequence_end": 1}}, "true or false"),
    ],
)
def test_bad_document(document, message):
    with pytest.raises(ServingError, match=message):
        decode(document)


def test_binary_data_is_accounted_for_to_the_byte():
    entry = {"name": "X", "datatype": "INT8", "shape": [2], "parameters": {"binary_data_size": 2}}
    for binary, message in ((b"a", "'X' declares 2 bytes"), (b"abc", "1 bytes that no input")):
        with pytest.raises(ServingError, match=message):
            request, _, inputs, _ = decode({"inputs": [entry]})
            decoding.attach_binary(request, inputs, binary)


def test_raw_request_fills_one_variable_dimension():
    spec = {"name": "X", "datatype": "INT16", "shape": [-1, -1, 2]}
    assert decode_raw(bytes(12), [spec], True)[0].inputs["X"].shape == (1, 3, 2)
    with pytest.raises(ServingError, match="more than one variable"):
        decode_raw(bytes(12), [spec], False)
    with pytest.raises(ServingError, match="has 13 bytes"):
        decode_raw(bytes(13), [spec], True)


@pytest.mark.parametrize(
    ("declared", "value", "shape"),
    [
        ([-1, 1], 5, (1, 1)),
        ([-1, -1, 2], [1, 2, 3, 4], (1, 2, 2)),
        ([-1, -1], [[1, 2], [3, 4]], (2, 2)),
        ([-1], [], (0,)),
    ],
)
def test_generate_shapes(declared, value, shape):
    specs = [{"name": "X", "datatype": "INT32", "shape": declared}]
    request = generate.decode(json.dumps({"parameters": {"X": value}}).encode(), 9, specs)
    assert (request.inputs["X"].shape, request.parameters) == (shape, {})


def test_reserved_parameters_become_fields():
    request = InferRequest("m", {})
    reserved = {"sequence_id": "s", "sequence_start": True, "priority": 2, "timeout": 9}
    apply_parameters(request, {**reserved, "binary_data_output": True, "own": 0.5})
    assert (request.sequence_id, request.sequence_start, request.priority) == ("s", True, 2)
    assert (request.timeout_us, request.parameters) == (9, {"own": 0.5})


def test_header_pattern_ignores_case_unless_told():
    assert header_pattern("^X-").search("x-a")
    assert not header_pattern("(?-i)^X-").search("x-a")


def test_classification():
    scores = np.array([[0.5, np.nan, 2], [1, 1, 0]], np.float32)
    assert classify("X", scores, 2, ["a", ""], True).tolist() == [
        [b"2.000000:2", b"0.500000:0:a"],
        [b"1.000000:0:a", b"1.000000:1"],
    ]
    extremes = np.array([[-128], [127]], np.int8)
    assert classify("X", extremes, 9, [], False).tolist() == [b"127:1", b"-128:0"]


@pytest.mark.parametrize("size", [0, 1, 600, 3 << 20])
def test_compression_round_trip(size):
    data = bytes(size) + b"end"
    assert gzip.decompress(b"".join(compress([data[:1], data[1:]], b"gzip"))) == data
    assert zlib.decompress(b"".join(compress([data], b"deflate"))) == data
    inflation = Inflation(gzip.compress(data) * 2, "it")
    while not inflation.step(1 << 20):
        pass
    assert inflation.output == data * 2
    with pytest.raises(ServingError, match="cut short"):
        Inflation(zlib.compress(data)[:-1], "it").step(1 << 30)


@pytest.mark.parametrize(
    ("offer", "choice"),
    [
        (b"gzip, deflate, br", b"gzip"),
        (b"gzip;q=0.5, Deflate", b"deflate"),
        (b"gzip;q=0", None),
        (b"identity, gzip;q=0.1", None),
        (b"br, gzip;q=x", None),
    ],
)
def test_choice_of_encoding(offer, choice):
    assert choose_coding(offer, [bytes(5000)]) == choice
