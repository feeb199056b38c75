"""ONNX Runtime and TensorRT on a real GPU. scripts/gpu-proof runs this folder."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.repository import parameter
from tests.support.waiting import wait_until
from tests.tensorrt_backend.plans import onnx_graph
from tritoncore.backend.cuda import on_device

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
NEEDS = {"onnxruntime": ("onnxruntime", "tritoncore_onnx"), "tensorrt": ("tensorrt",)}
BACKENDS = list(NEEDS)
VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)


def load(server, backend, *config, graph=None):
    files = {"model.onnx": graph or onnx_graph()}
    return server.load(f'backend: "{backend}"', *config, files=files)


def one_node(operator, inputs, output):
    """`inputs` and `output` are (name, type, shape)."""
    node = helper.make_node(operator, [name for name, *_ in inputs], [output[0]])
    given = [helper.make_tensor_value_info(*each) for each in inputs]
    graph = helper.make_graph([node], "g", given, [helper.make_tensor_value_info(*output)])
    opset = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opset, ir_version=8).SerializeToString()


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_gpu_gets_work(server, needs, gpus, backend):
    needs(*NEEDS[backend])
    name = load(server, backend, "instance_group { kind: KIND_GPU count: 2 }")

    def check(number):
        values = VALUES[: number % 4 + 1] + number
        np.testing.assert_array_equal(server.infer(name, X=values)["Y"], 2 * values)

    def all_have_worked():
        list(clients.map(check, range(200)))
        count = server.process.metric
        return all(count("nv_inference_exec_count", model=name, gpu_uuid=g.uuid) for g in gpus)

    with ThreadPoolExecutor(8 * len(gpus)) as clients:
        wait_until(all_have_worked, "work on every GPU")


@pytest.mark.parametrize("first", BACKENDS)
@pytest.mark.parametrize("second", BACKENDS)
def test_ensembles(server, needs, first, second, second_gpu):
    needs(*NEEDS[first], *NEEDS[second])
    places = (first, 0), (second, second_gpu)
    steps = [load(server, backend, f"instance_group {{ gpus: {gpu} }}") for backend, gpu in places]
    answer = server.infer(server.load_chain(*steps), X=VALUES)
    np.testing.assert_array_equal(answer["Y"], 4 * VALUES)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("number", "dtype"), [(TensorProto.FLOAT, "f4"), (TensorProto.FLOAT16, "f2")]
)
def test_batches_of_images_of_many_sizes(server, needs, backend, number, dtype):
    needs(*NEEDS[backend])
    shape = ["rows", 3, 224, 224]
    graph = one_node("Neg", [("X", number, shape)], ("Y", number, shape))
    name = load(server, backend, "max_batch_size: 32 instance_group { gpus: 0 }", graph=graph)

    def check(seed):
        images = np.random.default_rng(seed).integers(0, 256, (seed % 16 + 1, *shape[1:]), "u1")
        np.testing.assert_array_equal(-server.infer(name, X=images.astype(dtype))["Y"], images)

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(check, range(64)))


def test_onnx_runtimes_tensorrt_accelerator(server, needs):
    needs(*NEEDS["onnxruntime"], "tensorrt")
    if not sys.modules["tensorrt"].__version__.startswith("10."):
        pytest.skip("ONNX Runtime's provider needs TensorRT 10")
    accelerator = 'execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } }'
    name = load(server, "onnxruntime", f"optimization {{ {accelerator} }}")
    np.testing.assert_array_equal(server.infer(name, X=VALUES)["Y"], 2 * VALUES)


def test_onnx_runtimes_cuda_graphs(server, needs):
    needs(*NEEDS["onnxruntime"])
    switch = 'name: "cuda" parameters { key: "enable_cuda_graph" value: "1" }'
    accelerator = f"execution_accelerators {{ gpu_execution_accelerator {{ {switch} }} }}"
    name = load(server, "onnxruntime", f"optimization {{ {accelerator} }}")
    for number, count in enumerate([4, 1, 4, 3, 1, 4]):
        values = VALUES[:count] + number
        np.testing.assert_array_equal(server.infer(name, X=values)["Y"], 2 * values)
    assert "has no CUDA graphs" not in server.process.log()


def build_plan(graph, *profiles):
    """Each profile is the least and the most shape of X."""
    import tensorrt as trt

    with on_device(0):
        builder = trt.Builder(logger := trt.Logger())
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
        assert parser.parse(graph)
        for least, most in profiles:
            profile = builder.create_optimization_profile()
            profile.set_shape("X", least, most, most)
            config.add_optimization_profile(profile)
        return {"model.plan": bytes(builder.build_serialized_network(network, config))}


class TestTensorRt:
    @pytest.fixture(autouse=True)
    def tensorrt(self, needs):
        needs("tensorrt")

    def test_a_plan_with_two_profiles(self, server):
        files = build_plan(onnx_graph(), [(1, 3), (2, 3)], [(3, 3), (4, 3)])
        group = 'instance_group { gpus: 0 profile: ["0", "1"] }'
        name = server.load('backend: "tensorrt"', group, files=files)
        for count in (1, 4, 2, 3):
            answer = server.infer(name, X=VALUES[:count])
            np.testing.assert_array_equal(answer["Y"], 2 * VALUES[:count])

    def test_a_plan_that_gives_its_inputs_shape(self, server):
        given = ("X", TensorProto.FLOAT, ["a", "b"])
        graph = one_node("Shape", [given], ("Y", TensorProto.INT64, [2]))
        files = build_plan(graph, [(1, 1), (4, 3)])
        name = server.load('backend: "tensorrt" instance_group { gpus: 0 }', files=files)
        for rows, columns in [(4, 3), (1, 2), (3, 1), (3, 1)]:
            assert server.infer(name, X=VALUES[:rows, :columns])["Y"].tolist() == [rows, columns]

    def test_cuda_graphs(self, server):
        name = load(server, "tensorrt", "optimization { cuda { graphs: true } }")
        for count in (4, 1, 3):
            answer = server.infer(name, X=VALUES[:count])
            np.testing.assert_array_equal(answer["Y"], 2 * VALUES[:count])
        assert "no CUDA graph" not in server.process.log()

    def test_a_data_dependent_output(self, server):
        found = ("Y", TensorProto.INT64, [1, "found"])
        graph = one_node("NonZero", [("X", TensorProto.FLOAT, [4])], found)
        name = load(server, "tensorrt", graph=graph)
        for values, indices in [([0, 5, 0, 7], [[1, 3]]), ([0, 0, 0, 0], [[]])]:
            assert server.infer(name, X=np.float32(values))["Y"].tolist() == indices

    def test_a_shape_tensor(self, server):
        inputs = [("X", TensorProto.FLOAT, [1, 1]), ("TO", TensorProto.INT64, [2])]
        graph = one_node("Expand", inputs, ("Y", TensorProto.FLOAT, ["a", "b"]))
        name = load(server, "tensorrt", parameter("max_shapes", "TO:8x8"), graph=graph)
        for shape in ([2, 3], [8, 1]):
            answer = server.infer(name, X=np.float32([[7]]), TO=np.array(shape))
            np.testing.assert_array_equal(answer["Y"], np.full(shape, 7))

    def test_a_bad_plan_gets_a_plain_error(self, server):
        with server.refused("cannot load", "model.plan"):
            server.load('backend: "tensorrt"', files={"model.plan": bytes(4096)})
