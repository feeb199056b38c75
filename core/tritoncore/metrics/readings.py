"""Triton's GPU and CPU metrics, read when someone scrapes them rather than on a timer."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import psutil

from tritoncore.devices import nvml
from tritoncore.devices.gpus import inventory
from tritoncore.devices.memory import pinned_bytes_in_use, pinned_limit
from tritoncore.metrics.exposition import Family, format_labels

logger = logging.getLogger(__name__)

Reading: TypeAlias = tuple[Family, str, float]
"""With its formatted labels."""

_CPU_BUSY = Family("nv_cpu_utilization", "gauge", "The CPUs' busy share since the last reading")
_MEMORY_TOTAL = Family("nv_cpu_memory_total_bytes", "gauge", "The machine's memory")
_MEMORY_USED = Family("nv_cpu_memory_used_bytes", "gauge", "The machine's memory that is in use")
_PINNED_TOTAL = Family("nv_pinned_memory_pool_total_bytes", "gauge", "Page-locked memory allowed")
_PINNED_USED = Family("nv_pinned_memory_pool_used_bytes", "gauge", "Page-locked memory in use")
_USE = {
    "busy": "nv_%s_utilization",
    "memory_used": "nv_%s_memory_used_bytes",
    "memory_total": "nv_%s_memory_total_bytes",
}
_ENERGY = "nv_energy_consumption"
_GPU_READINGS: dict[str, tuple[str, Callable[[Any, Any], float]]] = {
    "nv_gpu_utilization": (
        "Share of recent time in which the GPU ran a kernel, from 0 to 1",
        lambda api, gpu: api.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    ),
    "nv_gpu_memory_total_bytes": (
        "The GPU's memory, in bytes",
        lambda api, gpu: nvml.memory(gpu).total,
    ),
    "nv_gpu_memory_used_bytes": (
        "GPU memory that any process uses, in bytes",
        lambda api, gpu: nvml.memory(gpu).used,
    ),
    "nv_gpu_power_usage": (
        "The GPU's power draw, in watts",
        lambda api, gpu: api.nvmlDeviceGetPowerUsage(nvml.card_of(gpu)) / 1000,
    ),
    "nv_gpu_power_limit": (
        "The GPU's power limit, in watts",
        lambda api, gpu: api.nvmlDeviceGetPowerManagementLimit(nvml.card_of(gpu)) / 1000,
    ),
    _ENERGY: (
        "Energy that the GPU has used since it was first read, in joules",
        lambda api, gpu: api.nvmlDeviceGetTotalEnergyConsumption(nvml.card_of(gpu)) / 1000,
    ),
}


class DeviceReadings:
    """For any thread but the loop's, as NVML can block. A reading is reused for `interval_ms`."""

    def __init__(self, gpu: bool, cpu: bool, interval_ms: float) -> None:
        self._sources = [self._read_gpus] * gpu + [self._read_cpus] * cpu
        self._interval = interval_ms / 1000
        self._lock = threading.Lock()
        self._read_at = -math.inf
        self._readings: list[Reading] = []
        self._cpu_times = _busy_and_total_time()
        self._first_energy: dict[str, float] = {}
        self._reported: set[tuple[str, str]] = set()

    def read(self) -> list[Reading]:
        with self._lock:
            if self._sources and time.monotonic() - self._read_at >= self._interval:
                self._readings = [reading for source in self._sources for reading in source()]
                self._readings.append((_PINNED_TOTAL, "", pinned_limit()))
                self._readings.append((_PINNED_USED, "", pinned_bytes_in_use()))
                self._read_at = time.monotonic()
            return self._readings

    def use(self) -> list[dict[str, Any]]:
        """The same readings by device, for people."""
        values = {(family.name, labels): value for family, labels, value in self.read()}

        def figures(kind: str, labels: str) -> dict[str, Any]:
            keys = {name: (family % kind, labels) for name, family in _USE.items()}
            return {name: values[key] for name, key in keys.items() if key in values}

        devices = [{"name": "CPU"} | cpu] if (cpu := figures("cpu", "")) else []
        for gpu in inventory().gpus:
            if found := figures("gpu", format_labels({"gpu_uuid": gpu.uuid})):
                devices.append({"name": f"GPU {gpu.ordinal}", "model": gpu.name} | found)
        return devices

    def _read_cpus(self) -> Iterator[Reading]:
        before, self._cpu_times = self._cpu_times, _busy_and_total_time()
        busy, total = (now - then for now, then in zip(self._cpu_times, before, strict=True))
        yield _CPU_BUSY, "", min(max(busy / total, 0), 1) if total > 0 else 0
        memory = psutil.virtual_memory()
        yield _MEMORY_TOTAL, "", memory.total
        yield _MEMORY_USED, "", memory.total - memory.available

    def _read_gpus(self) -> Iterator[Reading]:
        api = nvml.library()
        if api is None:
            return
        handles = {gpu.uuid: nvml.handle(gpu.uuid) for gpu in inventory().gpus}
        for name, (description, read) in _GPU_READINGS.items():
            family = Family(name, "counter" if name == _ENERGY else "gauge", description)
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
                yield family, format_labels({"gpu_uuid": uuid}), value


def _busy_and_total_time() -> tuple[float, float]:
    times = psutil.cpu_times()._asdict()
    # Linux counts guest time as user time too.
    total = sum(seconds for state, seconds in times.items() if not state.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0), total
