import pytest

from tests.onnx_backend.graphs import parse
from tests.support.repository import gives
from tritoncore.backend import ServingError
from tritoncore_onnx.files import read_model_file
from tritoncore_onnx.library import ort

SUMMARY = """g (float[n,2] x) => (float[n,2] y, float[2] top) <int64[1] zero = {0}> {
    y = Neg(x)
    top = ReduceMax<keepdims=0>(x, zero)
}"""
ZIP_MAP = """g (float[n,2] x) => (float[n,2] y, seq(map(int64, float)) scores) {
    y = Neg(x)
    scores = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(x)
}"""


@pytest.mark.parametrize(
    ("batches", "graph"),
    [
        (True, "g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }"),
        (True, "g (float[?,2] x) => (float[?,2] y) { y = Neg(x) }"),
        (True, "g (float[n,?] x) => (float[Negy_dim_0,?] y) { y = Neg(x) }"),
        (True, "g (float[unk__1] a, float[unk__2] b) => (float[unk__3] y) { y = Add(a, b) }"),
        (True, "g (string[?] x) => (string[?] y) { y = Identity(x) }"),
        (False, "g (float[1,2] x) => (float[1,2] y) { y = Neg(x) }"),
        (False, "g (float[n] x) => (float[m] y) { y = Unique(x) }"),
        (False, "g (float[?] x) => (float[?] y) { y = Concat<axis=0>(x, x) }"),
        (False, "g (float[n,2] x) => (float[?,?] y) { y = Transpose(x) }"),
        (False, "g (float[n,2] x) => (float[n,n] y) { y = Gemm<transB=1>(x, x) }"),
        (False, "g (float[?,2] x) => (float[?,?] y) { y = Gemm<transB=1>(x, x) }"),
        (False, "g (float[queries] a, float[keys] b) => (float[queries] y) { y = Neg(a) }"),
        (False, "g (float[n] x, float scale) => (float[n] y) { y = Mul(x, scale) }"),
        (False, SUMMARY),
    ],
)
def test_only_an_axis_that_all_tensors_share_is_a_batch(load, graph, batches):
    config = load(graph=graph).config
    assert config.max_batch_size == (4 if batches else 0)
    assert config.HasField("dynamic_batching") == batches


def test_outputs_that_are_not_served_do_not_prevent_batching(load):
    assert load(gives("y", "FP32", [2]), graph=SUMMARY).config.max_batch_size == 4


def test_an_undeclared_output_shape_is_inferred(load):
    config = load(graph="g (float[n,2] x) => (float[] y) { y = Neg(x) }").config
    assert (config.max_batch_size, list(config.output[0].dims)) == (4, [2])


def test_strings_in_and_bf16_out_is_refused_at_load(load):
    with pytest.raises(ServingError, match="takes strings and gives BF16"):
        load(graph="g (string[n] x) => (bfloat16[n] y) { y = Cast<to=16>(x) }")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "model.onnx is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<html>Not found</html>", "cannot load model.onnx"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(load, content, message):
    with pytest.raises(ServingError, match=message):
        load(graph=content)


def test_a_damaged_file_is_read_or_refused_cleanly(tmp_path):
    whole, path, refused = parse(ZIP_MAP).SerializeToString(), tmp_path / "model.onnx", 0
    for end in range(len(whole)):
        for content in (whole[:end], whole[:end] + b"\xff" + whole[end + 1 :]):
            path.write_bytes(content)
            try:
                read_model_file(path).graph()
            except ValueError:
                refused += 1
    assert refused > len(whole)


def test_onnx_runtimes_own_format_is_described_by_a_session(load, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    model = parse("g (float[n,7] x) => (float[n,7] y) { y = Neg(x) }").SerializeToString()
    ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    assert list(load('default_model_filename: "model.ort"').config.input[0].dims) == [7]


def test_a_misnamed_file_is_pointed_out(load):
    with pytest.raises(ServingError, match=r'default_model_filename: "model\.onnx"'):
        load('default_model_filename: "net.onnx"')
