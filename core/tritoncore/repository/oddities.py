"""What is odd about a repository's files, though it stops no load. Everything here blocks.

`serve` logs these warnings, and `check` reports them.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tritoncore.config.defaults import FORMATS
from tritoncore.config.problems import FieldPath, Problem, Severity
from tritoncore.config.schema import ModelConfig, ModelOutput
from tritoncore.errors import ServingError
from tritoncore.repository import folders
from tritoncore.repository.folders import CONFIG_FILE

_MEANT_AS_VERSION = re.compile(r"(?:v|version[-_]?)?(\d+)", re.IGNORECASE)
_MEANT_AS_CONFIG = re.compile(r".*\.pbtx.*|config\.(pb_?te?xt|prototxt|txtpb|txt|pb)\s*", re.I)


def of_repository(root: Path) -> str:
    """Why the folder that was given as a repository seems to be something else, or ""."""
    with suppress(OSError):
        names = folders.model_names(root)
        if any(folders.has_model_parts(root / name) for name in names):
            return ""
        if folders.has_model_parts(root):
            return f"it is itself a model's folder; give its parent, {root.parent}"
        if any((root / known.file_name).exists() for known in FORMATS):
            return "it holds a model's file; a repository holds MODEL/1/ for each model"
        for name in names:
            inner = root / name
            if any(folders.has_model_parts(inner / each) for each in folders.model_names(inner)):
                return f"its models are one level further down; give {inner}"
    return ""


def stray_names(folder: Path, source: Path | None) -> Iterator[Problem]:
    """What was surely meant for the server, which will not see it. `source` is the config read."""
    for path in sorted(folder.iterdir()):
        version = _MEANT_AS_VERSION.fullmatch(path.name)
        if path.is_dir() and version and not folders.is_version(path.name):
            message = f"the folder '{path.name}' is ignored: a version is a plain number"
            yield _warning(message, f"rename it to {int(version[1])}")
        if path.is_dir() and version and (path / CONFIG_FILE).exists():
            fix = "remove it" if source else f"move it up, to {folder / CONFIG_FILE}"
            yield _warning(f"'{path.name}/{CONFIG_FILE}' is ignored: no version has its own", fix)
        if source:
            continue
        if path.name == CONFIG_FILE:
            what = "a folder" if path.is_dir() else "a link that leads nowhere"
            yield _warning(f"{CONFIG_FILE} is ignored: it is {what}", "make it a file")
        elif _MEANT_AS_CONFIG.fullmatch(path.name) and not path.name.startswith("."):
            yield _warning(f"'{path.name}' is ignored", f"rename it to {CONFIG_FILE}")
        elif path.name == "configs" and (unread := sorted(path.glob("*.pbtxt"))):
            fix = f"use --model-config-name={unread[0].stem}, or add a {CONFIG_FILE}"
            yield _warning(f"'configs/{unread[0].name}' is ignored, so there is no config", fix)


def of_labels(folder: Path, config: ModelConfig) -> Iterator[Problem]:
    try:
        labels = folders.read_labels(folder, config)
    except ServingError:
        return  # That is an error, which the load reports.
    for index, output in enumerate(config.output):
        if (lines := labels.get(output.name)) is None:
            continue
        field, file = ("output", index, "label_filename"), f"'{output.label_filename}'"
        if garbled := [n for n, line in enumerate(lines, 1) if "\ufffd" in line or "\0" in line]:
            message = f"line {garbled[0]} of {file} is not UTF-8, so clients get a garbled label"
            yield _warning(message, "save the file as UTF-8", field)
        if (classes := _class_count(output)) and classes != len(lines):
            message = f"{file} has {len(lines)} labels, but '{output.name}' has {classes} classes"
            yield _warning(message, "give each class one line, in order, and nothing else", field)


def _class_count(output: ModelOutput) -> int | None:
    sizes = [size for size in output.dims if size > 1]
    return sizes[0] if len(sizes) == 1 and output.dims[-1] != -1 else None


def _warning(message: str, fix: str, field: FieldPath = ()) -> Problem:
    return Problem(Severity.WARNING, message, fix, field=field)
