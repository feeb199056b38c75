"""`pytest -m gpu tests/gpu` on a machine with an NVIDIA GPU. Without one, all of it is skipped."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.devices.serving import Session
from tests.devices.standin import ROOT
from tests.support.repository import parameter
from tests.support.waiting import wait_until
from tests.tensorrt_backend.plans import onnx_graph
from tritoncore.devices.gpus import inventory

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
needs_tensorrt = pytest.mark.skipif(not find_spec("tensorrt"), reason="TensorRT is not installed")
BACKENDS = ["onnxruntime", pytest.param("tensorrt", marks=needs_tensorrt)]
VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module", autouse=True)
def gpus():
    return inventory().gpus or pytest.skip(inventory().describe())


@pytest.fixture(scope="module")
def server(gpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    flag = f"--backend-config=tensorrt,plan-cache-directory={folder / 'plans'}"
    with Session(folder, None, flag) as session:
        yield session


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


@pytest.mark.parametrize("cases", ["cuda_cases.py", "serving_cases.py"])
def test_device_tensors(cases):
    command = [sys.executable, "-m", "pytest", "-m", "", f"tests/devices/{cases}"]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_gpu_gets_work(server, gpus, backend):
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
@pytest.mark.parametrize("across", [False, True])
def test_ensembles(server, gpus, first, second, across):
    places = zip((first, second), (0, gpus[-1].ordinal if across else 0), strict=True)
    steps = [load(server, backend, f"instance_group {{ gpus: {gpu} }}") for backend, gpu in places]
    answer = server.infer(server.load_chain(*steps), X=VALUES)
    np.testing.assert_array_equal(answer["Y"], 4 * VALUES)


@needs_tensorrt
class TestTensorRt:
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
