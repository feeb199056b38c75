"""Which of a process's models have a pool of threads, so that threads are not models times CPUs.

ONNX Runtime gives a pool to a session, for the session's whole life. Its one pool for all sessions
cannot be kept from spinning. So only a few models at a time have a session with a pool: large ones
from their load, and any other once its runs prove long, in the place of one that has gone idle.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from tritoncore.backend import ModelContext, ServingError
from tritoncore_onnx.files import read_model_file
from tritoncore_onnx.graph import Graph
from tritoncore_onnx.library import global_pool
from tritoncore_onnx.options import ModelOptions
from tritoncore_onnx.runner import Runner
from tritoncore_onnx.sessions import open_session

MOST_POOLS = 16
_LARGE_BYTES = 1 << 20
_LONG_RUN_SECS = 1e-3
_LONG_RUNS = 3
"""In a row. One alone may have been kept from a core."""
_IDLE_SECS = 30

_holders: WeakSet["SharedSessions"] = WeakSet()
_counting = threading.Lock()
_reopening = threading.Lock()


class SharedSessions:
    """What a model's CPU instances share: a session with a pool, one without, or both.

    A lone batch can use every core of the budget. When every core has a batch of its own a pool
    only gets in the way, so a model with that many instances keeps both.
    """

    def __init__(
        self, model: ModelContext, path: Path, graph: Graph, options: ModelOptions, crowds: bool
    ) -> None:
        self._logger = model.logger
        self._cpus = model.backend.cpu_budget
        self._path, self._graph, self._options = path, graph, options
        self._crowds = crowds
        self._running: set[object] = set()
        self._long_runs = 0
        self._last_run = time.monotonic()
        self._may_grow = self._cpus > 1 and not global_pool.sizes
        self._stamp = read_model_file(path).stamp()
        is_large = sum(size for size, _ in self._stamp) >= _LARGE_BYTES
        if self._may_grow and is_large and self._claim_pool():
            pooled = self._open(self._cpus)
            self._runners = pooled, self._open(1) if crowds else pooled
        else:
            self._runners = (self._open(1),) * 2
        """The usual one, and the one for when every core has a batch."""

    @property
    def has_pool(self) -> bool:
        return self in _holders

    def begin(self, instance: object) -> Runner:
        self._running.add(instance)
        return self._runners[len(self._running) >= self._cpus]

    def end(self, instance: object, started: float) -> None:
        self._running.discard(instance)
        self._last_run = now = time.monotonic()
        self._long_runs = self._long_runs + 1 if now - started > _LONG_RUN_SECS else 0
        if self._long_runs >= _LONG_RUNS and self._may_grow and not self.has_pool:
            self._long_runs = 0
            if _reopening.acquire(blocking=False):
                threading.Thread(target=self._grow, name="onnx pool", daemon=True).start()

    def _open(self, threads: int) -> Runner:
        return Runner(open_session(self._path, self._options, threads), self._graph, self._options)

    def _reopen(self, threads: int) -> Runner | None:
        """None unless it is still the model that was loaded."""
        with suppress(OSError, ServingError):
            if self._stamp == read_model_file(self._path).stamp():
                runner = self._open(threads)
                if self._stamp == read_model_file(self._path).stamp():
                    return runner
        self._may_grow = False
        return None

    def _claim_pool(self) -> bool:
        with _counting:
            if len(_holders) < MOST_POOLS:
                _holders.add(self)
            return self.has_pool

    def _grow(self) -> None:
        try:
            if not (self._claim_pool() or (_free_idle_pool() and self._claim_pool())):
                return
            if pooled := self._reopen(self._cpus):
                self._runners = pooled, self._runners[1] if self._crowds else pooled
                self._logger.info("its runs are long, so it now has %d threads", self._cpus)
            else:
                self._drop_claim()
        finally:
            _reopening.release()

    def _drop_claim(self) -> None:
        with _counting:
            _holders.discard(self)

    def idle_secs(self) -> float:
        """0 if it cannot give up its pool."""
        return 0 if self._running or not self._may_grow else time.monotonic() - self._last_run

    def shrink(self) -> bool:
        plain = self._runners[1] if self._crowds else self._reopen(1)
        if plain:
            self._runners = plain, plain
            self._drop_claim()
        return plain is not None


def _free_idle_pool() -> bool:
    with _counting:
        idlest = max(_holders, key=SharedSessions.idle_secs, default=None)
    return idlest is not None and idlest.idle_secs() > _IDLE_SECS and idlest.shrink()
