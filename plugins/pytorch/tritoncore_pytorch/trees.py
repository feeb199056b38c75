"""The leaves of a call's arguments and of its result, and the names that a config may give them."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from tritoncore.backend import ServingError

Path: TypeAlias = tuple[str | int, ...]
"""The keys and indices that lead to a leaf."""

_NUMBERED = re.compile(r".*?__(\d+)", re.ASCII)


def position_in(name: str) -> int | None:
    """Triton's rule: `INPUT__2` and `mask__2` both mean the third."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) if match else None


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def bracketed(root: str, path: Path) -> str:
    return root + "".join(f"[{key}]" for key in path)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Those that a tensor can carry. A list of strings, or of numbers, is one leaf."""
    items = tree if isinstance(tree, list) else [tree]
    if isinstance(tree, torch.Tensor) or all(isinstance(each, str | int | float) for each in items):
        yield path, tree
    else:
        for key, child in _children(tree):
            yield from leaves(child, (*path, key))


def _children(tree: Any) -> Sequence[tuple[str | int, Any]]:
    if isinstance(tree, Mapping):
        return [(str(key), child) for key, child in tree.items()]
    if isinstance(tree, tuple | list):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return []


def paths_in(serialized_spec: str) -> list[Path]:
    """From a pytree's saved form, which torch can read only with its classes at hand."""

    def walk(node: dict[str, Any], path: Path) -> Iterator[Path]:
        if node["type"] is None:
            yield path
        for key, child in zip(_keys(node), node["children_spec"], strict=True):
            yield from walk(child, (*path, key))

    return list(walk(json.loads(serialized_spec)[1], ()))


def _keys(node: dict[str, Any]) -> Sequence[str | int]:
    count, context = len(node["children_spec"]), node["context"]
    keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else context
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its fields, and then those that are None.
    if isinstance(keys, list) and len(keys) == count:
        return [str(key) for key in keys]
    return range(count)


def output_name(path: Path, index: int) -> str:
    """What an output is called when no config names it."""
    return dotted(path) if any(isinstance(key, str) for key in path) else f"OUTPUT__{index}"


def match_outputs(
    names: Sequence[str], paths: Sequence[Path], by_order: bool, by_number: bool = True
) -> dict[str, int]:
    """Each name's leaf: by key or path, else by its number, else by the order of all the names."""
    known = aliases([(dotted(path), bracketed("RESULT", path)) for path in paths], paths)
    found = {name: known.get(name, position_in(name) if by_number else None) for name in names}
    if None in found.values() and (by_order or len(paths) == len(names) == 1):
        found = {name: index for index, name in enumerate(names)}
    matched = {}
    for name, index in found.items():
        if index is None or index >= len(paths):
            gives = ", ".join(output_name(path, n) for n, path in enumerate(paths[:50]))
            raise ServingError(f"the model has no output '{name}'; it gives {gives or 'none'}")
        matched[name] = index
    return matched


def aliases(full_names: Sequence[Sequence[str]], paths: Sequence[Path]) -> dict[str, int]:
    """Each leaf goes by its full names, and by its last key if no other leaf has that."""
    lasts = [path[-1] if path else None for path in paths]
    short = {
        key: index
        for index, key in enumerate(lasts)
        if isinstance(key, str) and lasts.count(key) == 1
    }
    return short | {name: index for index, names in enumerate(full_names) for name in names}
