"""`runtime: "model.py"`, and the parameters, which a model in Python can observe."""

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.pytorch_backend.saving import Affine, saved, scripted
from tests.support.repository import gives, parameter, takes
from tritoncore.errors import ServingError

RUNTIME = 'backend: "pytorch" runtime: "model.py"'
EAGER = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", '{\\"disable\\": true}')
TENSORS = takes("IN", "FP32", [-1]), gives("OUT", "FP32", [-1])
SCALED = """
import torch
from torch.nn import Dropout, Module

class Scaled(Module):
    def __init__(self):
        super().__init__()
        self.scale, self.dropout = torch.nn.Parameter(torch.tensor(1.0)), Dropout()

    def forward(self, x):
        return self.dropout(x) * self.scale
"""
WEIGHTS = {"scale": torch.tensor(5.0)}
ONES = {"IN": np.ones(20, np.float32)}


def returning(expression, arguments="x"):
    source = (
        f"import torch\nseen = []\nclass Model(torch.nn.Module):\n def forward(self, {arguments}):"
    )
    return {"model.py": f"{source} return {expression}"}


@pytest.mark.parametrize(
    "weights",
    [
        {"model.pt": saved(torch.save, WEIGHTS)},
        {"model.pt": saved(torch.save, {"epoch": 3, "state_dict": WEIGHTS})},
        {"model.pt": saved(torch.save, WEIGHTS, _use_new_zipfile_serialization=False)},
        {"model.safetensors": safetensors.torch.save(WEIGHTS)},
    ],
    ids=["state dict", "checkpoint", "old format", "safetensors"],
)
def test_weights_are_loaded_and_the_module_is_in_eval_mode(load, weights):
    model = load({"model.py": SCALED, **weights}, RUNTIME, EAGER, *TENSORS)
    assert model(ONES) == {"OUT": [5] * 20}
    assert model.config["default_model_filename"] == ""


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_weights_cannot_run_code(load, tmp_path):
    files = {"model.py": SCALED, "model.pt": saved(torch.save, {"x": Intruder(tmp_path / "ran")})}
    with pytest.raises(ServingError, match="other objects than tensors"):
        load(files, RUNTIME, EAGER, *TENSORS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "naming"),
    [
        ({"model.py": "class TritonPythonModel: pass"}, 'write backend: "python"'),
        ({"model.py": "import nosuchmodule"}, "nosuchmodule"),
        ({"model.py": SCALED, "model.pt": saved(torch.save, {"other": torch.ones(1)})}, "scale"),
        ({"model.py": SCALED, "model.pt": saved(torch.save, Affine())}, "pickled module"),
    ],
)
def test_faults_are_named(load, files, naming):
    with pytest.raises(ServingError, match=naming):
        load(files, RUNTIME, EAGER, *TENSORS)


def test_without_code_the_file_is_torchscript(load):
    assert load(scripted(Affine()), RUNTIME, *TENSORS)(ONES) == {"OUT": [3] * 20}


def test_class_may_be_named_and_come_from_a_neighbouring_file(load):
    files = {
        "model.py": "from layers import Scaled\n" + returning("-x")["model.py"],
        "layers.py": SCALED,
    }
    assert load(files, RUNTIME, EAGER, *TENSORS)(ONES) == {"OUT": [-1] * 20}
    chosen = parameter("tritoncore.module_class", "Scaled")
    assert load(files, RUNTIME, EAGER, chosen, *TENSORS)(ONES) == {"OUT": [1] * 20}


def test_tensors_go_by_order_or_by_name_and_may_be_optional_or_text(load):
    files = returning("[word.upper() for word in words], x + offset", "words, x, offset=100")
    outputs = gives("loud__1", "BYTES", [1]), gives("sum__0", "FP32", [1])
    for words, x, offset in (("p", "q", "r"), ("words", "x", "offset")):
        inputs = [takes(words, "BYTES", [1]), takes(x, "FP32", [1])]
        inputs += [takes(offset, "FP32", [1], "optional: true")]
        model = load(files, RUNTIME, EAGER, *inputs[:: 1 if words == "p" else -1], *outputs)
        given = {words: np.array(["é".encode()], object), x: np.float32([1])}
        assert model(given) == {"loud__1": ["É".encode()], "sum__0": [101]}
        assert model(given | {offset: np.float32([2])})["sum__0"] == [3]


@pytest.mark.parametrize(
    ("expression", "config", "expected"),
    [
        ("torch.is_inference_mode_enabled()", "", 1),
        ("torch.is_inference_mode_enabled()", parameter("INFERENCE_MODE", "false"), 0),
        ("torch.is_grad_enabled()", parameter("INFERENCE_MODE", "false"), 0),
        ("torch._C._get_graph_executor_optimize()", "", 1),
        (
            "torch._C._get_graph_executor_optimize()",
            parameter("DISABLE_OPTIMIZED_EXECUTION", "ON"),
            0,
        ),
        ("torch.get_num_threads()", parameter("INTRA_OP_THREAD_COUNT", "3"), 3),
        ("torch.get_num_threads()", parameter("NUM_THREADS", "5"), 5),
    ],
)
def test_parameters_reach_torch(load, expression, config, expected):
    model = load(returning(f"[float({expression})]"), RUNTIME, EAGER, config, *TENSORS)
    assert model(ONES) == {"OUT": [expected]}


def test_unknown_parameter_is_pointed_out(load, caplog):
    load(returning("x"), RUNTIME, EAGER, parameter("ENABLE_NVFUSER", "true"), *TENSORS)
    assert "'ENABLE_NVFUSER' has no effect" in caplog.text


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ("dynamic_batching { preferred_batch_size: 8 }", [1, 1, 2, 2, 3, 3, 8, 16]),
        (parameter("tritoncore.warm_up", "false"), []),
    ],
)
def test_it_is_warmed_at_several_sizes(load, config, sizes):
    files = returning("seen.append(len(x)) or torch.tensor([seen] * len(x)).float()")
    model = load(files, RUNTIME, EAGER, "max_batch_size: 16", config, *TENSORS)
    assert model({"IN": np.ones((1, 1), np.float32)}) == {"OUT": [[*sizes, 1]]}


def test_model_that_refuses_blank_inputs_loads_all_the_same(load, caplog):
    model = load(returning("x.view(20)"), RUNTIME, EAGER, *TENSORS)
    assert model(ONES) == {"OUT": [1] * 20}
    assert "not warmed up" in caplog.text


def test_it_runs_uncompiled_if_the_compiler_fails(load, caplog):
    broken = "\n@torch._dynamo.register_backend\ndef broken(graph, inputs): raise OSError('no g++')"
    keywords = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", '{\\"backend\\": \\"broken\\"}')
    assert load({"model.py": SCALED + broken}, RUNTIME, keywords, *TENSORS)(ONES)["OUT"] == [1] * 20
    assert "runs uncompiled" in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_is_compiled_by_default(load, caplog):
    model = load(returning("x + torch.compiler.is_compiling()"), RUNTIME, *TENSORS)
    assert model(ONES) == {"OUT": [2] * 20}
