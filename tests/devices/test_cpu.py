"""The CPU budget and the memory limit, on made-up /proc and /sys trees."""

import logging
import os

import psutil
import pytest

from tritoncore.devices.cgroups import memory_limit
from tritoncore.devices.cpu import cpu_budget, cpu_limits

V2 = "30 23 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = """\
31 25 0:27 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
32 25 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 25 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(cpus, files=(), allowed=None):
        tree = {"sys/devices/system/cpu/online": f"0-{cpus - 1}\n", **dict(files)}
        for cpu in range(cpus):
            siblings = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            tree[siblings] = f"{cpu % (cpus // 2)},{cpu % (cpus // 2) + cpus // 2}\n"
        for name, text in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        mask = set(range(allowed or cpus))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: mask, raising=False)
        return cpu_limits(tmp_path)

    return make


def v2(quotas, group="/", top="/"):
    files = {f"sys/fs/cgroup/{folder}/cpu.max": text for folder, text in quotas.items()}
    return {"proc/self/cgroup": f"0::{group}\n", "proc/self/mountinfo": V2.format(top=top), **files}


def v1(quota, folder=".", group="/", top="/"):
    return {
        "proc/self/cgroup": f"5:cpuset:/\n4:cpu,cpuacct:{group}\n0::/\n",
        "proc/self/mountinfo": V1.format(top=top),
        f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us": f"{quota}\n",
        f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us": "100000\n",
    }


@pytest.mark.parametrize("cpus", [8, 16, 64])
@pytest.mark.parametrize("files", [{}, v2({".": "max 100000\n"}), v1(-1)], ids=["none", "v2", "v1"])
def test_every_logical_cpu_counts_without_a_limit(machine, cpus, files):
    limits = machine(cpus, files)
    assert (limits.online, limits.budget, limits.quota) == (cpus, cpus, None)


@pytest.mark.parametrize("cpus", [8, 16, 64])
@pytest.mark.parametrize(
    ("files", "allowed", "budget"),
    [
        ({}, 3, 3),
        (v2({".": "400000 100000\n"}), None, 4),
        (v2({".": "400000 100000\n"}), 2, 2),
        (v2({".": "125000 50000\n"}), None, 3),
        (v2({".": "1000 100000\n"}), None, 1),
        (v2({"pod": "500000 100000", "pod/app": "700000 100000"}, "/pod/app"), None, 5),
        (v2({"pod": "max 100000", "pod/app": "700000 100000"}, "/pod/app"), None, 7),
        (v2({".": "600000 100000", "other": "100000 100000"}, "/../other"), None, 6),
        (v2({".": "rubbish"}), 5, 5),
        (v1(600000, "docker/abc", "/docker/abc"), None, 6),
        (v1(200000, ".", "/docker/abc", top="/docker/abc"), None, 2),
    ],
)
def test_the_tightest_limit_wins(machine, cpus, files, allowed, budget):
    assert machine(cpus, files, allowed).budget == budget


def test_the_flag_overrides_and_both_are_logged(caplog):
    with caplog.at_level(logging.INFO, "tritoncore.devices.cpu"):
        assert cpu_budget(0) == cpu_limits().budget
        assert cpu_budget(4096) == 4096
    derived, given = caplog.records
    assert "logical CPUs" in derived.message
    assert (given.levelname, "--cpu-budget" in given.message) == ("WARNING", True)


@pytest.mark.parametrize(
    ("mount", "group", "file"),
    [
        ("cgroup2 cgroup2 rw", "0::", "memory.max"),
        ("cgroup cgroup rw,memory", "4:memory:", "memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_is_the_tightest_over_the_process(machine, tmp_path, mount, group, file):
    machine(2)
    assert memory_limit(tmp_path) == psutil.virtual_memory().total
    files = {
        "proc/self/cgroup": f"{group}/pod/server\n",
        "proc/self/mountinfo": f"30 23 0:26 / /sys/fs/cgroup rw - {mount}",
        f"sys/fs/cgroup/pod/{file}": "268435456\n",
        f"sys/fs/cgroup/pod/server/{file}": "max\n",
    }
    machine(2, files)
    assert memory_limit(tmp_path) == 256 << 20
