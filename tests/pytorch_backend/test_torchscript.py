"""Triton's rules for TorchScript, and what is added to them."""

import asyncio
import warnings

import numpy as np
import pytest
import torch

from tests.pytorch_backend.saving import Affine, saved, script, scripted
from tests.support.repository import gives, parameter, takes
from tritoncore.errors import Code, ServingError
from tritoncore.tensors import DTYPES

TORCH = 'platform: "pytorch_libtorch"'
SUBTRACT = "def forward(self, a, b):\n  return a - b, a + b"
ONE, TEN = np.float32([1]), np.float32([10])


def floats(inputs, outputs, dims=(1,)):
    return [
        TORCH,
        *(takes(name, "FP32", dims) for name in inputs.split()),
        *(gives(name, "FP32", dims) for name in outputs.split()),
    ]


def together(model, *requests):
    async def send():
        calls = [model.server.infer_async(model.name, inputs) for inputs in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(send())


def in_pairs(rows=2):
    delay = "max_queue_delay_microseconds: 30000000"
    return f"max_batch_size: 4 dynamic_batching {{ preferred_batch_size: {rows} {delay} }}"


@pytest.mark.parametrize(
    ("names", "difference"),
    [("b a", 9), ("INPUT__1 x__0", 9), ("p q", -9), ("b__1 a", -9), ("b q", -9)],
)
def test_inputs_go_by_name_then_by_number_then_by_order(load, names, difference):
    model = load(script(SUBTRACT), *floats(names, "OUT"))
    assert model(dict(zip(names.split(), (ONE, TEN), strict=True))) == {"OUT": [difference]}


def test_lone_dict_argument_takes_the_inputs_names_as_keys(load):
    source = "def forward(self, given: Dict[str, Tensor]):\n  return given['p'] - given['q__0']"
    model = load(script(source), *floats("q__0 p", "OUT"))
    assert model({"p": TEN, "q__0": ONE}) == {"OUT": [9]}


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("a, b", {"second__1": 10}),
        ("a, b", {"x__1": 10, "y__0": 1}),
        ("a, b", {"x__1": 1, "y": 10}),
        ("[a, b]", {"OUTPUT__1": 10}),
        ("a, (b, a + b)", {"OUTPUT__2": 11, "RESULT[1][0]": 10, "0": 1}),
        ("{'p': a, 'q': b}", {"q": 10, "RESULT[p]": 1}),
        ("[{'boxes': a, 'scores': b}]", {"scores": 10, "0.boxes": 1}),
        ("a, None, b", {"p": 1, "q": 10}),
        ("a.sum(), float(b)", {"p": 1, "q": 10}),
    ],
)
def test_outputs_go_by_key_path_number_or_order(load, result, expected):
    files = script(f"def forward(self, a, b):\n  return {result}")
    model = load(files, *floats("a b", " ".join(expected)))
    assert model({"a": ONE, "b": TEN}) == {name: [value] for name, value in expected.items()}


@pytest.mark.parametrize(
    ("result", "output", "naming"),
    [
        ("a, a", "OUT__2", "no output 'OUT__2'; it gives OUTPUT__0, OUTPUT__1"),
        ("{'p': a, 'q': a}", "r", "no output 'r'; it gives p, q"),
        ("a.double()", "OUT", "'OUT' is torch.float64, but the config has torch.float32"),
        ("torch.complex(a, a)", "OUT", "'OUT' is torch.complex64"),
        ("['text']", "OUT", "'OUT' holds strings"),
    ],
)
def test_output_that_is_not_as_configured_fails_its_request(load, result, output, naming):
    model = load(script(f"def forward(self, a):\n  return {result}"), *floats("a", output))
    with pytest.raises(ServingError, match=naming):
        model({"a": ONE})


@pytest.mark.parametrize(
    ("config", "naming"),
    [
        (floats("a", "OUT"), r"no input for 'b' of forward\(a: Tensor, b: Tensor\)"),
        (floats("p q r", "OUT"), "'r' is no argument"),
        (floats("x__0 y__0", "OUT"), "both the argument 'a'"),
        ([*floats("a", "OUT"), takes("b", "BYTES", [1])], "'b' cannot be the argument"),
        ([TORCH], "must list its inputs and outputs"),
        ([*floats("a b", "OUT"), parameter("INFERENCE_MODE", "yes")], "true or false"),
        ([*floats("a b", "OUT"), "model_transaction_policy { decoupled: true }"], "decoupled"),
    ],
)
def test_config_that_does_not_fit_fails_the_load(load, config, naming):
    with pytest.raises(ServingError, match=naming):
        load(script(SUBTRACT), *config)


def test_optional_arguments_may_be_left_out(load):
    source = """def forward(self, a, b: Optional[Tensor], times: int = 2):
        return (a if b is None else a + b) * times"""
    optional = (
        takes("b", "FP32", [1], "optional: true"),
        takes("times", "INT32", [1], "optional: true"),
    )
    model = load(script(source), *floats("a", "OUT"), *optional)
    assert model({"a": ONE}) == {"OUT": [2]}
    assert model({"a": ONE, "b": TEN, "times": np.int32([3])}) == {"OUT": [33]}


