import numpy as np
import pytest

from tests.scheduling.rig import echo, row
from tests.support.repository import gives, takes
from tritoncore import Code, ServingError
from tritoncore.tensors import DTYPES, from_raw, to_raw

PAIR = takes("IN", "INT32", [2]), takes("B", "INT32", [2]), gives("OUT", "INT32", [2])


def test_refusals_name_the_input_and_what_was_expected_and_are_counted(rig):
    rig.model("m", max_batch=2, tensors=PAIR)
    rig.start()
    good = row(1, 2)
    cases = [
        ({"IN": good, "C": good}, "no input 'C'; its inputs are 'IN', 'B'"),
        ({"IN": good}, "needs the input 'B'"),
        ({"IN": good, "B": good.astype("f4")}, "'B' is FP32, but model 'm' expects INT32"),
        ({"IN": good, "B": good[0]}, "batch axis seems to be missing: send [1, 2]"),
        (
            {"IN": good, "B": np.array(1, "i4")},
            "'B' has the shape [], but model 'm' expects [-1, 2]",
        ),
        ({"IN": good, "B": good.repeat(2, 0)}, "'B' has batch size 2, but input 'IN' has 1"),
        (dict.fromkeys(["IN", "B"], good.repeat(3, 0)), "at most 2 (max_batch_size"),
    ]
    for inputs, words in cases:
        rig.server.infer("m", {"IN": good, "B": good})
        with pytest.raises(ServingError) as caught:
            rig.server.infer("m", inputs)
        assert words in caught.value.message
        assert caught.value.code is Code.INVALID_ARGUMENT
    assert rig.metric("nv_inference_request_failure", "m") == len(cases)


def test_reshape_applies_both_ways(rig):
    seen = []
    tensors = (
        takes("IN", "INT32", [-1, 4], "reshape { shape: [-1, 2, 2] }"),
        gives("OUT", "INT32", [-1, 4], "reshape { shape: [-1, 2, 2] }"),
    )
    rig.model("m", tensors=tensors, run=lambda r: (seen.append(r[0].inputs["IN"].shape), echo(r)))
    rig.start()
    for _ in range(2):
        outputs = rig.server.infer("m", {"IN": np.ones((1, 3, 4), "i4")}).outputs
        assert (seen.pop(), outputs["OUT"].shape) == ((1, 3, 2, 2), (1, 3, 4))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda requests: None, "gave no response"),
        (lambda requests: 1 / 0, "ZeroDivisionError"),
        (lambda requests: requests[0].respond({"OUT": [1]}), "must be a NumPy array"),
        (lambda requests: requests[0].respond({"OUT": np.array(["a"])}), "must be a NumPy array"),
        (lambda requests: requests[0].respond({"OUT": np.array([1], object)}), "array of bytes"),
        (lambda requests: requests[0].send({"OUT": row(1)}), "not decoupled"),
    ],
)
def test_a_faulty_backend_fails_the_request(rig, run, words):
    rig.model("m", run=run)
    rig.start()
    assert words in rig.send("m", 1).error().message


def test_bytes_held_are_limited_and_given_back(rig):
    rig.model("m")
    rig.start(max_held_bytes=100)
    first = rig.occupy("m", nbytes=60)
    for nbytes, code in ((60, Code.UNAVAILABLE), (101, Code.TOO_LARGE)):
        with pytest.raises(ServingError, match="--max-held-bytes") as caught:
            rig.send("m", 1, nbytes=nbytes)
        assert caught.value.code is code
    rig.open_all()
    assert first.values() == [0]
    assert rig.send("m", 1, nbytes=100).values() == [1]


@pytest.mark.parametrize("datatype", DTYPES)
def test_raw_layout_round_trips_at_any_alignment(datatype):
    chance = np.random.default_rng(7)
    for shape in [(), (0, 3), (5,), (2, 3, 4), (9000, 2)]:
        numbers = chance.integers(0, 2 if datatype == "BOOL" else 9, shape)
        if datatype == "BYTES":
            array = np.array([bytes(n) for n in numbers.flat], object).reshape(shape)
        else:
            array = numbers.astype(DTYPES[datatype])
        for source in (array, array.T):
            raw = memoryview(b"x" + bytes(to_raw(source)))[1:]
            back = from_raw("IN", datatype, source.shape, raw)
            assert back.flags.aligned
            assert (back.dtype, back.tolist()) == (source.dtype, source.tolist())


@pytest.mark.parametrize(
    ("datatype", "shape", "raw"),
    [
        ("FP32", [2**40, 2**40, 0], b""),
        ("FP32", [-1], b""),
        ("FP32", [1.0], bytes(4)),
        ("FP32", [1] * 33, bytes(4)),
        ("FLOAT", [1], bytes(4)),
        ("BYTES", [2**40], bytes(4)),
        ("BYTES", [1], b"\x09\0\0\0ab"),
        ("BYTES", [1], bytes(5)),
    ],
)
def test_bad_raw_data_is_refused_by_name(datatype, shape, raw):
    with pytest.raises(ServingError, match="input 'IN'"):
        from_raw("IN", datatype, shape, raw)
