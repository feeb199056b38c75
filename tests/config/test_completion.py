import pytest

from tritoncore.config import (
    ConfigError,
    TensorSpec,
    complete_config,
    parse_config_json,
    validate_config,
)
from tritoncore.config.schema import TYPE_FP32, TYPE_INT32


@pytest.fixture
def complete(parse):
    """Completes a config against FP32 tensors, given as name: shape."""

    def specs(tensors):
        return [
            shape if isinstance(shape, TensorSpec) else TensorSpec(name, TYPE_FP32, shape)
            for name, shape in tensors.items()
        ]

    def complete(text, inputs=None, outputs=None, **options):
        config = parse(text)
        complete_config(
            config,
            inputs=specs(inputs or {"x": (-1, 3)}),
            outputs=specs(outputs or {"y": (-1, 2)}),
            **{"can_batch": True, "default_max_batch_size": 4, "auto_complete": True, **options},
        )
        assert validate_config(config) == []
        return config

    return complete


def dims(config):
    return {tensor.name: list(tensor.dims) for tensor in [*config.input, *config.output]}


X = 'input { name: "x" data_type: TYPE_FP32 dims: [ 3 ] }'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: [ 2 ] }'
BATCHED = {"x": [3], "y": [2]}
WHOLE = {"x": [-1, 3], "y": [-1, 2]}


@pytest.mark.parametrize(
    ("text", "options", "max_batch_size", "scheduler", "expected"),
    [
        ("", {}, 4, "dynamic_batching", BATCHED),
        ("", {"can_batch": False}, 0, None, WHOLE),
        ("", {"default_max_batch_size": 0}, 0, None, WHOLE),
        ("", {"default_max_batch_size": 1}, 1, None, BATCHED),
        ("max_batch_size: 64", {"can_batch": False}, 64, "dynamic_batching", BATCHED),
        ("sequence_batching {}", {}, 4, "sequence_batching", BATCHED),
        ('input { name: "x" }', {}, 4, "dynamic_batching", BATCHED),
        (X, {}, 4, "dynamic_batching", BATCHED),
        ('input { name: "x" dims: [ -1, 3 ] }', {}, 0, None, WHOLE),
        (f"max_batch_size: 8 {X} {Y}", {}, 8, None, BATCHED),
        ("max_batch_size: 0", {}, 0, None, WHOLE),
        ('max_batch_size: 0 input { name: "x" }', {}, 0, None, WHOLE),
        (f"max_batch_size: 0 {X} {Y}", {}, 0, None, WHOLE),
    ],
)
def test_batching(complete, text, options, max_batch_size, scheduler, expected):
    config = complete(text, **options)
    assert (config.max_batch_size, dims(config)) == (max_batch_size, expected)
    assert config.WhichOneof("scheduling_choice") == scheduler


@pytest.mark.parametrize(
    ("text", "shape", "can_batch"),
    [("", (), False), ("", (-1,), True), ('input { name: "x" dims: [ 1 ] }', (), False)],
)
def test_scalars_are_shown_with_one_element(complete, text, shape, can_batch):
    (tensor,) = complete(text, {"x": shape}, can_batch=can_batch).input
    assert (tensor.dims, tensor.HasField("reshape"), tensor.reshape.shape) == ([1], True, [])


@pytest.mark.parametrize("text", ['{"max_batch_size": 0}', '{"maxBatchSize": "0"}'])
def test_a_zero_in_json_is_kept(text):
    config, specs = parse_config_json(text), [TensorSpec("x", TYPE_FP32, (-1, 3))]
    options = {"can_batch": True, "default_max_batch_size": 4, "auto_complete": True}
    complete_config(config, inputs=specs, outputs=specs, **options)
    assert (config.max_batch_size, dims(config)) == (0, {"x": [-1, 3]})


def test_unknown_rank(complete):
    config = complete("", {"x": None}, {"y": None, "z": (2,)}, can_batch=False)
    assert dims(config) == {"x": [-1], "y": [-1], "z": [2]}
    assert config.parameters["tritoncore.any_rank"].string_value == "x,y"


def test_optional_inputs_and_further_outputs_are_served_only_if_listed(complete):
    inputs = {"x": (-1, 3), "w": TensorSpec("w", TYPE_FP32, (-1, 5), optional=True)}
    assert dims(complete(Y, inputs, {"y": (-1, 2), "z": (-1, 1)})) == BATCHED
    assert dims(complete('input { name: "w" }', inputs)) == {**BATCHED, "w": [5]}


def test_what_the_server_supplies_is_not_listed(complete):
    config = complete(
        """
        input { name: "x" dims: [ -1, 3 ] allow_ragged_batch: true }
        batch_input { target_name: "lengths" source_input: "x" data_type: TYPE_FP32 }
        sequence_batching {
          control_input { name: "start" control { int32_false_true: [ 0, 1 ] } }
          state { input_name: "old" output_name: "new" data_type: TYPE_FP32 dims: [ 7 ] }
        }
        """,
        {
            "x": (-1,),
            "lengths": (-1,),
            "start": TensorSpec("start", TYPE_INT32, (-1, 1)),
            "old": (-1, 7),
        },
        {"y": (-1, 2), "new": (-1, 7)},
    )
    assert (config.max_batch_size, dims(config)) == (4, {"x": [-1, 3], "y": [2]})


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [
        ('input { name: "X" }', (-1, 3), "no input 'X'; did you mean 'x'"),
        ('output { name: "q" }', (-1, 3), "no output 'q'"),
        ('input { name: "x" data_type: TYPE_INT32 }', (-1, 3), "write data_type: TYPE_FP32"),
        ('max_batch_size: 2 input { name: "x" dims: [ -1, 3 ] }', (-1, 3), "leaves out the batch"),
        ('max_batch_size: 2 input { name: "x" dims: [ -1 ] }', (-1, 3), r"write dims: \[3\]"),
        ('max_batch_size: 2 input { name: "x" dims: [ 1 ] }', (-1,), "reshape"),
        ("max_batch_size: 2", (1, 3), "no variable first axis"),
        (
            'sequence_batching { control_input { name: "c" control { fp32_false_true: [0, 1] } } }',
            (-1, 3),
            "no input 'c'",
        ),
    ],
)
def test_contradictions(complete, text, shape, message):
    with pytest.raises(ConfigError, match=message):
        complete(text, {"x": shape})


def test_without_auto_completion_nothing_is_added(complete, parse):
    text = f"max_batch_size: 2 {X} {Y}"
    assert complete(text, auto_complete=False) == parse(text)
    with pytest.raises(ConfigError, match="needs input 'x'"):
        complete(f"max_batch_size: 2 {Y}", auto_complete=False)
