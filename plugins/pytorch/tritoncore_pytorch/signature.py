"""The inputs of an exported or compiled program, and the checks that its shapes call for."""

from collections.abc import Mapping, Sequence
from typing import Any

from tritoncore.backend import ModelConfig
from tritoncore_pytorch.options import invalid
from tritoncore_pytorch.program import Declared, input_names
from tritoncore_pytorch.trees import Path, aliases, bracketed, dotted, position_in


def input_name(path: Path, index: int, argument_names: Sequence[str]) -> str:
    """What an input is called when no config names it. `path` starts at (args, kwargs)."""
    if path[0] == 1:
        return dotted(path[1:])
    if isinstance(position := path[1], int) and position < len(argument_names):
        return dotted((argument_names[position], *path[2:]))
    return f"INPUT__{index}"


def match_inputs(
    config: ModelConfig, paths: Sequence[Path], argument_names: Sequence[str] = ()
) -> dict[str, int]:
    """The leaf of each input that the config has: by name, path or index, and else by order."""
    own = [input_name(path, index, argument_names) for index, path in enumerate(paths)]
    spelt = [bracketed("KWARGS" if path[0] else "ARGS", path[1:]) for path in paths]
    known = aliases(list(zip(own, spelt, strict=True)), paths)
    found = {name: known.get(name, position_in(name)) for name in input_names(config)}
    if len(found) == len(paths) and set(found.values()) == {None}:
        return {name: index for index, name in enumerate(found)}
    matched: dict[str, int] = {}
    for name, index in found.items():
        if index is None or index >= len(paths):
            raise invalid(f"the model has no input '{name}'; it takes {', '.join(own)}")
        if index in matched.values():
            raise invalid(f"two inputs of the config are both the model's '{own[index]}'")
        matched[name] = index
    return matched


def check_inputs(declared: Mapping[str, Declared], inputs: Mapping[str, Any]) -> None:
    seen: dict[str, tuple[str, int]] = {}
    for name, expected in declared.items():
        if (tensor := inputs.get(name)) is None:
            raise invalid(f"input '{name}' is needed: the model was exported with it")
        if (tensor.dtype, tensor.dim()) != (expected.dtype, len(expected.sizes)):
            raise invalid(
                f"input '{name}' is {tensor.dtype} with the shape {list(tensor.shape)}, "
                f"but the model takes {expected.dtype} with {list(expected.shape)}"
            )
        for axis, (given, size) in enumerate(zip(tensor.shape, expected.sizes, strict=True)):
            if given < size.least or (size.most is not None and given > size.most):
                limit = f"at least {size.least}" if given < size.least else f"at most {size.most}"
                raise invalid(
                    f"input '{name}' has the shape {list(tensor.shape)}, but the model takes "
                    f"{limit if size.fixed < 0 else size.fixed} along axis {axis}"
                )
            other, theirs = seen.setdefault(size.symbol, (name, given))
            if size.symbol and given != theirs:
                raise invalid(
                    f"input '{name}' has {given} along axis {axis}, which must match "
                    f"the {theirs} of input '{other}'"
                )


def check_batch_limit(config: ModelConfig, declared: Mapping[str, Declared]) -> None:
    ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
    for tensor in config.input if config.max_batch_size else ():
        sizes = () if tensor.name in ragged else declared[tensor.name].sizes
        if sizes and sizes[0].most is not None and sizes[0].most < config.max_batch_size:
            raise invalid(
                f"max_batch_size is {config.max_batch_size}, but the model was exported for at "
                f"most {sizes[0].most} rows of '{tensor.name}'"
            )
