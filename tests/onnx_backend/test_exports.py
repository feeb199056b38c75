"""Graphs as scikit-learn exports them by default, and types that cannot be served."""

import numpy as np
import onnx
import pytest

from tests.onnx_backend.graphs import graph, parse
from tests.support.repository import gives, write_model
from tritoncore import Server, ServingError


def classifier(labels, key_type, ending, precision=onnx.TensorProto.FLOAT):
    model = parse(f"""g (float[?,3] x) => (int64[?] label, float[1] scores) {{
        label = ArgMax<axis=1, keepdims=0>(x)
        cast = Cast<to={precision}>(x)
        probabilities = Softmax<axis=1>(cast)
        {ending.replace("ZIP", f"ai.onnx.ml.ZipMap<{labels}>(probabilities)")}
    }}""")
    row = onnx.helper.make_map_type_proto(key_type, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output[1].type.CopyFrom(onnx.helper.make_sequence_type_proto(row))
    return {"model.onnx": model.SerializeToString()}


CLASSIFIERS = {
    "numbers": classifier("classlabels_int64s = [5, 6, 7]", 7, "scores = ZIP"),
    "words": classifier('classlabels_strings = ["a", "b", "c"]', 8, "scores = ZIP"),
    "doubles": classifier(
        "classlabels_int64s = [5, 6, 7]", 7, "scores = ZIP", onnx.TensorProto.DOUBLE
    ),
    "renamed": classifier("classlabels_int64s = [5, 6, 7]", 7, "z = ZIP scores = Identity(z)"),
}
LOWER = 'g (string[1] x) => (string[1] y) { y = StringNormalizer<case_change_action="LOWER">(x) }'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name, files in CLASSIFIERS.items():
        write_model(models, name, files=files)
    listed = "max_batch_size: 8", gives("scores", "FP32", [3])
    write_model(models, "listed", *listed, files=CLASSIFIERS["words"])
    write_model(models, "lower", files=graph(LOWER))
    with Server(models) as server:
        yield server


@pytest.mark.parametrize("model", [*CLASSIFIERS, "listed"])
def test_a_classifiers_probabilities_are_a_tensor_that_batches(server, model):
    config = server.model_config(model)
    assert config["max_batch_size"] > 0
    assert [each["dims"] for each in config["output"] if each["name"] == "scores"] == [[3]]
    scores = server.infer(model, {"x": np.log(np.float32([[1, 1, 2], [6, 3, 1]]))}).outputs[
        "scores"
    ]
    np.testing.assert_allclose(scores, [[0.25, 0.25, 0.5], [0.6, 0.3, 0.1]], rtol=1e-5)


def test_text_is_normalized_without_an_installed_locale(server):
    answer = server.infer("lower", {"x": np.array(["CAFÉ".encode()], object)})
    assert answer.outputs["y"].tolist() == ["café".encode()]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("seq(float[2])", "a sequence"),
        ("map(int64, float)", "a map"),
        ("float8e4m3fn[2]", r"a tensor of FP8 \(float8e4m3fn\)"),
        ("complex64[2]", "a tensor of complex64"),
    ],
)
def test_a_type_that_the_protocol_lacks_is_named(load, caplog, kind, words):
    with pytest.raises(ServingError, match=f"input 'x' is {words}"):
        load(graph=f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    text = f"g (float[2] x) => (float[2] y, {kind} z) {{ y = Neg(x) z = other.Make(x) }}"
    with pytest.raises(ServingError, match=f"output 'z' is {words}"):
        load(gives("z", "FP32", [2]), graph=text)
    assert [tensor.name for tensor in load(graph=text).config.output] == ["y"]
    assert "the output 'z' is " + words.replace("\\", "") in caplog.text
