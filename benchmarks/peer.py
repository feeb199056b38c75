"""Installs NVIDIA's builds of Triton and perf_analyzer, to measure against and with.

`python -m benchmarks.peer` prints the folder that holds the two commands.

PyTriton's wheel carries Triton 2.51 with the Python backend alone. It needs Linux on x86-64, glibc
2.35 or later, and a CPython up to 3.13 that was built with a shared libpython.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

SERVER = ["nvidia-pytriton==0.7.0", "onnxruntime"]
# Later clients bring a perf_analyzer that needs glibc 2.38.
CLIENT = "tritonclient==2.51.0"


def commands_folder(given: Path | None = None) -> Path:
    if given:
        for name in ("tritonserver", "perf_analyzer"):
            if not os.access(given / name, os.X_OK):
                sys.exit(f"--peer: {given} has no command {name}")
        return given.absolute()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = cache / "tritoncore" / f"peer-python{sysconfig.get_python_version()}"
    # It is written last, so an interrupted install starts again.
    if not (home / "commands/perf_analyzer").exists():
        _install(home)
    return home / "commands"


def _install(home: Path) -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("NVIDIA's wheels are for Linux on x86-64; give your own commands with --peer DIR")
    print(f"Installing Triton and perf_analyzer in {home}", file=sys.stderr)
    venv.create(home, clear=True, symlinks=True, with_pip=True)
    pip = [str(home / "bin/python"), "-m", "pip", "install", "--quiet"]
    client = home / "client"
    for arguments in (SERVER, ["--no-deps", "--target", str(client), CLIENT]):
        subprocess.run([*pip, *arguments], check=True, stdout=sys.stderr)

    version = sysconfig.get_python_version()
    packages = home / f"lib/python{version}/site-packages"
    triton = packages / "pytriton/tritonserver"
    stub = triton / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        sys.exit(f"this Triton has no Python backend for Python {version}; use 3.13 or earlier")
    stub = stub.replace(triton / "backends/python" / stub.name)
    server, analyzer = triton / "bin/tritonserver", client / "bin/perf_analyzer"
    for program in (stub, server, analyzer):
        program.chmod(0o755)

    # perf_analyzer links two libraries that the server's wheel has under other names.
    (client / "lib").mkdir(exist_ok=True)
    for pattern, name in (("libb64-*", "libb64.so.0d"), ("libcudart-*", "libcudart.so.12")):
        (client / "lib" / name).symlink_to(next(packages.glob(f"nvidia_pytriton.libs/{pattern}")))

    (home / "commands").mkdir()
    _write_command(
        home / "commands/tritonserver",
        [str(server), f"--backend-directory={triton}/backends"],
        PATH=f"{home}/bin{os.pathsep}{os.defpath}",
        PYTHONPATH=str(packages),
        LD_LIBRARY_PATH=sysconfig.get_config_var("LIBDIR"),
    )
    _write_command(
        home / "commands/perf_analyzer", [str(analyzer)], LD_LIBRARY_PATH=str(client / "lib")
    )


def _write_command(path: Path, command: list[str], **environment: str) -> None:
    settings = [f"{name}={value}" for name, value in environment.items()]
    path.write_text(f'#!/bin/sh\nexec {shlex.join(["env", *settings, *command])} "$@"\n')
    path.chmod(0o755)


if __name__ == "__main__":
    print(commands_folder())
