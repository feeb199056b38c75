from tests.tensorrt_backend.plans import driver_with_tensorrt


def test_the_backend_meets_the_contract(tmp_path):
    driver = driver_with_tensorrt(tmp_path, major=10)  # The other everyday tests have 11.
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    driver.python("-m", "pytest", *options, "tests/tensorrt_backend/contract_cases.py")
    assert driver.faults() == []
