"""What the instances of one model share: its code, its environment, and completing its config."""

import ast
import asyncio
import json
from collections.abc import Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tritoncore.backend import (
    Code,
    ModelContext,
    ServingError,
    config_to_dict,
    parse_config_json,
)
from tritoncore_python.environments import Environments
from tritoncore_python.input_memory import InputMemory
from tritoncore_python.options import BackendOptions, ModelOptions
from tritoncore_python.process import Launch
from tritoncore_python.worker import Worker

T = TypeVar("T")

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


@dataclass(frozen=True)
class SharedState:
    options: BackendOptions
    environments: Environments


class PythonModel:
    """Made, completed and closed on a loading thread."""

    def __init__(self, context: ModelContext) -> None:
        shared: SharedState = context.backend.state
        self.context = context
        self.backend_options = shared.options
        self.options = ModelOptions.read(context)
        self.directory = context.directory.absolute()
        self._spare: Worker | None = None
        self._stack = ExitStack()
        self._environment = self._stack.enter_context(
            shared.environments.use(self.options.environment, self.directory.parent)
        )
        self.input_memory = InputMemory(context.backend.services.loop)

    def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.context.backend.services.loop).result()

    def launch(self, model_file: Path, threads: int) -> Launch:
        backend = self.context.backend
        file, root = self._code(model_file)
        variables = self._environment.variables()
        variables.setdefault("PYTHONIOENCODING", "utf-8:backslashreplace")
        # The other libraries fall back on OpenMP's variable, so a user who set it has set them all.
        if "OMP_NUM_THREADS" not in variables:
            for name in _THREAD_POOLS:
                variables.setdefault(name, str(threads))
        settings: dict[str, str | int] = {
            "file": str(file),
            "root": str(root),
            "backend_folder": str(backend.directory.absolute() / backend.name),
            "model_dir": str(self.directory),
            "device_inputs": self.options.device_inputs,
            "window_bytes": backend.services.stream_window.nbytes,
        }
        return Launch(self._environment.command(), variables, settings)

    def _code(self, model_file: Path) -> tuple[Path, Path]:
        """The file that defines the model's class, and the folder that is its code's root."""
        backend = self.context.backend
        if backend.name == "python":
            places = [(model_file.absolute(), self.directory.parent)]
        else:
            # A Python-based backend. Triton looks for a runtime in the same places.
            name = self.context.config.runtime or "model.py"
            if Path(name).name != name:
                raise ServingError(f"runtime '{name}' must be a file name", Code.INVALID_ARGUMENT)
            folders = [backend.directory / backend.name]
            if self.context.config.runtime:
                folders[:0] = self.directory, self.directory.parent
            places = [(folder / name, folder) for folder in folders]
        for file, root in places:
            if file.is_file():
                return file, root
        raise ServingError(
            f"{places[-1][0]} does not exist; it must define the class TritonPythonModel",
            Code.INVALID_ARGUMENT,
        )

    def complete_config(self) -> None:
        config = self.context.config
        model_file = self.directory / (config.default_model_filename or "model.py")
        if config.cc_model_filenames and not model_file.is_file():
            return
        if not _may_complete_config(self._code(model_file)[0]):
            return
        # If this guess is right, the same process goes on to be the first instance.
        count = sum(group.count or 1 for group in config.instance_group) or 1
        launch = self.launch(model_file, max(1, self.context.backend.cpu_budget // count))
        text = self.on_loop(self._ask_for_config(launch, json.dumps(config_to_dict(config))))
        if text is not None:
            config.CopyFrom(parse_config_json(text))

    async def _ask_for_config(self, launch: Launch, config: str) -> str | None:
        self._spare = await Worker.start(launch, self.input_memory, self.context)
        limit = self.options.initialize_timeout_secs
        completed: str | None = await self._spare.command("complete", config, limit)
        return completed

    async def start_worker(self, launch: Launch) -> Worker:
        spare, self._spare = self._spare, None
        if spare and spare.usable and spare.launch == launch:
            return spare
        if spare:
            await spare.kill()
        return await Worker.start(launch, self.input_memory, self.context)

    def close(self) -> None:
        with self._stack:
            self.on_loop(self._close())

    async def _close(self) -> None:
        if self._spare:
            await self._spare.kill()
        self.input_memory.close()


def _may_complete_config(file: Path) -> bool:
    """False only for a plain class, written out in the file, that lacks the method."""
    source = file.read_bytes()
    if b"auto_complete_config" in source:
        return True
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return True  # Perhaps the syntax of a newer Python than the server's.
    return source.count(b"TritonPythonModel") != 1 or not any(
        isinstance(node, ast.ClassDef)
        and node.name == "TritonPythonModel"
        and not (node.bases or node.keywords or node.decorator_list)
        for node in statements
    )
