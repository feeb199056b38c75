from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.onnx_backend.graphs import graph, with_external_weights
from tests.support.repository import gives, takes, write_model
from tritoncore.backend import DTYPES
from tritoncore.tensors import DATATYPES, from_raw, to_raw
from tritoncore_onnx.graph import ELEMENT_TYPES

# A batch starts only when it is full, so that the tests know what ran together.
FULL_BATCHES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 50000000 }"
WEIGHTED = "g (float[n,2] x) => (float[n,2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
OVERRIDABLE = "g (float[2] x, float[2] w = {2, 3}) => (float[2] y) { y = Mul(x, w) }"
LOOKUP = "g (int64[n] x) => (float[n] y) <float[3] t = {10, 11, 12}> { y = Gather(t, x) }"
RAGGED_CONFIG = """
    batch_input { kind: BATCH_MAX_ELEMENT_COUNT_AS_SHAPE target_name: "longest"
                  data_type: TYPE_INT64 source_input: "x" }
    batch_output { target_name: "y" source_input: "x" }"""
RAGGED = """g (int64[total] x, int64[m] longest) => (int64[total] y) {
    size = Size(longest)
    y = Add(x, size)
}"""
STATEFUL_CONFIG = """max_batch_size: 2 sequence_batching { state {
    input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [1]
    initial_state { data_type: TYPE_FP32 dims: [1] zero_data: true name: "zero" } } }"""
STATEFUL = """g (float[n,1] x, float[n,1] before) => (float[n,1] y, float[n,1] after) {
    after = Add(x, before)
    y = Identity(after)
}"""
MODELS = {
    "scalar": "g (float x) => (float y) { y = Neg(x) }",
    "any_rank": "g (float[] x) => (float[] y) { y = Neg(x) }",
    "nonzero": "g (float[n] x) => (int64[1,m] y) { y = NonZero(x) }",
    "add": "g (float[n,length] x, float[n,length] z) => (float[n,length] y) { y = Add(x, z) }",
    "from_bf16": "g (bfloat16[n,2] x) => (float[n,2] y) { y = Cast<to=1>(x) }",
    "initializer": OVERRIDABLE,
}


