"""A real server, with its models in hosts."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.pytorch_backend.test_python_runtime import EAGER, RUNTIME, returning
from tests.support.repository import gives, parameter, takes, write_model

TENSORS = takes("x", "FP32", [1]), gives("OUT", "FP32", [-1])
OPERATOR = """
import torch

torch.library.define("mine::triple", "(Tensor x) -> Tensor")
torch.library.impl("mine::triple", "cpu", lambda x: 3 * x)
"""
SAVE = """
import torch, my_operators
torch.jit.trace(lambda x: torch.ops.mine.triple(x), torch.ones(1)).save("model.pt")
"""
SWITCHES = """[
    torch.get_num_threads(), torch.get_num_interop_threads(), torch.backends.cudnn.enabled,
    torch._C._jit_texpr_fuser_enabled(), torch._C._jit_set_profiling_executor(False),
    torch._C._jit_set_profiling_mode(False),
]"""


@pytest.fixture(scope="module")
def server(launch_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    imports = parameter("tritoncore.imports", "my_operators")
    files = {"my_operators.py": OPERATOR}
    version = write_model(repository, "custom", *TENSORS, imports, files=files) / "1"
    subprocess.run([sys.executable, "-c", SAVE], cwd=version, check=True)
    files = {"model.pt": (version / "model.pt").read_bytes()}
    write_model(repository, "forgetful", *TENSORS, files=files)

    off = "ENABLE_TENSOR_FUSER", "ENABLE_JIT_EXECUTOR", "ENABLE_JIT_PROFILING"
    config = [parameter(key, "false") for key in (*off, "tritoncore.warm_up")]
    config += [parameter("DISABLE_CUDNN", "true"), parameter("INTER_OP_THREAD_COUNT", "7")]
    config += [RUNTIME, EAGER, "instance_group { count: 2 }"]
    write_model(repository, "switches", *config, *TENSORS, files=returning(SWITCHES))
    flags = "--model-control-mode=explicit", "--load-model=custom", "--load-model=switches"
    return launch_for_module(repository, *flags, "--cpu-budget=6")


def infer(server, model):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}]}
    return server.request("POST", f"/v2/models/{model}/infer", json=body).json()["outputs"][0][
        "data"
    ]


def test_custom_operators_come_from_the_modules_that_are_listed(server):
    assert infer(server, "custom") == [6]
    refusal = server.request("POST", "/v2/repository/models/forgetful/load").json()["error"]
    assert "tritoncore.imports" in refusal
    assert "mine::triple" in refusal


def test_instances_share_the_cpu_budget_and_switches_reach_the_process(server):
    assert infer(server, "switches") == [3, 7, 0, 0, 0, 0]


def test_server_itself_has_no_torch(server):
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
