"""Opens ONNX Runtime sessions, and shares them so that instances do not multiply threads.

A model's CPU instances share one session, whose pool spans the CPU budget: a lone batch can use
every core. When there are instances enough to give each core a batch of its own, that pool only
gets in the way, so such a model has a second session, without one, for those times.
"""

import threading
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from tritoncore.backend import Code, InstanceContext, ServingError
from tritoncore_onnx.library import advise_on_cuda, global_pool, ort, preload_cuda
from tritoncore_onnx.options import CUDA, OPENVINO, TENSORRT, ModelOptions

Session: TypeAlias = Any


def open_session(
    path: Path, options: ModelOptions, threads: int, device_id: int | None = None
) -> Session:
    """Gives a session that has every provider asked for, or raises."""
    providers = options.providers(device_id)
    _require([name for name, _ in providers], ort.get_available_providers())
    if device_id is not None:
        preload_cuda()
    try:
        # With its fallback on, ONNX Runtime answers a provider's error by moving to the CPU.
        session = ort.InferenceSession(
            path, options.for_session(threads), providers, enable_fallback=0
        )
    except Exception as error:  # ONNX Runtime's errors have no closer base.
        where = "" if device_id is None else f" on GPU {device_id}"
        raise ServingError(f"ONNX Runtime cannot load {path.name}{where}: {error}") from None
    # Even with it off, a provider whose libraries are missing is dropped without an error.
    _require([name for name, _ in providers], session.get_providers())
    return session


def _require(wanted: list[str], present: list[str]) -> None:
    if CUDA in wanted and CUDA not in present:
        missing, advice = "CUDA", advise_on_cuda()
    elif TENSORRT in wanted and TENSORRT not in present:
        missing, advice = "TensorRT", "it needs TensorRT 10's libraries on the library path"
    elif OPENVINO in wanted and OPENVINO not in present:
        missing, advice = "OpenVINO", "install onnxruntime-openvino, or remove the accelerator"
    else:
        return
    raise ServingError(
        f"ONNX Runtime's {missing} provider did not load: {advice}", Code.UNAVAILABLE
    )


class Sessions:
    """The sessions of one model version. Each closes when its last instance drops it."""

    def __init__(self, options: ModelOptions) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._shared: WeakValueDictionary[tuple[Path, int], Session] = WeakValueDictionary()

    def open(self, instance: InstanceContext, path: Path) -> tuple[Session, Session]:
        """The instance's usual session, and the one for when every core has a batch already."""
        asked = self._options.threads.intra_op
        budget = instance.model.backend.cpu_budget
        log = instance.model.logger.info
        if instance.kind == "GPU" or (asked and not global_pool.sizes):
            # A GPU instance needs its own stream; a user's count is for each instance.
            threads = asked or instance.threads
            session = open_session(path, self._options, threads, instance.device_id)
            log("%s runs on %s with %s", instance.name, session.get_providers()[0], _pool(threads))
            return session, session
        pooled = self._share(path, budget)
        log("%s runs on the CPU, sharing %s", instance.name, _pool(budget))
        if instance.threads > 1 or global_pool.sizes:
            return pooled, pooled
        return pooled, self._share(path, 1)

    def _share(self, path: Path, threads: int) -> Session:
        with self._lock:
            session = self._shared.get((path, threads))
            if session is None:
                session = self._shared[path, threads] = open_session(path, self._options, threads)
            return session


def _pool(threads: int) -> str:
    if global_pool.sizes:
        return f"the global pool of {global_pool.sizes[0]} intra-op threads"
    return f"{threads} intra-op thread{'s' * (threads != 1)}"
