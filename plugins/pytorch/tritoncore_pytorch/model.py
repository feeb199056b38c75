"""A model version: its config, its process's switches, and the programs that instances run."""

import importlib
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from tritoncore.backend import ModelContext, ServingError, read_options
from tritoncore_pytorch.aoti import Compiled, Package
from tritoncore_pytorch.files import Format, locate
from tritoncore_pytorch.options import Options, Parameters, invalid
from tritoncore_pytorch.program import Program
from tritoncore_pytorch.torchscript import TorchScript

_MISSING_CODE = re.compile(r"Unknown builtin op|failed to resolve|Could not find schema|namedtuple")


class TorchModel:
    def __init__(self, model: ModelContext) -> None:
        if model.config.model_transaction_policy.decoupled:
            raise invalid("a PyTorch model gives one response to a request; it cannot be decoupled")
        self.context = model
        self.parameters = Parameters.read(model)
        self.options = read_options(Options, model.config)
        self._lock = threading.Lock()
        self._shared: WeakValueDictionary[object, Program] = WeakValueDictionary()
        self._read: dict[Path, torch.export.ExportedProgram] = {}
        """What was read to complete the config, for the first instance to take."""

    def prepare(self) -> None:
        model = self.context
        path, found = locate(model)
        if found is Format.CODE or self.options.imports:
            self._import_code()
        _set_switches(model, self.parameters)
        with _explaining(path, found):
            self._complete_config(path, found)
        if model.is_check:
            self.open(path, found, None if found is Format.AOTI else torch.device("cpu"))

    def open(self, path: Path, found: Format, device: torch.device | None) -> Program:
        """Without a device, the weights stay where they were saved."""
        with self._lock, _explaining(path, found):
            program = self._shared.get((path, device)) or self._load(path, found, device)
            # A package runs one call at a time, so its instances could not share it.
            if program.is_pure or (self.parameters.shares_weights and found is not Format.AOTI):
                self._shared[path, device] = program
            return program

    def close(self) -> None:
        """Forgets the folder's modules, for a process that goes on to other models."""
        if (folder := str(self.context.directory)) in sys.path:
            sys.path.remove(folder)
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder + "/"):
                    del sys.modules[name]

    def _import_code(self) -> None:
        if (folder := str(self.context.directory)) not in sys.path:
            sys.path.append(folder)
        for name in self.options.imports:
            try:
                importlib.import_module(name)
            except ImportError as error:
                raise invalid(f"tritoncore.imports cannot import '{name}': {error}") from None

    def _complete_config(self, path: Path, found: Format) -> None:
        model = self.context
        if found is Format.EXPORTED:
            from tritoncore_pytorch import exported  # It takes seconds to import torch's exporter.

            program = self._read[path] = exported.load(path)
            exported.Interface(model, program).complete(model)
        elif not (model.config.input and model.config.output):
            raise invalid(
                f"{path.name} is {found.value}, which does not say enough about its tensors, so "
                "the config must list its inputs and outputs. Only torch.export.save writes a "
                "file that needs no config"
            )
        elif found is Format.AOTI:
            Package(model, path).complete(model)

    def _load(self, path: Path, found: Format, device: torch.device | None) -> Program:
        model = self.context
        if found is Format.TORCHSCRIPT:
            return TorchScript(model, path, device)
        if found is Format.AOTI:
            return Compiled(model, path, device)
        if found is Format.EXPORTED:
            from tritoncore_pytorch import exported

            program = self._read.pop(path, None) or exported.load(path)
            self._read.clear()
            return exported.Exported(model, program, device)
        from tritoncore_pytorch.python_runtime import PythonRuntime

        return PythonRuntime(model, path, device, self.parameters)


@contextmanager
def _explaining(path: Path, found: Format) -> Iterator[None]:
    try:
        yield
    except ServingError:
        raise
    except Exception as error:
        text = str(error).strip()
        advice = (
            "; if it needs operators or types from a package, name that in the parameter "
            "tritoncore.imports"
            if _MISSING_CODE.search(text)
            else ""
        )
        raise invalid(
            f"torch {torch.__version__} cannot load {path.name}, which is {found.value}{advice}. "
            f"{type(error).__name__}: {text[:2000]}"
        ) from error


def _set_switches(model: ModelContext, parameters: Parameters) -> None:
    for value, switch in (
        (parameters.jit_executor, "_jit_set_profiling_executor"),
        (parameters.jit_profiling, "_jit_set_profiling_mode"),
        (parameters.tensor_fuser, "_jit_set_texpr_fuser_enabled"),
    ):
        if value is not None:
            getattr(torch._C, switch)(value)
    if parameters.avoids_cudnn:
        torch.backends.cudnn.enabled = False
    if parameters.inter_op_threads not in (0, torch.get_num_interop_threads()):
        try:
            torch.set_num_interop_threads(parameters.inter_op_threads)
        except RuntimeError:
            message = "its inter-op thread count has no effect: its process already has %d"
            model.logger.warning(message, torch.get_num_interop_threads())
