"""The PyTorch backend on a real GPU. It needs a torch that was built for CUDA."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from tests.support.repository import gives, parameter, takes
from tests.support.waiting import wait_until

torch = pytest.importorskip("torch")
from tests.pytorch_backend.saving import Affine, export, exported, script, scripted  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

TORCH = 'backend: "pytorch" max_batch_size: 8 dynamic_batching {}'
TENSORS = takes("X", "FP32", [3]), gives("Y", "FP32", [3])
VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)
CODE = """
import torch

class Affine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        assert x.is_cuda and torch.cuda.current_stream() != torch.cuda.default_stream()
        return x * self.scale + 1
"""
UNCOMPILED = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", '{\\"disable\\": true}')


@pytest.fixture(scope="module", autouse=True)
def torch_for_cuda(needs):
    needs("tritoncore_pytorch")


def in_format(name, folder):
    """Config lines and files for 2x + 1."""
    example = torch.ones(2, 3)
    if name == "torchscript":
        return [], scripted(Affine())
    if name == "exported":
        return [], exported(Affine().eval(), example)
    if name == "code":
        return ['runtime: "model.py"', UNCOMPILED], {"model.py": CODE}
    program, path = export(Affine().eval().cuda(), example.cuda()), folder / "model.pt2"
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return ['platform: "torch_aoti"'], {"model.pt2": path.read_bytes()}


@pytest.mark.parametrize("form", ["torchscript", "exported", "aoti", "code"])
def test_each_format_on_every_gpu_under_load(server, tmp_path, form):
    lines, files = in_format(form, tmp_path)
    group = "instance_group { kind: KIND_GPU count: 2 }"
    name = server.load(TORCH, *TENSORS, *lines, group, files=files)

    def check(number):
        values = VALUES[: number % 4 + 1] + number
        np.testing.assert_array_equal(server.infer(name, X=values)["Y"], 2 * values + 1)

    with ThreadPoolExecutor(16) as clients:
        list(clients.map(check, range(400)))


def test_steps_pass_device_tensors_and_cannot_write_to_them(server, second_gpu):
    files = script("def forward(self, x):\n  assert x.is_cuda\n  return x.mul_(2)")
    gpus = 0, second_gpu
    steps = [
        server.load(TORCH, *TENSORS, f"instance_group {{ gpus: {gpu} }}", files=files)
        for gpu in gpus
    ]
    answer = server.infer(server.load_chain(*steps), X=VALUES)
    np.testing.assert_array_equal(answer["Y"], 4 * VALUES)


def test_kind_model_takes_inputs_on_the_cpu_and_outputs_from_a_gpu(server):
    files = script("def forward(self, x):\n  assert not x.is_cuda\n  return x.to('cuda:0') * 2")
    name = server.load(TORCH, *TENSORS, "instance_group { kind: KIND_MODEL }", files=files)
    np.testing.assert_array_equal(server.infer(name, X=VALUES)["Y"], 2 * VALUES)


def test_program_saved_on_a_gpu_runs_on_the_cpu(server):
    files = exported(Affine().eval().cuda(), torch.ones(2, 3).cuda())
    name = server.load(TORCH, *TENSORS, "instance_group { kind: KIND_CPU }", files=files)
    np.testing.assert_array_equal(server.infer(name, X=VALUES)["Y"], 2 * VALUES + 1)


def test_model_returns_after_a_device_side_assert(server):
    files = script("def forward(self, x):\n  return x.flatten()[x.long()]")
    name = server.load(TORCH, *TENSORS, parameter("tritoncore.process", "own"), files=files)
    with server.refused():
        server.infer(name, X=VALUES + 1000)

    def answers():
        with suppress(Exception):
            return (server.infer(name, X=VALUES)["Y"] == VALUES).all()

    wait_until(answers, "the model to return")
