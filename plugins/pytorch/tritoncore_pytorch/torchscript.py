"""TorchScript, with Triton's rules for which input is which argument."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tritoncore.backend import CONFIG_DTYPES, DTYPES, ModelConfig, ModelContext
from tritoncore_pytorch.options import invalid
from tritoncore_pytorch.program import Program, input_names, output_names, pick_outputs
from tritoncore_pytorch.trees import position_in

_DICT = "Dict[str, Tensor]"
_NUMBERS = {"int": int, "float": float, "bool": bool}


class TorchScript(Program):
    def __init__(self, model: ModelContext, path: Path, device: torch.device | None) -> None:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            module: Any = torch.jit.load(path, map_location=device)
        if not module._c._has_method("forward"):
            raise invalid(f"{path.name} has no forward method")
        self.module = module.eval()
        self.input_device = device or torch.device("cpu")
        self._forward = module.forward
        self._outputs = output_names(model.config)
        self._arguments = _Arguments(model.config, module.forward.schema.arguments[1:])

        graph = module.inlined_graph  # A copy, which its nodes do not keep alive.
        nodes = list(_nodes(graph))
        self.keeps_state = any(node.kind() == "prim::SetAttr" for node in nodes)
        if any(map(_was_traced_training, nodes)):
            model.logger.warning(
                "%s was traced in training mode, so its answers vary; call eval() before tracing",
                path.name,
            )

    def __call__(self, inputs: dict[str, Any], /) -> dict[str, Any]:
        return pick_outputs(self._outputs, self._forward(**self._arguments.bind(inputs)))


class _Arguments:
    def __init__(self, config: ModelConfig, arguments: list[Any]) -> None:
        self._signature = f"forward({', '.join(f'{each.name}: {each.type}' for each in arguments)})"
        needed = [each for each in arguments if not each.has_default_value()]
        self._dict = arguments[0].name if arguments and str(arguments[0].type) == _DICT else ""
        self._nones = {each.name: None for each in needed if _is_optional(each)}
        self._places: dict[str, tuple[str, Callable[[Any], Any]]] = {}
        self._needed: list[str] = []

        bound = {self._dict}
        for name, argument in {} if self._dict else self._match(config, arguments).items():
            if argument.name in bound:
                raise invalid(f"two inputs are both the argument '{argument.name}'")
            bound.add(argument.name)
            self._places[name] = argument.name, _converter(config, name, argument)
            if argument in needed and not _is_optional(argument):
                self._needed.append(name)
        for argument in needed:
            if argument.name not in bound and not _is_optional(argument):
                raise invalid(f"the config has no input for '{argument.name}' of {self._signature}")

    def bind(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._dict:
            return {**self._nones, self._dict: inputs}
        if missing := [name for name in self._needed if name not in inputs]:
            raise invalid(f"input '{missing[0]}' is needed by {self._signature}")
        keywords = dict(self._nones)
        for name, value in inputs.items():
            argument, convert = self._places[name]
            keywords[argument] = convert(value)
        return keywords

    def _match(self, config: ModelConfig, arguments: list[Any]) -> Any:
        """The first rule that all the client's inputs follow decides for them all."""
        order = {argument.name: index for index, argument in enumerate(arguments)}
        names, given = input_names(config), [tensor.name for tensor in config.input]
        places: list[int | None] = list(range(len(given)))
        if all(name in order for name in given):
            places = [order[name] for name in given]
        elif None not in map(position_in, given):
            places = list(map(position_in, given))
        places += [order.get(name, position_in(name)) for name in names[len(given) :]]

        matched = {}
        for index, (name, place) in enumerate(zip(names, places, strict=True)):
            if (place := index if place is None else place) >= len(arguments):
                raise invalid(f"input '{name}' is no argument of {self._signature}")
            matched[name] = arguments[place]
        return matched


def _is_optional(argument: Any) -> bool:
    return str(argument.type).startswith("Optional[")


def _converter(config: ModelConfig, name: str, argument: Any) -> Callable[[Any], Any]:
    kind = str(argument.type.getElementType() if _is_optional(argument) else argument.type)
    types = {tensor.name: tensor.data_type for tensor in config.input}
    types |= {state.input_name: state.data_type for state in config.sequence_batching.state}
    for entry in config.sequence_batching.control_input:
        types[entry.name] = entry.control[0].data_type
    is_text = CONFIG_DTYPES.get(types.get(name, 0)) == DTYPES["BYTES"]
    if kind == ("List[str]" if is_text else "Tensor"):
        return lambda value: value
    if (kind == "str" if is_text else kind in _NUMBERS) and config.max_batch_size <= 1:
        return partial(_lone_value, name, _NUMBERS.get(kind, bytes))
    raise invalid(
        f"input '{name}' cannot be the argument '{argument.name}: {kind}'. Numbers go to a Tensor, "
        "and TYPE_STRING to a List[str]; without batching, also to an int, float, bool or str"
    )


def _lone_value(name: str, kind: type, value: Any) -> Any:
    values = value if isinstance(value, list) else value.flatten()
    if len(values) != 1:
        raise invalid(f"input '{name}' must have one element, not {len(values)}")
    return kind(values[0])


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _was_traced_training(node: Any) -> bool:
    """A trace turns `self.training` into a constant, which `eval()` cannot reach."""
    if node.kind() == "aten::dropout":
        return bool(node.inputsAt(1).toIValue() and node.inputsAt(2).toIValue())
    has_statistics = node.kind() == "aten::batch_norm" and not node.inputsAt(3).node().mustBeNone()
    return bool(has_statistics and node.inputsAt(5).toIValue())
