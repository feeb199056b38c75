"""A stand-in NVIDIA driver with two cards. It is for child processes only: a library stays loaded,
and every later test in this process would see its GPUs.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
FAST = "GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"
SLOW = "GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb"


def cached_folder(name, fill):
    """A folder under .cache that `fill` makes once. It appears whole, even in a parallel run."""
    folder = ROOT / ".cache" / name
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "folder")
            partial.mkdir()
            fill(partial)
            try:
                partial.rename(folder)
            except OSError:
                assert folder.exists()
    return folder


def compile_library(source, target):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in libraries need Linux and a C compiler")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-Bsymbolic,-soname,{target.name}"]
    subprocess.run(["cc", *flags, source, "-o", target, "-lpthread", "-ldl"], check=True)


@cache
def libraries():
    def fill(folder):
        compile_library(HERE / "cuda.c", folder / "libcuda.so.1")
        compile_library(HERE / "nvml.c", folder / "libnvidia-ml.so.1")

    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]")))
    return cached_folder(f"standin-{hashlib.sha256(sources).hexdigest()[:12]}", fill)


class Driver:
    """The environment that gives a process the stand-in, and what the stand-in then saw."""

    def __init__(self, folder, **variables):
        self._log = Path(folder) / "driver.log"
        self._log.touch()
        self.env = {
            "LD_LIBRARY_PATH": str(libraries()),
            "STANDIN_LOG": str(self._log),
            "CUDA_VISIBLE_DEVICES": "0,1",
            **variables,
        }

    def events(self):
        return Counter(self._log.read_text().splitlines())

    def faults(self, kinds=("violation", "leak")):
        return [line for line in self.events() if line.startswith(kinds)]

    def python(self, *arguments, status=0):
        """Runs Python on the stand-in, and gives its output."""
        result = subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, **self.env},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout
