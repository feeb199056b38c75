"""A model file in place of a repository."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tritoncore import Server, ServingError

QUICKSTART = Path(__file__).parents[2] / "examples/quickstart"


def test_an_onnx_file_finds_its_weights(tmp_path):
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [4])] for name in "XY"]
    weights = [numpy_helper.from_array(np.full(4, 2, "f4"), "W")]
    graph = helper.make_graph([helper.make_node("Mul", ["X", "W"], ["Y"])], "g", *ports, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    file = tmp_path / "my net.onnx"
    onnx.save(model, file, save_as_external_data=True, location="weights", size_threshold=0)
    shutil.copy(QUICKSTART / "softmax/1/model.onnx", tmp_path)
    before = sorted(tmp_path.iterdir())
    with Server(file) as server:
        assert server.infer("my_net", {"X": np.ones(4, "f4")}).outputs["Y"].tolist() == [2] * 4
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_python_file_finds_its_config(tmp_path, is_flat):
    file = QUICKSTART / "add_sub/1/model.py"
    if is_flat:
        shutil.copy(QUICKSTART / "add_sub/config.pbtxt", tmp_path)
        file = shutil.copy(file, tmp_path / "add_sub.py")
    with Server(file) as server:
        inputs = server.api.model("add_sub").metadata()["inputs"]
        ones = {each["name"]: np.ones(np.abs(each["shape"]), "f4") for each in inputs}
        assert sorted(a.max() for a in server.infer("add_sub", ones).outputs.values()) == [0, 2]


def test_a_backend_names_its_own_files(tmp_path):
    import skops.io
    from sklearn.linear_model import LinearRegression

    skops.io.dump(LinearRegression().fit([[0], [1]], [0, 2]), tmp_path / "line.skops")
    with Server(tmp_path / "line.skops") as server:
        assert server.api.model("line").config.backend == "sklearn"


def test_another_file_is_refused_with_the_known_endings(tmp_path):
    (tmp_path / "notes.txt").touch()
    with (
        pytest.raises(ServingError, match=r"ends in one of .*\.onnx"),
        Server(tmp_path / "notes.txt"),
    ):
        pass
