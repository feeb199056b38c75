"""Python models that pass tensors to and from torch and CuPy, and a client with GPU memory."""

import os

import numpy as np
import pytest
import tritonclient.http as http

from tests.support.repository import gives, parameter, takes

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)
ROWS = "max_batch_size: 4", takes("X", "FP32", [3]), gives("Y", "FP32", [3])
MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.gpu = int(args["model_instance_device_id"])

    def execute(self, requests):
        outputs = [run(request.inputs()[0], self.gpu) for request in requests]
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", y)]) for y in outputs]
"""
# Each doubles its input on a side stream, and leaves it to the server to wait for that.
DOUBLERS = {
    "torch": """
import torch
def run(x, gpu):
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        half = torch.from_dlpack(x).to(f"cuda:{gpu}").bfloat16()
        return 2 * torch.from_dlpack(pb.Tensor.from_dlpack("half", half)).float()
""",
    "cupy": """
import cupy
def run(x, gpu):
    with cupy.cuda.Device(gpu), cupy.cuda.Stream(non_blocking=True):
        return 2 * cupy.asarray(x.as_numpy() if x.is_cpu() else cupy.from_dlpack(x))
""",
}
NEEDS = {"torch": ("torch", "tritoncore_pytorch"), "cupy": ("cupy",)}
UPLOAD = """
def run(x, gpu):
    memory = pb.PreferredMemory(pb.TRITONSERVER_MEMORY_GPU, gpu)
    call = pb.InferenceRequest(model_name="CALLEE", inputs=[x], preferred_memory=memory)
    (y,) = call.exec().output_tensors()
    assert not y.is_cpu()
    return y
"""
ECHO = "def run(x, gpu): return x"


def load(server, code, gpu=0, tensors=ROWS):
    config = f'backend: "python" instance_group {{ gpus: {gpu} }}', *tensors
    on_device = parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")
    return server.load(*config, on_device, files={"model.py": MODEL + code})


@pytest.mark.parametrize("library", DOUBLERS)
def test_dlpack_through_an_ensemble(server, needs, library, second_gpu):
    needs(*NEEDS[library])
    name = server.load_chain(*(load(server, DOUBLERS[library], gpu) for gpu in (0, second_gpu)))
    for number in range(20):
        values = VALUES + number
        np.testing.assert_array_equal(server.infer(name, X=values)["Y"], 4 * values)


def test_a_batch_of_images_reaches_a_caller_on_the_gpu(server, second_gpu):
    shape = [32, 3, 224, 224]
    tensors = takes("X", "FP32", shape), gives("Y", "FP32", shape)
    code = UPLOAD.replace("CALLEE", load(server, ECHO, tensors=tensors))
    images = np.random.default_rng(0).random(shape, np.float32)
    answer = server.infer(load(server, code, second_gpu, tensors), X=images)
    np.testing.assert_array_equal(answer["Y"], images)


def test_a_worker_is_replaced_after_a_device_side_assert(server, needs):
    needs(*NEEDS["torch"])
    code = """
import torch
def run(x, gpu):
    x = torch.from_dlpack(x).cuda()
    return x.flatten()[x.long()].cpu()
"""
    name = load(server, code)
    with server.refused():
        server.infer(name, X=VALUES + 1000)
    np.testing.assert_array_equal(server.infer(name, X=VALUES)["Y"], VALUES)


@pytest.mark.skipif("STANDIN_LOG" in os.environ, reason="the stand-in has no CUDA runtime")
def test_tritonclients_cuda_shared_memory(server):
    memory = pytest.importorskip("tritonclient.utils.cuda_shared_memory", exc_type=ImportError)
    name, size = load(server, ECHO), VALUES.nbytes
    regions = {key: memory.create_shared_memory_region(key, size, 0) for key in ("in", "out")}
    memory.set_shared_memory_region(regions["in"], [VALUES])
    given, wanted = http.InferInput("X", [4, 3], "FP32"), http.InferRequestedOutput("Y")
    given.set_shared_memory("in", size)
    wanted.set_shared_memory("out", size)
    with http.InferenceServerClient(server.process.http) as client:
        for key, region in regions.items():
            client.register_cuda_shared_memory(key, memory.get_raw_handle(region), 0, size)
        client.infer(name, [given], outputs=[wanted])
        client.unregister_cuda_shared_memory()
    answer = memory.get_contents_as_numpy(regions["out"], np.float32, VALUES.shape)
    np.testing.assert_array_equal(answer, VALUES)
