"""Triton's Python runtime: a file that defines an `nn.Module`, with its weights beside it."""

import importlib.util
import inspect
import itertools
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError

from tritoncore.backend import ModelContext, read_options
from tritoncore_pytorch.files import Format, weights_beside
from tritoncore_pytorch.options import Options, Parameters, invalid
from tritoncore_pytorch.program import Program, input_names, output_names, pick_outputs

_numbers = itertools.count()


class PythonRuntime(Program):
    def __init__(
        self, model: ModelContext, path: Path, device: torch.device | None, parameters: Parameters
    ) -> None:
        module = _module_class(model, path)()
        if weights := weights_beside(path):
            _load_weights(module, *weights)
        elif module.state_dict():
            model.logger.warning(
                "there is no %s.pt or %s.safetensors, so the weights are as %s made them",
                *(path.stem, path.stem, path.name),
            )
        module = (module.to(device) if device else module).eval()
        self.module = self._eager = module
        self.input_device = device or next(module.parameters(), torch.empty(0)).device
        self._run = torch.compile(module, **parameters.compile_keywords)
        self._logger = model.logger
        self._inputs, self._outputs = input_names(model.config), output_names(model.config)
        self._arguments = list(inspect.signature(module.forward).parameters)
        self._by_name = set(self._inputs) <= set(self._arguments)

    def __call__(self, inputs: dict[str, Any], /) -> dict[str, Any]:
        given = {n: _texts(n, v) if isinstance(v, list) else v for n, v in inputs.items()}
        arguments = [] if self._by_name else [given.pop(name, None) for name in self._inputs]
        while arguments and arguments[-1] is None:
            arguments.pop()
        try:
            result = self._run(*arguments, **given)
        except (BackendCompilerFailed, InductorError) as error:
            reason = str(error).strip().partition("\n")[0]
            self._logger.warning("it runs uncompiled, since torch.compile failed: %s", reason)
            self._run = self._eager
            result = self._run(*arguments, **given)
        return pick_outputs(self._outputs, result, by_number=False)


def _texts(name: str, values: list[bytes]) -> list[str]:
    try:
        return [value.decode() for value in values]
    except UnicodeDecodeError as error:
        raise invalid(f"input '{name}' must be UTF-8: {error}") from None


def _module_class(model: ModelContext, path: Path) -> type[torch.nn.Module]:
    spec = importlib.util.spec_from_file_location(f"tritoncore_model_{next(_numbers)}", path)
    assert spec and spec.loader
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    classes = {
        name: member
        for name, member in inspect.getmembers(source, inspect.isclass)
        if issubclass(member, torch.nn.Module) and not member.__module__.startswith("torch.nn")
    }
    own = [name for name, member in classes.items() if member.__module__ == spec.name]
    asked = read_options(Options, model.config).module_class
    choices = [asked] if asked else own or list(classes)
    if not choices or choices[0] not in classes:
        raise invalid(
            f"{path.name} has no subclass of nn.Module{f' named {asked}' if asked else ''}. "
            'If it defines a TritonPythonModel, write backend: "python" and no runtime'
        )
    if len(choices) > 1:
        message = "it serves %s, the first of %s; tritoncore.module_class names another"
        model.logger.warning(message, choices[0], ", ".join(choices))
    return classes[choices[0]]


def _load_weights(module: torch.nn.Module, path: Path, found: Format) -> None:
    if found is Format.SAFETENSORS:
        safetensors.torch.load_model(module, path)
        return
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise invalid(
            f"{path.name} holds other objects than tensors, and loading those can run any code; "
            "save model.state_dict() alone"
        ) from None
    # A training checkpoint keeps them beside the optimiser's state.
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(weights, Mapping) and isinstance(weights.get(key), Mapping):
            weights = weights[key]
    module.load_state_dict(weights)