@pytest.fixture(scope="module")
def server(launch_for_module, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for kind in ELEMENT_TYPES:
        text = f"g ({kind}[n,m] x) => ({kind}[n,m] y) {{ y = Identity(x) }}"
        write_model(models, kind, files=graph(text))
    for name, text in MODELS.items():
        write_model(models, name, files=graph(text))
    optional = takes("w", "FP32", [2], "optional: true")
    write_model(models, "override", optional, files=graph(OVERRIDABLE))
    write_model(models, "lookup", FULL_BATCHES, files=graph(LOOKUP))
    write_model(models, "stateful", STATEFUL_CONFIG, files=graph(STATEFUL))
    ragged = takes("x", "INT64", [-1], "allow_ragged_batch: true"), gives("y", "INT64", [-1])
    write_model(models, "ragged", FULL_BATCHES, RAGGED_CONFIG, *ragged, files=graph(RAGGED))
    with_external_weights(WEIGHTED, models / "external/1/model.onnx")
    with_external_weights(WEIGHTED, models / "folder/1/model.onnx/model.onnx")
    return launch_for_module(models)


@pytest.fixture(scope="module")
def infer(server):
    def infer(model, options=None, **arrays):
        inputs = []
        for name, array in arrays.items():
            inputs.append(triton.InferInput(name, array.shape, DATATYPES[array.dtype]))
            # The client's own conversion has no BF16 array type.
            inputs[-1]._raw_content = bytes(to_raw(array))
        response = client.infer(model, inputs, **options or {}).get_response()
        [output], [raw] = response.outputs, response.raw_output_contents
        return from_raw(output.name, output.datatype, list(output.shape), raw)

    with triton.InferenceServerClient(server.grpc) as client:
        yield infer


def floats(values):
    return np.array(values, np.float32)


def together(call, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return [pool.submit(call, argument) for argument in arguments]


def shapes(server, model):
    metadata = server.request("GET", f"/v2/models/{model}").json()
    return {tensor["name"]: tensor["shape"] for tensor in metadata["inputs"] + metadata["outputs"]}


@pytest.mark.parametrize("columns", [3, 0])
@pytest.mark.parametrize("kind", ELEMENT_TYPES)
def test_every_datatype_comes_back_unchanged(infer, kind, columns):
    dtype = ELEMENT_TYPES[kind][1]
    texts = [[b"", "né".encode(), b"a\0b"], [b"b'x'", b"trailing\0", b" "]]
    x = np.array(texts if dtype.hasobject else [[0, 1, 2], [3, 0, 100]], dtype)[:, :columns]
    y = infer(kind, x=x)
    assert (y.dtype, y.shape, y.tolist()) == (x.dtype, x.shape, x.tolist())


def test_fp16_in_json(server):
    tensor = {"name": "x", "datatype": "FP16", "shape": [1, 2], "data": [0.5, -2]}
    answer = server.request("POST", "/v2/models/float16/infer", json={"inputs": [tensor]}).json()
    assert answer["outputs"][0]["data"] == [0.5, -2]


def test_bf16_in_and_fp32_out(infer):
    assert infer("from_bf16", x=np.array([[1.5, -3]], DTYPES["BF16"])).tolist() == [[1.5, -3]]


def test_a_string_that_is_not_utf8_is_the_callers_mistake(infer):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*'x' must be UTF-8"):
        infer("string", x=np.array([[b"\xff"]], object))


@pytest.mark.parametrize("given", [[2], 2])
def test_a_scalar_is_shown_with_one_element_and_taken_either_way(server, infer, given):
    assert shapes(server, "scalar") == {"x": [1], "y": [1]}
    assert infer("scalar", x=floats(given)).tolist() == [-2]


@pytest.mark.parametrize("shape", [(), (3,), (2, 0), (2, 1, 3)])
def test_unknown_rank_takes_any_shape(infer, shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_array_equal(infer("any_rank", x=x), -x, strict=True)


def test_an_output_whose_size_depends_on_the_data(infer):
    assert infer("nonzero", x=floats([0, 1, 0, 0, 0, 1])).tolist() == [[1, 5]]
    assert infer("nonzero", x=floats([0])).shape == (1, 0)


@pytest.mark.parametrize("model", ["external", "folder"])
def test_external_weights(infer, model):
    assert infer(model, x=floats([[1, 10]])).tolist() == [[2, 30]]


def test_an_initializer_is_an_input_only_if_the_config_lists_it(server, infer):
    x = floats([1, 10])
    assert shapes(server, "initializer") == {"x": [2], "y": [2]}
    assert infer("initializer", x=x).tolist() == infer("override", x=x).tolist() == [2, 30]
    assert infer("override", x=x, w=floats([5, 5])).tolist() == [5, 50]


def test_inputs_that_disagree_are_the_callers_mistake(infer):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*dimension 'length'"):
        infer("add", x=floats([[1, 2]]), z=floats([[1, 2, 3]]))


def test_a_bad_value_in_a_batch_fails_only_its_caller(infer):
    first, bad, last = together(lambda index: infer("lookup", x=np.array([[index]])), [0, 7, 2])
    assert (first.result().tolist(), last.result().tolist()) == ([[10]], [[12]])
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*out of data bounds"):
        bad.result()


def test_a_ragged_batch(infer):
    rows = [[10], [20, 21, 22], [30, 31]]
    answers = together(lambda row: infer("ragged", x=np.array([row])), rows)
    assert [answer.result().tolist() for answer in answers] == [[[13]], [[23, 24, 25]], [[33, 34]]]


def test_implicit_state(infer):
    def step(sequence, value, start=False):
        options = {"sequence_id": sequence, "sequence_start": start}
        return infer("stateful", options, x=floats([[value]])).item()

    totals = [step(1, 1, True), step(2, 10, True), step(1, 2), step(2, 20)]
    assert totals == [1, 10, 3, 30]
    for sequence in (1, 2):
        infer("stateful", {"sequence_id": sequence, "sequence_end": True}, x=floats([[0]]))


def test_plain_models_load_without_a_warning(server):
    warnings = [line for line in server.log().splitlines() if line.startswith(("W", "E"))]
    # ONNX Runtime has something to say of the two graphs with such an initializer.
    assert [line for line in warnings if "Initializer w appears in graph inputs" not in line] == []
    assert "x1b" not in server.log()


def test_the_global_thread_pool(launch, tmp_path):
    write_model(tmp_path, "m", files=graph("g (float[?,2] x) => (float[?,2] y) { y = Neg(x) }"))
    settings = "enable-global-threadpool=1", "intra_op_thread_count=3"
    server = launch(tmp_path, *(f"--backend-config=onnxruntime,{item}" for item in settings))
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    answer = server.request("POST", "/v2/models/m/infer", json={"inputs": [tensor]}).json()
    assert answer["outputs"][0]["data"] == [-1, -2]
    assert "the global pool of 3 intra-op threads" in server.log()
