"""Triton's GPU and CPU metrics, read when someone scrapes them rather than on a timer."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from tritoncore.devices import nvml
from tritoncore.devices.gpus import inventory
from tritoncore.devices.memory import PINNED_LIMIT, pinned_bytes_in_use

logger = logging.getLogger(__name__)

_ENERGY = "nv_energy_consumption"
_GPU_READINGS: dict[str, tuple[str, Callable[[Any, Any], float]]] = {
    "nv_gpu_utilization": (
        "Share of recent time in which the GPU ran a kernel, from 0 to 1",
        lambda api, gpu: api.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    ),
    "nv_gpu_memory_total_bytes": (
        "The GPU's memory, in bytes",
        lambda api, gpu: api.nvmlDeviceGetMemoryInfo(gpu).total,
    ),
    "nv_gpu_memory_used_bytes": (
        "GPU memory that any process uses, in bytes",
        lambda api, gpu: api.nvmlDeviceGetMemoryInfo(gpu).used,
    ),
    "nv_gpu_power_usage": (
        "The GPU's power draw, in watts",
        lambda api, gpu: api.nvmlDeviceGetPowerUsage(gpu) / 1000,
    ),
    "nv_gpu_power_limit": (
        "The GPU's power limit, in watts",
        lambda api, gpu: api.nvmlDeviceGetPowerManagementLimit(gpu) / 1000,
    ),
    _ENERGY: (
        "Energy that the GPU has used since it was first read, in joules",
        lambda api, gpu: api.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    ),
}


class DeviceCollector:
    """A prometheus_client collector. Any thread may call it; NVML can block, so not the loop's.

    A reading is reused for `interval_ms`.
    """

    def __init__(self, gpu: bool, cpu: bool, interval_ms: float) -> None:
        self._gpu = gpu
        self._cpu = cpu
        self._interval = interval_ms / 1000
        self._lock = threading.Lock()
        self._read_at = -math.inf
        self._families: list[Metric] = []
        self._cpu_times = _busy_and_total_time()
        self._first_energy: dict[str, float] = {}
        self._reported: set[tuple[str, str]] = set()

    def describe(self) -> list[Metric]:
        """Keeps a registry from calling `collect`, and so starting CUDA, to learn the names."""
        return []

    def collect(self) -> list[Metric]:
        with self._lock:
            if time.monotonic() - self._read_at >= self._interval:
                self._families = [
                    *(self._read_gpus() if self._gpu else ()),
                    *(self._read_cpus() if self._cpu else ()),
                    *_read_pinned_pool(),
                ]
                self._read_at = time.monotonic()
            return self._families

    def _read_cpus(self) -> Iterator[Metric]:
        before, self._cpu_times = self._cpu_times, _busy_and_total_time()
        busy, total = (now - then for now, then in zip(self._cpu_times, before, strict=True))
        yield GaugeMetricFamily(
            "nv_cpu_utilization",
            "Busy share of the machine's CPUs since the last reading, from 0 to 1",
            min(max(busy / total, 0), 1) if total > 0 else 0,
        )
        memory = psutil.virtual_memory()
        yield GaugeMetricFamily(
            "nv_cpu_memory_total_bytes", "The machine's memory, in bytes", memory.total
        )
        yield GaugeMetricFamily(
            "nv_cpu_memory_used_bytes",
            "The machine's memory that is in use, in bytes",
            memory.total - memory.available,
        )

    def _read_gpus(self) -> Iterator[Metric]:
        api = nvml.library()
        if api is None:
            return
        handles = {gpu.uuid: nvml.handle(gpu.uuid) for gpu in inventory().gpus}
        for name, (description, read) in _GPU_READINGS.items():
            family = Metric(name, description, "counter" if name == _ENERGY else "gauge")
            for uuid, handle in handles.items():
                if handle is None:
                    continue
                try:
                    value = read(api, handle)
                except api.NVMLError as error:
                    if (name, uuid) not in self._reported:
                        self._reported.add((name, uuid))
                        logger.warning("NVML gives no %s for %s: %s", name, uuid, error)
                    continue
                if name == _ENERGY:
                    value -= self._first_energy.setdefault(uuid, value)
                family.add_sample(name, {"gpu_uuid": uuid}, value)
            if family.samples:
                yield family


def _read_pinned_pool() -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "nv_pinned_memory_pool_total_bytes",
        "The most page-locked memory that copies to and from GPUs may hold, in bytes",
        PINNED_LIMIT,
    )
    yield GaugeMetricFamily(
        "nv_pinned_memory_pool_used_bytes",
        "Page-locked memory that tensors hold, in bytes",
        pinned_bytes_in_use(),
    )


def _busy_and_total_time() -> tuple[float, float]:
    times = psutil.cpu_times()._asdict()
    # Linux counts guest time as user time too.
    total = sum(seconds for state, seconds in times.items() if not state.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0), total
