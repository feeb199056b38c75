import subprocess
import sys

from tests.devices.standin import Driver


def test_the_cuda_api_on_the_stand_in_driver(tmp_path):
    cases = "tests/devices/cuda_cases.py"
    report = Driver(tmp_path).python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases)
    assert "skipped" not in report


def test_importing_the_api_loads_no_nvidia_library():
    script = "import sys, tritoncore.backend.cuda; print({'cuda', 'pynvml'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
