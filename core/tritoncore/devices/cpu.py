"""The CPU budget: how many threads the server may keep busy.

It counts logical CPUs. Libraries that size their pools by physical cores leave half of a machine
with hyper-threading idle, and those that ignore the mask or the quota oversubscribe a container.
"""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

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
    online = _count_cpus(_read(root / "sys/devices/system/cpu/online")) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else online
    quotas = [quota for folder in _cgroup_folders(root) if (quota := _quota(folder))]
    return CpuLimits(max(online, allowed), allowed, min(quotas, default=None))


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's CPU cgroup and its visible ancestors, since each of their quotas binds."""
    groups: dict[str, PurePosixPath] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)

    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or not filesystem or filesystem[0] not in groups:
            continue
        if filesystem[0] == "cgroup" and "cpu" not in filesystem[-1].split(","):
            continue
        folder = root / mount[4].lstrip("/")
        yield folder
        # A container mounts only its own part of the tree, which mount[3] names.
        group = groups[filesystem[0]]
        if group.is_relative_to(mount[3]) and ".." not in group.parts:
            for part in group.relative_to(mount[3]).parts:
                folder /= part
                yield folder


def _quota(folder: Path) -> float | None:
    fields = _read(folder / "cpu.max").split() or [
        _read(folder / "cpu.cfs_quota_us"),
        _read(folder / "cpu.cfs_period_us"),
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


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
