import os
import subprocess
import sys

import numpy as np
import pytest

from tests.devices.serving import Session
from tests.devices.standin import ROOT, Driver
from tests.support.repository import gives, parameter, takes
from tests.tensorrt_backend.plans import onnx_graph


@pytest.mark.parametrize("cases", ["cuda_cases.py", "serving_cases.py"])
def test_on_the_stand_in_driver(tmp_path, cases):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    report = Driver(tmp_path).python("-m", "pytest", *options, f"tests/devices/{cases}")
    assert "skipped" not in report


def test_onnx_runtime_fails_to_load_rather_than_leave_its_gpu(tmp_path):
    """Its CUDA provider cannot start on the stand-in, and would quietly use the CPU instead."""
    config, files = 'backend: "onnxruntime"', {"model.onnx": onnx_graph()}
    with Session(tmp_path, Driver(tmp_path)) as server:
        with server.refused("CUDA"):
            server.load(config, "instance_group { gpus: 1 }", files=files)
        server.load(config, "instance_group { kind: KIND_CPU }", files=files)
        name = server.load(config, files=files)
        assert server.config(name)["instance_group"][0]["kind"] == "KIND_CPU"
        assert server.process.log().count(f"'{name}' runs on the CPU, because") == 1


def test_the_onnx_trial_passes_where_its_provider_works():
    program = "from tritoncore_onnx import trial; trial.run('CPUExecutionProvider')"
    subprocess.run([sys.executable, "-c", program], check=True)


RUIN = """
import ctypes, os
import numpy as np

def pid_unless_negative(x):
    driver = ctypes.CDLL("libcuda.so.1")
    if x[0] == -2:
        driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)
        driver.standin_set_sticky_error(710)
    if x[0] < 0:
        raise RuntimeError("the kernel failed")
    return np.array([os.getpid()])
"""
WORKER = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        try:
            y = pb.Tensor("Y", pid_unless_negative(requests[0].inputs()[0].as_numpy()))
        except RuntimeError as error:
            return [pb.InferenceResponse(error=pb.TritonError(str(error)))]
        return [pb.InferenceResponse([y])]
"""
HOSTED = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(pid_unless_negative(x))
"""


@pytest.mark.parametrize(
    ("backend", "files"),
    [("python", {"model.py": RUIN + WORKER}), ("pytorch", {"model.py": RUIN + HOSTED})],
    ids=["worker", "host"],
)
def test_a_process_is_replaced_when_a_library_has_ruined_its_context(tmp_path, backend, files):
    config = f'backend: "{backend}"', takes("X", "INT64", [1]), gives("Y", "INT64", [1])
    config += parameter("tritoncore.process", "own"), "instance_group { kind: KIND_MODEL }"
    if backend == "pytorch":
        pytest.importorskip("torch")
        eager = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", '{\\"disable\\": true}')
        config += 'runtime: "model.py"', eager, parameter("tritoncore.warm_up", "false")
    with Session(tmp_path, Driver(tmp_path)) as server:
        name = server.load(*config, files=files)
        pids = [server.infer(name, X=np.array([0]))["Y"][0]]
        for failure in (-1, -2):
            with server.refused("the kernel failed"):
                server.infer(name, X=np.array([failure]))
            pids.append(server.infer(name, X=np.array([0]))["Y"][0])
        assert pids[0] == pids[1] != pids[2]


def test_importing_the_api_loads_no_nvidia_library():
    # Older cuda-bindings import their own package as Python starts.
    script = "import sys; old = {*sys.modules}; import tritoncore.backend.cuda; "
    script += (
        "print({name.split('.')[0] for name in sys.modules.keys() - old} & {'cuda', 'pynvml'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_proof_fails_where_no_case_can_run(tmp_path):
    driver, report = Driver(tmp_path, CUDA_VISIBLE_DEVICES=""), tmp_path / "report.md"
    driver.python("scripts/gpu-proof", f"--report={report}", status=1)
    assert "No case passed on a GPU" in report.read_text()
    assert "Hidden from CUDA by CUDA_VISIBLE_DEVICES" in report.read_text()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_bundle_is_all_that_a_bare_machine_needs(tmp_path):
    def run(*command, **options):
        subprocess.run(command, check=True, cwd=tmp_path, **options)

    version = f"--python-version=3.{sys.version_info.minor}"
    run(sys.executable, ROOT / "scripts/gpu-proof", "--bundle=bundle", version)
    run(sys.executable, "-m", "venv", "host")
    run("host/bin/pip", "install", "--quiet", "numpy", "cuda-bindings", "nvidia-ml-py")
    driver = Driver(tmp_path)
    run("host/bin/python", "bundle/scripts/gpu-proof", "--seconds=1", env=os.environ | driver.env)
    report = (tmp_path / "gpu-proof.md").read_text()
    assert "0 failed" in report
    assert "### copies and crossings" in report
