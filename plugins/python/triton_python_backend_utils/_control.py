"""Loading and unloading other models."""

from __future__ import annotations

from collections.abc import Mapping

from . import _host
from ._errors import printable


def load_model(
    model_name: str, config: str | None = "", files: Mapping[str, bytes] | None = None
) -> None:
    """`config` is JSON. `files` maps "file:<version>/<name>" to content, and needs a `config`."""
    contents = {
        printable(path).removeprefix("file:"): bytes(content)
        for path, content in (files or {}).items()
    }
    text = printable(config) if config else None
    _host.current.ask("load_model", printable(model_name), text, contents or None)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _host.current.ask("unload_model", printable(model_name), bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = printable(model_version or "")
    return bool(_host.current.ask("is_model_ready", printable(model_name), version))


def get_model_dir() -> str:
    """The folder of the model's version. A Python-based backend finds the model's files here."""
    return _host.current.model_dir
