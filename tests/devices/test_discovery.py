"""Discovery and metrics, through the real cuda-bindings and pynvml."""

import json

import pytest

from tests.devices.standin import FAST, SLOW, Driver

SCRIPT = """
import json
from tritoncore.devices.gpus import inventory
from tritoncore.metrics.readings import DeviceReadings

def read(collector):
    return {" ".join([f.name, *labels.split('"')[1::2]]): v for f, labels, v in collector.read()}

eager, lazy = DeviceReadings(True, False, 0), DeviceReadings(True, True, 1e9)
print(json.dumps([inventory().describe(), read(eager), read(eager), read(lazy) == read(lazy)]))
"""


@pytest.fixture
def look(tmp_path):
    def look(**variables):
        driver = Driver(tmp_path, **variables)
        findings = json.loads(driver.python("-c", SCRIPT))
        assert not driver.events(), "looking must not create a context"
        return findings

    return look


def test_cards_are_joined_by_uuid_and_a_missing_reading_costs_one_series(look):
    text, first, second, reused = look()
    assert text.splitlines()[:2] == [
        f"GPU 0: Stand-in Fast, {FAST}, compute capability 8.6, NVML index 1",
        f"GPU 1: Stand-in Slow, {SLOW}, compute capability 7.5, NVML index 0",
    ]
    assert {name: value for name, value in first.items() if "GPU-" in name} == {
        f"nv_gpu_utilization {FAST}": 0.25,
        f"nv_gpu_utilization {SLOW}": 0.5,
        f"nv_gpu_memory_total_bytes {FAST}": 2**30,
        f"nv_gpu_memory_total_bytes {SLOW}": 2**30,
        f"nv_gpu_memory_used_bytes {FAST}": 2**20,
        f"nv_gpu_memory_used_bytes {SLOW}": 2**21,
        f"nv_gpu_power_usage {FAST}": 70.5,
        f"nv_gpu_power_limit {FAST}": 300,
        f"nv_energy_consumption {FAST}": 0,
    }
    assert second[f"nv_energy_consumption {FAST}"] == 2
    assert reused


def test_a_hidden_card_is_named_with_the_variable_that_hides_it(look):
    text, readings, *_ = look(CUDA_VISIBLE_DEVICES="1")
    assert text.splitlines()[:3] == [
        f"GPU 0: Stand-in Slow, {SLOW}, compute capability 7.5, NVML index 0",
        f"Hidden from CUDA by CUDA_VISIBLE_DEVICES: Stand-in Fast, {FAST}, NVML index 1",
        "CUDA_VISIBLE_DEVICES='1'",
    ]
    assert not any(FAST in name for name in readings)


def test_a_mig_slice_has_the_name_that_selects_it(look):
    name = SLOW.replace("GPU", "MIG")
    text, readings, *_ = look(STANDIN_MIG="1", CUDA_VISIBLE_DEVICES=name)
    assert text.startswith(f"GPU 0: Stand-in Slow, {name}, compute capability 7.5, NVML index 0")
    assert readings[f"nv_gpu_memory_used_bytes {name}"] == 3 << 20


def test_without_nvml_the_gpus_are_still_usable(look):
    text, readings, *_ = look(STANDIN_NO_NVML="1")
    assert text.count("NVML index unknown") == 2
    assert not any("GPU-" in name for name in readings)
