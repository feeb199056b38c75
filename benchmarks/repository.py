"""Writes the model repositories that are measured. The Python models are in models/."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

SOURCES = Path(__file__).parent / "models"
BATCHING = "max_batch_size: 32 dynamic_batching {}"
ONE_INSTANCE = "instance_group { kind: KIND_CPU count: 1 }"
DECOUPLED = "model_transaction_policy { decoupled: true }"


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tritoncore-benchmark-") as folder:
        yield Path(folder)


def tensors(dims: str = "16", output_dims: str = "") -> str:
    return (
        f'input {{ name: "x" data_type: TYPE_FP32 dims: [{dims}] }}\n'
        f'output {{ name: "y" data_type: TYPE_FP32 dims: [{output_dims or dims}] }}'
    )


def parameter(key: str, value: object) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def add_model(repository: Path, name: str, *config: str) -> Path:
    """Gives the folder of its version 1."""
    version = repository / name / "1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text("\n".join(config) + "\n")
    return version


def add_python_model(
    repository: Path, name: str, source: str, *config: str, group: str = ONE_INSTANCE
) -> Path:
    version = add_model(repository, name, 'backend: "python"', group, *config)
    shutil.copy(SOURCES / f"{source}.py", version / "model.py")
    return version


def add_onnx_model(
    repository: Path, name: str, *, batching: str = BATCHING, width: int = 16, wrap: bool = False
) -> None:
    """One dense layer, whose weights give back its input.

    `wrap` runs it from a model.py, for a Triton without an ONNX backend.
    """
    config = (batching, tensors(str(width)))
    if wrap:
        version = add_python_model(repository, name, "onnx_wrapper", *config)
    else:
        version = add_model(repository, name, 'backend: "onnxruntime"', ONE_INSTANCE, *config)
    weights = np.eye(width, dtype=np.float32)
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", width]) for n in "xy")
    node = helper.make_node("MatMul", ["x", "weights"], ["y"])
    graph = helper.make_graph([node], name, [x], [y], [numpy_helper.from_array(weights, "weights")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, version / "model.onnx")
