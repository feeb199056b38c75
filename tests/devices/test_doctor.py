import pytest

from tests.devices.standin import FAST, Driver
from tritoncore.cli.doctor import conflicts


def test_it_shows_backends_gpus_and_cpus_and_why_an_import_fails(tmp_path):
    info = tmp_path / "cracked-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: cracked\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[tritoncore.backends]\ncracked = cracked\n")
    (tmp_path / "cracked.py").write_text("import an_absent_library")
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.11 is missing')")
    driver = Driver(tmp_path, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="1")
    report = driver.python("-m", "tritoncore", "doctor", status=1)
    for words in (
        "cracked: broken",
        "No module named 'an_absent_library'",
        "libnvinfer.so.11 is missing",
        "onnxruntime: ok, with onnxruntime 1.",
        "python: ok",
        "the backend 'onnxruntime' cannot use GPU 0: ONNX Runtime",
        "GPU 0: Stand-in Slow",
        f"Hidden from CUDA by CUDA_VISIBLE_DEVICES: Stand-in Fast, {FAST}",
        "Budget: ",
    ):
        assert words in report


@pytest.mark.parametrize(
    ("packages", "driver_major", "words"),
    [
        ({"onnxruntime": "1", "onnxruntime-gpu": "1"}, 0, "both installed"),
        ({"onnxruntime": "1"}, 13, "cannot use it"),
        ({"tensorrt-cu12-bindings": "10", "tensorrt-cu13-bindings": "10"}, 13, "keep one"),
        ({"pynvml": "11.5.0"}, 0, "hides nvidia-ml-py"),
        ({"cuda-bindings": "13.5.1"}, 12, "only CUDA 12"),
        ({"tensorrt-cu13-bindings": "11.4"}, 12, "only CUDA 12"),
    ],
)
def test_known_conflicts(packages, driver_major, words):
    (problem,) = conflicts(packages, driver_major)
    assert words in problem


def test_a_sound_installation_has_none():
    assert not list(conflicts({"onnxruntime": "1", "cuda-bindings": "13.5.1"}, 0))
    assert not list(conflicts({"onnxruntime-gpu": "1", "cuda-bindings": "12.9"}, 13))
