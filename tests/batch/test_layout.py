import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.repository import gives, takes
from tritoncore.backend import Batch, Code, ModelConfig, ServingError
from tritoncore.backend.layout import BatchLayout

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
RAGGED = takes("x", "FP32", [-1], "allow_ragged_batch: true")


class Caller:
    """As much of a request as a batch uses."""

    device_outputs = cancelled = False
    state_outputs = ()

    def __init__(self, outputs=("y",), rows=None, **inputs):
        self.inputs = {name: np.asarray(values) for name, values in inputs.items()}
        self.rows = rows or len(self.inputs["x"])
        self.outputs = outputs
        self.answers = []

    def respond(self, outputs):
        self.answers.append(outputs)

    def on_cancel(self, callback):
        self.cancel = callback

    def fail(self, error):
        self.answers.append(error)


def layout(*lines, max_batch_size=64):
    config = text_format.Parse("\n".join(lines), ModelConfig(max_batch_size=max_batch_size))
    return BatchLayout(config)


def callers(shapes):
    """Every value says which caller it is from, and where."""
    return [
        Caller(x=np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 1000 * index)
        for index, shape in enumerate(shapes)
    ]


def batch_input(kind, datatype="INT32"):
    fields = f'kind: {kind} target_name: "n" data_type: TYPE_{datatype} source_input: "x"'
    return f"batch_input {{ {fields} }}"


@seeded
@given(st.lists(st.integers(1, 4), min_size=1, max_size=8), st.lists(st.integers(0, 3), max_size=3))
def test_each_caller_gets_its_own_rows(rows, dims):
    requests = callers([(count, *dims) for count in rows])
    Batch(requests, layout()).run(lambda inputs: {"y": -inputs["x"]})
    for request in requests:
        [answer] = request.answers
        np.testing.assert_array_equal(answer["y"], -request.inputs["x"], strict=True)


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 5)), min_size=1, max_size=8))
def test_ragged_rows_are_joined_flat_and_come_back_in_shape(shapes):
    requests, seen = callers(shapes), []
    scatter = 'batch_output { target_name: "y" source_input: "x" }'

    def model(inputs):
        seen.append(inputs["x"].shape)
        return {"y": -inputs["x"]}

    Batch(requests, layout(RAGGED, gives("y", "FP32", [-1]), scatter)).run(model)
    assert seen == [(sum(rows * length for rows, length in shapes),)]
    for request in requests:
        np.testing.assert_array_equal(request.answers[0]["y"], -request.inputs["x"], strict=True)


@seeded
@given(st.lists(st.booleans(), min_size=1, max_size=8))
def test_a_bad_value_fails_only_its_sender(bad):
    def model(inputs):
        if (inputs["x"] < 0).any():
            raise ServingError("negative", Code.INVALID_ARGUMENT)
        return {"y": inputs["x"]}

    requests = [Caller(x=[-1 if is_bad else index]) for index, is_bad in enumerate(bad)]
    Batch(requests, layout()).run(model)
    for index, (request, is_bad) in enumerate(zip(requests, bad, strict=True)):
        [answer] = request.answers
        assert answer.code is Code.INVALID_ARGUMENT if is_bad else answer["y"] == [index]


@pytest.mark.parametrize("datatype", ["INT32", "INT64", "FP32"])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("BATCH_ELEMENT_COUNT", [3, 8, 0]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT", [3, 11, 11]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 3, 11, 11]),
        ("BATCH_MAX_ELEMENT_COUNT_AS_SHAPE", [0] * 8),
        ("BATCH_ITEM_SHAPE", [[3], [4], [4], [0]]),
        ("BATCH_ITEM_SHAPE_FLATTEN", [3, 4, 4, 0]),
    ],
)
def test_batch_inputs(kind, expected, datatype):
    derived = layout(RAGGED, batch_input(kind, datatype)).gather(callers([(1, 3), (2, 4), (1, 0)]))
    assert derived["n"].tolist() == expected
    assert derived["n"].dtype == datatype.lower().replace("fp", "float")


def test_a_batch_input_names_the_optional_input_that_it_lacks():
    with pytest.raises(ServingError, match="input 'x' is needed"):
        layout(RAGGED, batch_input("BATCH_ELEMENT_COUNT")).gather([Caller(rows=1, z=[1])])


def test_a_lone_request_is_not_copied():
    [request] = requests = callers([(2, 3)])
    Batch(requests, layout()).run(lambda inputs: {"y": inputs["x"]})
    assert request.answers[0]["y"] is request.inputs["x"]


