"""TensorRT itself: importing it, its log, its plugins, and reading plans."""

import ctypes
import logging
import os
import threading
from collections import deque
from pathlib import Path
from typing import Any

from tritoncore.backend import BackendContext, Code, ServingError
from tritoncore_tensorrt.options import switch

_LEVELS = {"INTERNAL_ERROR": logging.ERROR, "ERROR": logging.ERROR, "WARNING": logging.WARNING}
_registered: set[str] = set()


class _RecentErrors(threading.local):
    def __init__(self) -> None:
        self.messages: deque[str] = deque(maxlen=3)


class Library:
    """Shared by all TensorRT models. Any thread may use it, with a GPU current."""

    trt: Any = None
    logger: Any = None

    def __init__(self, backend: BackendContext) -> None:
        settings = backend.config
        self.plugins = [path for path in settings.get("plugins", "").split(";") if path]
        self._cache_directory = settings.get("plan-cache-directory", "")
        self._host_code_allowed = switch(settings, "version-compatible")
        self._log = backend.logger
        self._errors = _RecentErrors()
        self._lock = threading.Lock()
        self._started = False
        for name in ("coalesce-request-input", "execution-policy"):
            if name in settings:
                self._log.warning("--backend-config=tensorrt,%s has no effect", name)

    @property
    def cache_directory(self) -> Path:
        if self._cache_directory:
            return Path(self._cache_directory)
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return Path(home, "tritoncore", "tensorrt")

    def start(self) -> None:
        """Call it only once a GPU is known to exist: without a driver, TensorRT can crash."""
        with self._lock:
            if self._started:
                return
            if self.logger is None:
                self.trt = _import_tensorrt()
                # TensorRT keeps the first logger that it is given, for the life of the process.
                self.logger = self._make_logger()
            if not self.trt.init_libnvinfer_plugins(self.logger, ""):
                raise self.failure("TensorRT's own plugins could not be registered")
            for path in self.plugins:
                self._load_plugins(path)
            self._started = True
            self._log.info("TensorRT %s", self.trt.__version__)

    def failure(self, what: str, code: Code = Code.INTERNAL) -> ServingError:
        """TensorRT reports a failure as None or False, and the reason only in its log."""
        reasons = "; ".join(self._errors.messages)
        self._errors.messages.clear()
        return ServingError(f"{what}: {reasons}" if reasons else what, code)

    def deserialize(self, plan: Any, source: Path) -> tuple[Any, Any]:
        """Gives an engine on the current GPU, and the runtime that must outlive it."""
        with self._lock:
            runtime = self.create("Runtime")
            runtime.engine_host_code_allowed = self._host_code_allowed
            engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise self.failure(
                f"TensorRT {self.trt.__version__} cannot load {source}. A plan works only with the "
                "TensorRT version and the kind of GPU that built it, and needs its plugins; "
                "rebuild it, or supply model.onnx in its place",
                Code.INVALID_ARGUMENT,
            )
        return engine, runtime

    def create(self, factory: str) -> Any:
        """A "Runtime" or a "Builder"."""
        self._errors.messages.clear()
        try:
            return getattr(self.trt, factory)(self.logger)
        except TypeError:  # How the bindings report a null pointer.
            raise self.failure(f"TensorRT could not create its {factory}") from None

    def _load_plugins(self, path: str) -> None:
        try:
            # Older libraries register their plugins as they load; newer ones wait to be asked.
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise ServingError(f"cannot load the TensorRT plugin library {path}: {error}") from None
        waits = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
        if waits and path not in _registered:
            # The global registry: a runtime's own is seen by no other. It takes a library once.
            if self.trt.get_plugin_registry().load_library(path) is None:
                raise self.failure(f"TensorRT refused the plugin library {path}")
            _registered.add(path)

    def _make_logger(self) -> Any:
        base, errors, log = self.trt.ILogger, self._errors, self._log

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                level = _LEVELS.get(severity.name, logging.DEBUG)
                if level == logging.ERROR:
                    errors.messages.append(message)
                log.log(level, "%s", message)

        return Logger()


def _import_tensorrt() -> Any:
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise ServingError(
            f"TensorRT cannot be imported ({error}); install it with "
            "pip install 'tensorrt>=10.1,<12'",
            Code.UNAVAILABLE,
        ) from None
    if not (10, 1) <= tuple(map(int, tensorrt.__version__.split(".")[:2])) < (12, 0):
        raise ServingError(
            f"TensorRT {tensorrt.__version__} is installed, but this backend needs 10.1 to 11",
            Code.UNSUPPORTED,
        )
    return tensorrt
