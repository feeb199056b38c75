"""What the instances of one model share: its code, its environment, and completing its config."""

import ast
import asyncio
import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tritoncore_worker
from tritoncore.backend import (
    Code,
    ModelContext,
    ServingError,
    config_to_dict,
    parse_config_json,
)
from tritoncore.ipc import (
    Child,
    InputMemory,
    Launch,
    during_load,
    on_loop,
    pool_variables,
    portable,
)
from tritoncore_python.environments import Environments
from tritoncore_python.options import BackendOptions, ModelOptions

_BOOT = Path(tritoncore_worker.__file__).with_name("boot.py")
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
        self._spare: tuple[Launch, Child] | None = None
        """The worker that completed the config."""
        self._stack = ExitStack()
        self._environment = self._stack.enter_context(
            shared.environments.use(self.options.environment, self.directory.parent)
        )
        self.input_memory = InputMemory(context.backend.services.loop)

    def launch(self, model_file: Path, threads: int) -> Launch:
        backend = self.context.backend
        file, root = self._code(model_file)
        variables = pool_variables(backend) | self._environment.variables()
        variables.setdefault("PYTHONIOENCODING", "utf-8:backslashreplace")
        variables["TRITONCORE_PORTABLE_IPC"] = str(Path(portable.__file__).parent)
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
        return Launch([*self._environment.command(), "-u", str(_BOOT)], variables, settings)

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
        if not (_may_complete_config(self._code(model_file)[0]) or self.context.is_check):
            return
        # If this guess is right, the same process goes on to be the first instance.
        count = sum(group.count or 1 for group in config.instance_group) or 1
        launch = self.launch(model_file, max(1, self.context.backend.cpu_budget // count))
        ask = partial(self._ask_for_config, launch, json.dumps(config_to_dict(config)))
        services = self.context.backend.services
        text = on_loop(services, during_load(self.context, ask, self._log_spare_stacks))
        if text is not None:
            config.CopyFrom(parse_config_json(text))

    async def _ask_for_config(self, launch: Launch, config: str) -> str | None:
        self._spare = launch, await self.start_worker(launch)
        completed: str | None = await self.command(self._spare[1], "auto_complete_config", config)
        return completed

    def _log_spare_stacks(self) -> None:
        if self._spare:
            self._spare[1].log_stacks()

    async def start_worker(self, launch: Launch) -> Child:
        spare, self._spare = self._spare, None
        if spare and spare[1].usable and spare[0] == launch:
            return spare[1]
        if spare:
            await spare[1].kill()
        context = self.context
        worker = await Child.start(
            launch, self.input_memory, context.backend.services, context.logger
        )
        if context.memory_limit_bytes:
            worker.process.limit_memory(context.memory_limit_bytes)
        return worker

    async def command(self, worker: Child, step: str, argument: object) -> Any:
        """Runs a step of the load, within the model's timeout."""
        limit = self.options.initialize_timeout_secs
        try:
            async with asyncio.timeout(limit or None):
                return await worker.command(step, argument)
        except TimeoutError:
            self.give_up(worker, step, limit)
        await asyncio.shield(worker.ended)
        raise ServingError(
            f"{step} ran past its timeout of {limit:g} s "
            "(tritoncore.initialize_timeout_secs); the log shows where it was"
        )

    def give_up(self, worker: Child, step: str, limit: float) -> None:
        if worker.usable:
            message = "%s has run past its timeout of %g s; its stack follows"
            self.context.logger.error(message, step, limit)
            worker.log_stacks()
            worker.replace(f"{step} ran past its timeout of {limit:g} s")

    def close(self) -> None:
        with self._stack:
            on_loop(self.context.backend.services, self._close())

    async def _close(self) -> None:
        if self._spare:
            await self._spare[1].kill()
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
