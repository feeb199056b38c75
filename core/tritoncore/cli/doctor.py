"""`tritoncore doctor`: what a server would find on this machine, and what is wrong with it."""

import argparse
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata

from tritoncore.backend.fitting import hooks_of
from tritoncore.backend.hooks import BackendHooks
from tritoncore.devices.cpu import cpu_limits
from tritoncore.devices.driver import call
from tritoncore.devices.gpus import inventory
from tritoncore.devices.trials import gpu_problem
from tritoncore.errors import ServingError
from tritoncore.plugins import BACKENDS

# These backends import their libraries only when a model needs them.
_LIBRARIES = {"onnxruntime": "onnxruntime", "pytorch": "torch", "tensorrt": "tensorrt"}
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if it finds a problem."


def run(options: argparse.Namespace) -> int:
    packages = {
        re.sub(r"[-_.]+", "-", package.name).lower(): package.version
        for package in metadata.distributions()
        if package.name
    }
    print(
        f"tritoncore {packages.get('tritoncore', '(not installed)')}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )

    backends: list[str] = []
    problems: list[str] = []
    for name in BACKENDS.names():
        try:
            backends.append(f"{name}: {(state := _examine(name))}")
            if state.startswith("ok"):
                problems += _gpu_problems(name)
        except ServingError as error:
            backends.append(f"{name}: broken")
            problems.append(error.message)
    _section("Backends", backends or ["none; try `pip install ./plugins/onnx ./plugins/python`"])

    found = inventory()
    driver_version = call("cuDriverGetVersion") if found.gpus else 0
    driver = f"The driver supports CUDA {driver_version // 1000}.{driver_version % 1000 // 10}"
    _section("GPUs", [*found.describe().splitlines(), *([driver] if found.gpus else [])])

    limits = cpu_limits()
    settings = [f"{name}={os.environ[name]!r}" for name in _THREAD_VARIABLES if name in os.environ]
    _section("CPUs", [f"Budget: {limits.budget} ({limits.describe()})", *settings])

    problems += conflicts(packages, driver_version // 1000)
    _section("Problems", problems or ["none found"])
    return 1 if problems else 0


def conflicts(packages: Mapping[str, str], driver_major: int) -> Iterator[str]:
    """`packages` maps names to versions. `driver_major` is the driver's CUDA, or 0 without one."""
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        yield (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's "
            "files; run `pip uninstall onnxruntime onnxruntime-gpu`, then install one of them"
        )
    elif driver_major and "onnxruntime" in packages:
        yield (
            "there is a GPU, but the onnxruntime package cannot use it; replace it with "
            "onnxruntime-gpu, or give ONNX models KIND_CPU"
        )
    if driver_major and packages.get("torch", "").endswith("+cpu"):
        yield "there is a GPU, but this torch is the CPU build; install one for CUDA to use it"
    builds = sorted(name for name in packages if re.fullmatch(r"tensorrt-cu\d+-bindings", name))
    if len(builds) > 1:
        yield f"{' and '.join(builds)} overwrite each other's files; keep one"
    if _major(packages.get("pynvml", "12")) < 12:
        yield "the old pynvml package hides nvidia-ml-py; run `pip uninstall pynvml`"
    needs = {name: int(re.findall(r"\d+", name)[0]) for name in builds}
    for name in ("cuda-bindings", "nvidia-cuda-runtime"):
        needs[name] = _major(packages.get(name, "0"))
    for name, major in needs.items():
        if 0 < driver_major < major:
            yield (
                f"{name} is for CUDA {major}, but the driver supports only CUDA {driver_major}; "
                f"update the driver, or install the build for CUDA {driver_major}"
            )


def _examine(name: str) -> str:
    """Raises if the backend, or a library that is installed for it, cannot be imported."""
    what = BACKENDS.describe(name)
    hooks_of(BACKENDS.load(name), BackendHooks, "tritoncore_instance", what)
    if (library := _LIBRARIES.get(name)) is None:
        return "ok"
    # In a process of its own, since a broken native library can crash on import.
    result = subprocess.run(
        [sys.executable, "-P", "-c", f"import {library}; print({library}.__version__)"],
        env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},
        capture_output=True,
        text=True,
    )
    if result.returncode == 0:
        return f"ok, with {library} {result.stdout.split()[-1]}"
    reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
    if reason.endswith(f"No module named '{library}'"):
        return f"its models cannot load until the {library} package is installed"
    raise ServingError(f"{what} needs {library}, which cannot be imported: {reason}")


def _gpu_problems(name: str) -> Iterator[str]:
    trial = getattr(BACKENDS.load(name), "GPU_TRIAL", "")
    for gpu in inventory().gpus:
        if problem := gpu_problem(trial, gpu):
            yield f"the backend '{name}' cannot use GPU {gpu.ordinal}: {problem}"


def _major(version: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", version)) else 0


def _section(title: str, lines: list[str]) -> None:
    print(f"\n{title}", *lines, sep="\n  ")
