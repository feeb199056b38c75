"""Whether a backend's libraries can run on a card: only running them there tells.

A trial is a Python program. It gets a process of its own that sees that card alone, so that neither
its libraries nor its CUDA context stay behind, and a crash is just one more reason.
"""

import os
import re
import subprocess
import sys
import threading

from tritoncore.devices.gpus import Gpu

TORCH_TRIAL = """
import sys, torch
if not torch.backends.cuda.is_built():
    sys.exit(f"torch {torch.__version__} is the CPU build; for one with CUDA, run: "
             "pip uninstall torch && pip install torch")
try:
    (torch.ones(2, device="cuda") + 1).cpu()
except RuntimeError as error:
    sys.exit(f"torch {torch.__version__} cannot run on it: {str(error).splitlines()[0]}")
"""

_LIMIT_SECS = 120
# These pass, so they must not send a model to the CPU. Its own load meets them, or does not.
_PASSING = re.compile(r"out of memory|busy or unavailable|ALLOC_FAILED|Failed to allocate")
_lock = threading.Lock()
_verdicts: dict[tuple[str, str], str] = {}


def gpu_problem(trial: str, gpu: Gpu) -> str:
    """Empty if there is none. The first call for each compute capability can take seconds."""
    if not trial:
        return ""
    key = trial, gpu.compute_capability
    with _lock:
        if key not in _verdicts:
            _verdicts[key] = _run(trial, gpu)
        return _verdicts[key]


def _run(trial: str, gpu: Gpu) -> str:
    variables = {
        "CUDA_VISIBLE_DEVICES": gpu.uuid,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
    }
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", trial],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LIMIT_SECS,
        )
    except subprocess.TimeoutExpired:
        return ""
    if result.returncode == 0 or _PASSING.search(result.stderr):
        return ""
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
