"""What the real TensorRT can show without a driver. Its lean runtime is 43 MB, fetched once."""

import os
import subprocess
import sys

from tests.devices.standin import cached_folder
from tests.tensorrt_backend.plans import VERSIONS

SCRIPT = """
import logging, sys, types
import tensorrt_lean_libs, tensorrt_lean_bindings as trt
from tritoncore_tensorrt.library import Library

library = Library(types.SimpleNamespace(config={}, logger=logging.getLogger()))
library.trt = trt
for _ in range(2):
    library._load_plugins(sys.argv[1])
assert trt.get_plugin_registry().load_library(sys.argv[1]) is None, "it was not registered"

trt.ILogger.log(library._make_logger(), trt.ILogger.Severity.ERROR, "the reason")
assert library.failure("it failed").message == "it failed: the reason"
"""


def test_plugins_land_in_the_global_registry_and_errors_reach_the_logger():
    def fill(folder):
        packages = [f"tensorrt-lean-cu13-{part}=={VERSIONS[11]}" for part in ("bindings", "libs")]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, *packages], check=True)

    lean = cached_folder(f"tensorrt-lean-{VERSIONS[11]}-{sys.implementation.cache_tag}", fill)
    command = [sys.executable, "-c", SCRIPT, *lean.glob("*/libnvinfer_vc_plugin.so.*")]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(lean)}, check=True)
