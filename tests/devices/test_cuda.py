import subprocess
import sys

import pytest

from tests.devices.serving import Session
from tests.devices.standin import Driver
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


def test_importing_the_api_loads_no_nvidia_library():
    # Older cuda-bindings import their own package as Python starts.
    script = "import sys; old = {*sys.modules}; import tritoncore.backend.cuda; "
    script += (
        "print({name.split('.')[0] for name in sys.modules.keys() - old} & {'cuda', 'pynvml'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
