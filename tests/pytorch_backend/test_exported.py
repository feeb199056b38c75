"""Programs from `torch.export`."""

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from tests.pytorch_backend.saving import BATCH, Affine, exported, module_of
from tests.support.repository import gives, takes
from tritoncore.errors import Code, ServingError
from tritoncore.tensors import DTYPES


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture(scope="module")
def nested():
    def forward(self, x, extra, times, *, mask, unused):
        return {"sum": x * times + extra["bias"], "parts": [None, mask.bfloat16()]}

    x, bias, mask = (torch.ones(2, 3) for _ in range(3))
    return exported(module_of(forward), x, {"bias": bias}, 3, mask=mask.bool(), unused=None)


def test_no_config_is_needed(load, nested):
    model = load(nested)
    described = [
        (tensor["name"], tensor["data_type"], tensor["dims"])
        for tensor in model.config["input"] + model.config["output"]
    ]
    assert described == [
        ("x", "TYPE_FP32", [3]),
        ("extra.bias", "TYPE_FP32", [3]),
        ("mask", "TYPE_BOOL", [3]),
        ("sum", "TYPE_FP32", [3]),
        ("parts.1", "TYPE_BF16", [3]),
    ]
    assert model.config["max_batch_size"] == 8
    assert "dynamic_batching" in model.config
    for rows in (1, 8):
        given = {"x": ones(rows, 3), "extra.bias": ones(rows, 3), "mask": ones(rows, 3) > 0}
        assert model(given) == {"sum": [[4] * 3] * rows, "parts.1": [[1] * 3] * rows}
    assert model.server.infer(model.name, given).outputs["parts.1"].dtype == DTYPES["BF16"]


@pytest.mark.parametrize(
    ("inputs", "output"),
    [
        ("INPUT__0 INPUT__1 INPUT__2", "OUTPUT__0"),
        ("ARGS[0] ARGS[1][bias] KWARGS[mask]", "RESULT[sum]"),
        ("x bias mask", "sum"),
        ("p q r", "sum"),
    ],
)
def test_config_may_name_tensors_as_triton_does(load, nested, inputs, output):
    x, bias, mask = inputs.split()
    tensors = takes(x, "FP32", [3]), takes(bias, "FP32", [3]), takes(mask, "BOOL", [3])
    model = load(nested, "max_batch_size: 2", *tensors, gives(output, "FP32", [3]))
    given = {x: ones(1, 3), bias: 10 * ones(1, 3), mask: ones(1, 3) > 0}
    assert model(given) == {output: [[13] * 3]}


@pytest.mark.parametrize(
    ("config", "naming"),
    [
        ("max_batch_size: 9", "exported for at most 8 rows of 'x'"),
        (takes("x", "FP64", [3]), "'x' is TYPE_FP64 in the config, but TYPE_FP32"),
        (takes("y", "FP32", [3]), "no input 'y'; it takes x, extra.bias, mask"),
        (gives("total", "FP32", [3]), "no output 'total'; it gives sum, parts.1"),
    ],
)
def test_config_that_contradicts_the_file_fails_the_load(load, nested, config, naming):
    with pytest.raises(ServingError, match=naming):
        load(nested, config)


@pytest.mark.parametrize(
    ("forward", "axis", "batch"),
    [
        (lambda self, x: -x, Dim("rows"), 4),
        (lambda self, x: -x, None, 0),
        (lambda self, x: x @ x.T, BATCH, 0),
        (lambda self, x: (x, x.sum()), BATCH, 0),
        (lambda self, x: x.nonzero(), BATCH, 0),
    ],
)
def test_it_batches_only_where_every_tensor_has_the_batch_first(load, forward, axis, batch):
    model = load(exported(module_of(forward), torch.ones(2, 3), shapes=[{0: axis}]))
    assert model.config["max_batch_size"] == batch
    expected = pytree.tree_leaves(forward(None, torch.ones(2, 3)))[0]
    assert model({"x": ones(2, 3)})["OUTPUT__0"] == expected.tolist()


def test_written_zero_is_kept(load, nested):
    assert load(nested, "max_batch_size: 0").config["input"][0]["dims"] == [-1, 3]


def test_wrong_shapes_are_refused_by_name(load):
    length = Dim("length", min=3, max=40)
    shapes = [{0: length}, {0: length}, {0: 2 * length}]
    forward = module_of(lambda self, a, b, c: a + b + c[::2])
    model = load(exported(forward, torch.ones(4), torch.ones(4), torch.ones(8), shapes=shapes))
    for sizes, naming in [
        ((2, 2, 4), "'a' .* at least 3"),
        ((41, 41, 82), "'a' .* at most 40"),
        ((3, 4, 6), "'b' has 4 along axis 0, which must match the 3 of input 'a'"),
        ((4, 4, 7), r"c\.size"),
    ]:
        with pytest.raises(ServingError, match=naming) as caught:
            model(dict(zip("abc", map(ones, sizes), strict=True)))
        assert caught.value.code is Code.INVALID_ARGUMENT
    assert model({"a": ones(3), "b": ones(3), "c": ones(6)}) == {"OUTPUT__0": [3] * 3}


@pytest.mark.parametrize(
    ("forward", "instances", "answers"),
    [
        (lambda self, x: (x + self.total[:1]).mul_(self.total[0] + 1), 2, [1, 1]),
        (lambda self, x: self.total[:1].add_(x), 1, [1, 2]),
    ],
)
def test_only_a_program_without_state_gets_two_instances(load, forward, instances, answers):
    (module := module_of(forward)).register_buffer("total", torch.zeros(2))
    model = load(exported(module, torch.ones(1), shapes=[None]))
    assert model.config["instance_group"][0]["count"] == instances
    assert [model({"x": ones(1)})["OUTPUT__0"][0] for _ in range(2)] == answers


def test_dynamic_integer_argument(load):
    forward = module_of(lambda self, x, count: (x[:1] * count, x.shape[0]))
    model = load(exported(forward, torch.ones(4), 3, shapes=[{0: BATCH}, Dim.DYNAMIC]))
    assert model({"x": ones(5), "count": np.int64([7])}) == {"OUTPUT__0": [7], "OUTPUT__1": [5]}


def test_program_exported_while_training_runs_as_in_eval_mode(load, caplog):
    attention = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    norms = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3, track_running_stats=False)
    module, x = torch.nn.Sequential(Affine(), *norms, attention), torch.randn(2, 3, 4)
    answer = load(exported(module, x))({"input": x.numpy()})["OUTPUT__0"]
    np.testing.assert_allclose(answer, module.eval()(x).detach(), atol=1e-5)
    assert "exported in training mode" in caplog.text


def test_output_class_of_a_library_that_is_not_installed(load):
    class Output(dict):
        pass

    pytree.register_pytree_node(
        Output,
        lambda each: (list(each.values()), list(each)),
        lambda values, keys: Output(zip(keys, values, strict=True)),
        serialized_type_name="absent.Output",
    )
    files = exported(module_of(lambda self, x: Output(logits=-x)), torch.ones(2, 1))
    pytree._deregister_pytree_node(Output)
    assert load(files)({"x": ones(1, 1)}) == {"logits": [[-1]]}
