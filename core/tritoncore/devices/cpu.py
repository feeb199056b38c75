"""The CPU budget: how many threads the server may keep busy.

It counts logical CPUs. Libraries that size their pools by physical cores leave half of a machine
with hyper-threading idle, and those that ignore the mask or the quota oversubscribe a container.
"""

import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tritoncore.devices.cgroups import cgroup_folders, read_or_empty

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CpuLimits:
    online: int
    """The machine's logical CPUs."""
    allowed: int
    """Those in the affinity mask."""
    quota: float | None
    """The tightest cgroup quota over this process, in CPUs."""

    @property
    def budget(self) -> int:
        return self.allowed if self.quota is None else min(self.allowed, math.ceil(self.quota))

    def describe(self) -> str:
        quota = "no cgroup quota" if self.quota is None else f"a cgroup quota of {self.quota:g}"
        return f"{self.allowed} of {self.online} logical CPUs in the affinity mask, {quota}"


def cpu_budget(override: int = 0) -> int:
    """Derives the budget, unless `--cpu-budget` gave one, and logs it."""
    limits = cpu_limits()
    if override <= 0:
        logger.info("CPU budget: %d (%s)", limits.budget, limits.describe())
        return limits.budget
    level = logging.WARNING if override > limits.budget else logging.INFO
    logger.log(level, "CPU budget: %d, set by --cpu-budget (%s)", override, limits.describe())
    return override


def cpu_limits(root: Path = Path("/")) -> CpuLimits:
    """`root` is where /proc and /sys are found."""
    online = (
        _count_cpus(read_or_empty(root / "sys/devices/system/cpu/online")) or os.cpu_count() or 1
    )
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else online
    quotas = [quota for folder in cgroup_folders("cpu", root) if (quota := _quota(folder))]
    return CpuLimits(max(online, allowed), allowed, min(quotas, default=None))


def _quota(folder: Path) -> float | None:
    fields = read_or_empty(folder / "cpu.max").split() or [
        read_or_empty(folder / "cpu.cfs_quota_us"),
        read_or_empty(folder / "cpu.cfs_period_us"),
    ]
    # No limit reads "max" under v2 and -1 under v1.
    with suppress(ValueError):
        runtime, period = map(int, fields)
        if runtime > 0 and period > 0:
            return runtime / period
    return None


def _count_cpus(ranges: str) -> int:
    """Counts a list such as "0-3,8"; 0 if it is not one."""
    try:
        bounds = [part.split("-") for part in ranges.split(",")]
        return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in bounds)
    except ValueError:
        return 0
