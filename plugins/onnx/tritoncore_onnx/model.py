"""A model version and its instances."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from tritoncore.backend import Batch, Instance, InstanceContext, ModelContext
from tritoncore.backend.cuda import release_idle_memory
from tritoncore_onnx.gpu import GpuInstance
from tritoncore_onnx.library import global_pool
from tritoncore_onnx.options import ModelOptions, invalid
from tritoncore_onnx.pools import SharedSessions
from tritoncore_onnx.runner import Runner
from tritoncore_onnx.sessions import open_session
from tritoncore_onnx.signature import describe

FILENAME = "model.onnx"
_MOST_GPU_THREADS = 4
"""For the few nodes that run on the CPU."""


class OnnxModel:
    """What the instances of one model version share."""

    def __init__(self, model: ModelContext) -> None:
        config = model.config
        if config.model_transaction_policy.decoupled:
            raise invalid("an ONNX model gives one response to a request; it cannot be decoupled")
        names = [config.default_model_filename or FILENAME, *config.cc_model_filenames.values()]
        name = next((name for name in names if (model.directory / name).exists()), names[0])
        self.options = ModelOptions(model)
        self.graph = describe(model, _locate(model.directory / name), self.options)
        self._lock = threading.Lock()
        self._shared: WeakValueDictionary[Path, SharedSessions] = WeakValueDictionary()

    def share(self, instance: InstanceContext, path: Path) -> SharedSessions:
        """They close when the last instance drops them."""
        with self._lock:
            sessions = self._shared.get(path)
            if sessions is None:
                crowds = instance.threads == 1
                sessions = SharedSessions(instance.model, path, self.graph, self.options, crowds)
                self._shared[path] = sessions
            return sessions


@contextmanager
def open_instance(instance: InstanceContext) -> Iterator[Instance]:
    if instance.kind != "GPU":
        with closing(CpuInstance(instance)) as on_cpu:
            yield on_cpu
        return
    model: OnnxModel = instance.model.state
    threads = model.options.threads.intra_op or min(instance.threads, _MOST_GPU_THREADS)
    path = _locate(instance.model_file)
    try:
        with closing(GpuInstance(instance, path, model.graph, model.options, threads)) as opened:
            log = instance.model.logger.info
            log("%s runs on %s with %s", instance.name, opened.provider, _pool(threads))
            yield opened.pipeline.serve(opened.execute)
    finally:
        release_idle_memory()


class CpuInstance:
    def __init__(self, instance: InstanceContext) -> None:
        model: OnnxModel = instance.model.state
        path, log = _locate(instance.model_file), instance.model.logger.info
        threads = model.options.threads.intra_op
        self._sessions: SharedSessions | Runner
        if threads and not global_pool.sizes:
            # A user's count is for each instance.
            session = open_session(path, model.options, threads)
            self._sessions = Runner(session, model.graph, model.options)
            log("%s runs on %s with %s", instance.name, session.get_providers()[0], _pool(threads))
        else:
            self._sessions = shared = model.share(instance, path)
            threads = instance.model.backend.cpu_budget if shared.has_pool else 1
            log("%s runs on the CPU, sharing %s", instance.name, _pool(threads))

    def execute(self, requests: Batch) -> None:
        sessions = self._sessions
        if isinstance(sessions, Runner):
            sessions.run_batch(requests)
            return
        started = time.monotonic()
        try:
            sessions.begin(self).run_batch(requests)
        finally:
            sessions.end(self, started)

    def close(self) -> None:
        """Frees the sessions now, on this thread, whoever still refers to the instance."""
        del self._sessions


def _pool(threads: int) -> str:
    if global_pool.sizes:
        return f"the global pool of {global_pool.sizes[0]} intra-op threads"
    return f"{threads} intra-op thread{'s' * (threads != 1)}"


def _locate(path: Path) -> Path:
    """A model with external weights may be a folder that holds the graph and its weights."""
    file = path / FILENAME if path.is_dir() else path
    if not file.is_file():
        others = sorted(other.name for other in file.parent.glob("*.onnx"))
        advice = (
            f'; rename {others[0]}, or set default_model_filename: "{others[0]}"' if others else ""
        )
        raise invalid(f"there is no {file.name} in {file.parent}{advice}")
    return file