def test_every_type_of_number_comes_back(load):
    names = [name for name in DTYPES if name != "BYTES"]
    tensors = [
        line for name in names for line in (takes(name, name, [-1]), gives(f"x.{name}", name, [-1]))
    ]
    model = load(
        script("def forward(self, x: Dict[str, Tensor]):\n  return {'x': x}"), TORCH, *tensors
    )
    for values in ([1, 0, 1], []):
        answer = model({name: np.array(values, DTYPES[name]) for name in names})
        assert answer == {f"x.{name}": values for name in names}


def test_each_request_of_a_batch_gets_its_own_strings(load):
    source = "def forward(self, words: List[str]):\n  return [word + '!' for word in words]"
    flat = "reshape { shape: [] }"
    for extra in (flat, ""):
        tensors = takes("words", "BYTES", [1], extra), gives("OUT", "BYTES", [1], extra)
        model = load(script(source), TORCH, in_pairs(3), *tensors)
        words = [[b"a"]], [["é".encode()], [b""]]
        answers = together(model, *({"words": np.array(each, object)} for each in words))
        loud = [answer.outputs["OUT"].tolist() for answer in answers]
        assert loud == [[[b"a!"]], [["é!".encode()], [b"!"]]]


def test_ragged_batch(load):
    source = "def forward(self, x, counts):\n  return x + counts.sum()"
    model = load(
        script(source),
        TORCH,
        in_pairs(),
        takes("INPUT__0", "FP32", [-1], "allow_ragged_batch: true"),
        gives("OUTPUT__0", "FP32", [-1]),
        """batch_input { kind: BATCH_ELEMENT_COUNT target_name: "COUNTS__1" data_type: TYPE_FP32
            source_input: "INPUT__0" }
        batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "OUTPUT__0"
            source_input: "INPUT__0" }""",
    )
    answers = together(model, {"INPUT__0": np.float32([[1]])}, {"INPUT__0": np.float32([[2, 3]])})
    assert [answer.outputs["OUTPUT__0"].tolist() for answer in answers] == [[[4]], [[5, 6]]]


def test_sequence_controls_and_state(load):
    source = """def forward(self, x, state, start, id):
        total = x + state * (1 - start.view(-1, 1))
        return total + id.view(-1, 1), total"""
    model = load(
        script(source),
        *floats("INPUT__0", "OUTPUT__0"),
        """max_batch_size: 2 sequence_batching {
          max_sequence_idle_microseconds: 60000000
          control_input { name: "START__2"
            control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
          control_input { name: "CORRID__3"
            control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } }
          state { input_name: "STATE__1" output_name: "NEW__1" data_type: TYPE_FP32 dims: [1] }
        }""",
    )
    steps = [(100, True, False), (200, True, False), (100, False, True), (200, False, True)]
    answers = [
        model({"INPUT__0": ONE[None]}, sequence_id=id, sequence_start=start, sequence_end=end)
        for id, start, end in steps
    ]
    assert [answer["OUTPUT__0"][0][0] for answer in answers] == [101, 201, 102, 202]


@pytest.mark.parametrize("kind", ["KIND_CPU", "KIND_MODEL"])
def test_module_is_in_eval_mode(load, kind):
    model = load(
        scripted(Affine()), *floats("x", "OUT", [50]), f"instance_group {{ kind: {kind} }}"
    )
    assert model({"x": np.ones(50, np.float32)}) == {"OUT": [3] * 50}


def test_trace_of_a_training_module_is_pointed_out(load, caplog):
    for module in (Affine().eval(), Affine()):
        assert "training mode" not in caplog.text
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(module, torch.ones(1), check_trace=False)
        load({"model.pt": saved(torch.jit.save, traced)}, *floats("x", "OUT"))
    assert "traced in training mode" in caplog.text


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return self.total.add_(x.mul_(2))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_model_touches_neither_its_inputs_nor_its_earlier_outputs(load):
    model, given = load(scripted(Tally()), *floats("x", "OUT")), ONE.copy()
    answers = [model.server.infer(model.name, {"x": given}) for _ in range(2)]
    assert [answer.outputs["OUT"].item() for answer in answers] == [2, 4]
    assert given == 1


def test_warming_up_leaves_no_trace_in_a_module_that_counts(load):
    assert load(scripted(Counter()), *floats("x", "OUT"))({"x": ONE}) == {"OUT": [1]}


@pytest.mark.parametrize(("sharing", "copies"), [("false", 2), ("true", 1)])
def test_weight_sharing(load, monkeypatch, sharing, copies):
    loads, real = [], torch.jit.load
    monkeypatch.setattr(torch.jit, "load", lambda *a, **k: loads.append(a) or real(*a, **k))
    config = "instance_group { count: 2 }", parameter("ENABLE_WEIGHT_SHARING", sharing)
    assert load(scripted(Affine()), *floats("x", "OUT"), *config)({"x": ONE}) == {"OUT": [3]}
    assert len(loads) == copies


def test_shapes_that_the_model_refuses_are_the_callers_fault(load):
    model = load(script(SUBTRACT), *floats("a b", "OUT", [-1]))
    with pytest.raises(ServingError, match=r"'a' \[2\], 'b' \[3\].*must match") as caught:
        model({"a": np.ones(2, np.float32), "b": np.ones(3, np.float32)})
    assert caught.value.code is Code.INVALID_ARGUMENT
    assert "Traceback" not in caught.value.message