@pytest.mark.parametrize("shape", [(), (2,), (4, 3), (1, 3)])
def test_an_output_that_is_not_the_batch_goes_to_nobody(shape):
    requests = callers([(1, 3), (2, 3)])
    with pytest.raises(ServingError, match=r"output 'y' .* the batch size is 3"):
        Batch(requests, layout()).scatter({"y": np.zeros(shape)})
    assert [request.answers for request in requests] == [[], []]


def test_a_ragged_output_of_the_wrong_size_is_refused():
    scatter = 'batch_output { target_name: "y" source_input: "x" }'
    ragged = layout(RAGGED, gives("y", "FP32", [-1]), scatter)
    with pytest.raises(ServingError, match=r"6 elements, but .* call for 5"):
        ragged.split(callers([(1, 2), (1, 3)]), {"y": np.zeros(6)})


def test_callers_get_only_the_outputs_that_they_ask_for():
    requests = [Caller(["y"], x=[1]), Caller([], x=[2]), Caller(["z", "y"], x=[3])]
    batch = Batch(requests, layout())
    assert batch.output_names() == ["y", "z"]
    batch.run(lambda inputs: {"y": inputs["x"], "z": -inputs["x"], "unwanted": np.zeros(9)})
    assert [request.answers for request in requests] == [[{"y": 1}], [{}], [{"z": -3, "y": 3}]]


def test_a_missing_output_is_named():
    [request] = requests = callers([(1,)])
    Batch(requests, layout()).run(lambda inputs: {})
    assert "did not produce the output 'y'" in request.answers[0].message


@pytest.mark.parametrize("other", [{"x": [[2]], "bias": [[10]]}, {"x": [[12, 12]]}])
def test_requests_that_cannot_be_joined_run_alone(other):
    requests = [Caller(x=[[1]]), Caller(**other)]
    Batch(requests, layout()).run(lambda inputs: {"y": inputs["x"] + inputs.get("bias", 0)})
    assert [request.answers[0]["y"][0, 0] for request in requests] == [1, 12]


def test_a_model_that_does_not_batch_keeps_its_shapes():
    [request] = requests = [Caller(rows=1, x=[[1, 2], [3, 4]])]
    Batch(requests, layout(max_batch_size=0)).run(lambda inputs: {"y": inputs["x"].sum(axis=1)})
    assert request.answers[0]["y"].tolist() == [3, 7]


@pytest.mark.parametrize(("strategy", "runs"), [("", 1), ("direct {}", 1), ("oldest {}", 3)])
def test_rows_that_are_sequence_slots_are_never_run_in_another_place(strategy, runs):
    calls = []
    requests = callers([(1,), (1,)])
    Batch(requests, layout(f"sequence_batching {{ {strategy} }}")).run(
        lambda inputs: calls.append(inputs) or 1 / 0
    )
    assert len(calls) == runs
    assert all("ZeroDivisionError" in request.answers[0].message for request in requests)


def test_shape_tensors_are_batched_in_their_first_value():
    shaped = layout(
        takes("size", "INT64", [2], "is_shape_tensor: true"),
        gives("y", "INT64", [2], "is_shape_tensor: true"),
    )
    requests = [
        Caller(x=[0], size=[4, 6]),
        Caller(x=[0, 0], size=[2, 4, 6]),
        Caller(x=[0, 0], size=[[4, 6], [4, 6]]),
    ]
    size = shaped.gather(requests)["size"]
    assert size.tolist() == [5, 4, 6]
    parts = shaped.split(requests, {"y": size})
    assert [part["y"].tolist() for part in parts] == [[[4, 6]], [[4, 6]] * 2, [[4, 6]] * 2]
    with pytest.raises(ServingError, match="shape tensor 'size'"):
        shaped.gather([*requests, Caller(x=[0], size=[4, 7])])


def test_a_run_is_stopped_only_once_all_its_callers_have_left():
    requests, stops = callers([(1, 1)] * 3), []
    Batch(requests, layout()).on_abandoned(lambda: stops.append(len(requests)))
    while requests:
        requests.pop().cancel()
    assert stops == [0]


def test_rows_are_joined_straight_into_the_arrays_that_a_backend_makes():
    made = []

    def empty(shape, dtype):
        made.append(np.empty(shape, dtype))
        return made[-1]

    requests = [Caller(x=[[1, 2]]), Caller(x=[[3, 4], [5, 6]])]
    joined = layout("").gather(requests, empty)["x"]
    assert len(made) == 1 and joined is made[0]
    assert joined.tolist() == [[1, 2], [3, 4], [5, 6]]
