from tests.devices.standin import Driver


def test_device_tensors_on_the_stand_in_driver(tmp_path):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    report = Driver(tmp_path).python("-m", "pytest", *options, "tests/onnx_backend/device_cases.py")
    assert "skipped" not in report
