"""Imports a model's code."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from importlib import machinery
from pathlib import Path
from types import CodeType
from typing import Any

from triton_python_backend_utils import Logger, TritonModelException


class _UncachedLoader(machinery.SourceFileLoader):
    """Neither reads nor writes bytecode.

    That leaves the repository untouched. Bytecode is also checked only by its source's size and
    time in whole seconds, so a quick edit could be missed on a reload.
    """

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _skip_bytecode_under(root: Path) -> None:
    make_finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(entry: str) -> Any:
        path = Path(os.path.normpath(entry))
        # An environment may lie in the model's folder, and its packages need their bytecode.
        in_environment = Path(sys.prefix).is_relative_to(root) and path.is_relative_to(sys.prefix)
        if in_environment or not path.is_relative_to(root):
            raise ImportError
        return make_finder(entry)

    sys.path_hooks.insert(0, hook)


def load_model_class(file: Path, root: Path, backend_folder: str) -> Any:
    """`root` is the model's folder, or a Python-based backend's.

    As in Triton, the file is a module of a package named after its folder ("1.model"), so
    relative imports work, and what lies beside it or in `root` can be imported by name. So can
    what is in the backend's folder or the working directory, but they never shadow a package.
    """
    _skip_bytecode_under(root)
    folder = file.parent
    sys.path += dict.fromkeys([str(folder), str(root), backend_folder, ""])
    package = folder.name if folder.name.isdigit() else "triton_model"
    if (folder / "__init__.py").is_file():
        _run_module(package, folder / "__init__.py")
    else:
        spec = machinery.ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    name = f"{package}.{file.stem}"
    try:
        module = sys.modules.get(name) or _run_module(name, file)
    finally:
        _warn_of_shadowed([*dict.fromkeys([folder, root])])
    setattr(sys.modules[package], file.stem, module)
    if not hasattr(module, "TritonPythonModel"):
        raise TritonModelException(f"{file} does not define the class TritonPythonModel")
    return module.TritonPythonModel


def _warn_of_shadowed(folders: list[Path]) -> None:
    """Of the model's modules that its code imports by a name which leads somewhere else."""
    files = [file for folder in folders for file in folder.glob("*.py") if os.access(file, os.R_OK)]
    packages = [file.parent for folder in folders for file in folder.glob("*/__init__.py")]
    code = b"\n".join(file.read_bytes() for file in files if file.is_file())
    for own in (*files, *packages):
        name = own.stem
        statement = rf"(?m)^\s*(from +|import +([\w. ]+, *)*){name}\b".encode()
        if not (name.isidentifier() and re.search(statement, code)):
            continue
        module = sys.modules.get(name)
        found = getattr(module, "__spec__", None) if module else importlib.util.find_spec(name)
        origin = Path(found.origin) if found and found.origin else own
        if not any(origin.resolve().is_relative_to(each.resolve()) for each in (*folders, own)):
            Logger.log_warn(
                f"{own} is not what `import {name}` gives, which is {origin}; "
                f"rename it, or write `from . import {name}`"
            )


def _run_module(name: str, file: Path) -> Any:
    loader = _UncachedLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
