"""Reading a model repository's folders. Everything here blocks, and nothing is loaded."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tritoncore.config.options import TRAFFIC, traffic_of
from tritoncore.config.problems import config_error
from tritoncore.config.schema import ModelConfig
from tritoncore.config.source import decode_text
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.repository.paths import inside
from tritoncore.sources import Fingerprint
from tritoncore.tensors import DATATYPES, Array, DType, from_raw

CONFIG_FILE = "config.pbtxt"
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
# What file systems, archivers and file servers leave, beside names that start with a dot.
_NOT_MODELS = {
    "__pycache__",
    "lost+found",
    "__macosx",
    "@eadir",
    "@recycle",
    "@recently-snapshot",
    "#recycle",
    "#snapshot",
    "~snapshot",
    "$recycle.bin",
    "system volume information",
    "network trash folder",
    "temporary items",
}


class FileStamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int


def stamp(status: os.stat_result) -> FileStamp:
    # The change time catches a copy that preserved the size and modification time.
    return FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def model_names(repository: Path) -> list[str]:
    with os.scandir(repository) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and is_listed(entry.name))


def is_listed(folder_name: str) -> bool:
    return not folder_name.startswith(".") and folder_name.lower() not in _NOT_MODELS


def config_path(folder: Path, config_name: str = "") -> Path | None:
    """The file that `--model-config-name` selects, else config.pbtxt, else None."""
    custom = [folder / "configs" / f"{config_name}.pbtxt"] if config_name else []
    return next((path for path in [*custom, folder / CONFIG_FILE] if path.is_file()), None)


def version_numbers(folder: Path) -> list[int]:
    return sorted(
        int(path.name) for path in folder.iterdir() if is_version(path.name) and path.is_dir()
    )


def has_model_parts(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() or bool(version_numbers(folder))


def is_version(folder_name: str) -> bool:
    return _VERSION.fullmatch(folder_name) is not None


def version_file_names(folder: Path) -> list[str]:
    """What the newest version's folder holds, from which a backend can be inferred."""
    newest = version_numbers(folder)[-1:]
    return sorted(path.name for number in newest for path in (folder / str(number)).iterdir())


def select_versions(config: ModelConfig, available: Sequence[int]) -> list[int]:
    """The versions that the config's policy or its split of traffic asks for, in rising order."""
    chosen, split = _by_policy(config, available), traffic_of(config)
    if absent := sorted(split.keys() - {*available, *chosen}):
        message = f"'{TRAFFIC}' names version {absent[0]}, but the folder has {list(available)}"
        raise config_error(("parameters", TRAFFIC), message, "add that version, or take it out")
    return sorted({*chosen, *split})


def _by_policy(config: ModelConfig, available: Sequence[int]) -> list[int]:
    policy = config.version_policy
    if not available and config.HasField("ensemble_scheduling"):
        # Git and object stores drop an ensemble's version folder, because it is empty.
        available = [1]
    if not available:
        raise invalid(
            "its folder has no version; put the model's files in a folder named by a number, "
            f"such as {config.name}/1/"
        )
    if policy.HasField("all"):
        return list(available)
    if not policy.HasField("specific"):
        return list(available[-(policy.latest.num_versions or 1) :])
    chosen = sorted(set(policy.specific.versions).intersection(available))
    if not chosen:
        raise invalid(
            f"its version_policy asks for the versions {list(policy.specific.versions)}, "
            f"but its folder has {list(available)}"
        )
    return chosen


def read_labels(folder: Path, config: ModelConfig) -> dict[str, list[str]]:
    """The class labels of each output that has a `label_filename`."""
    labels = {}
    for output in config.output:
        if output.label_filename:
            what = f"the label_filename of output '{output.name}'"
            text = decode_text(read_file(folder, output.label_filename, what), "replace")
            lines = labels[output.name] = text.split("\n")
            while lines and not lines[-1].strip():
                lines.pop()
    return labels


def read_file(folder: Path, relative: str, what: str) -> bytes:
    """Reads a file that a config names. `what` says which field does, for errors."""
    try:
        return inside(folder, relative, what).read_bytes()
    except OSError as error:
        raise invalid(f"cannot read '{relative}', {what}: {error.strerror}") from None


def read_tensor(folder: Path, relative: str, what: str, dtype: DType, shape: list[int]) -> Array:
    """A file in the protocol's raw layout. As in Triton, numbers may be followed by more."""
    raw = read_file(folder, relative, what)
    if not dtype.hasobject:
        if len(raw) < (size := math.prod(shape) * dtype.itemsize):
            raise invalid(
                f"'{relative}', {what}, has {len(raw)} bytes, but {DATATYPES[dtype]} with the "
                f"shape {shape} takes {size}"
            )
        raw = raw[:size]
    try:
        return from_raw(relative, DATATYPES[dtype], shape, raw)
    except ServingError as error:
        raise invalid(f"cannot use {what}: {error.message}") from None


def identity(folder: Path) -> tuple[int, int]:
    """Unlike a resolved path, it is right for a folder in another mount namespace too."""
    status = folder.stat()
    return status.st_dev, status.st_ino


def fingerprint(folder: Path) -> Fingerprint:
    try:
        return dict(_stamps(folder, "", frozenset()))
    except OSError as error:
        raise ServingError(
            f"cannot read {error.filename}: {error.strerror}", Code.UNAVAILABLE
        ) from None


def _stamps(folder: Path, prefix: str, above: frozenset[object]) -> Iterator[tuple[str, object]]:
    real = identity(folder)
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name != "__pycache__"]
    for entry in entries:
        path = prefix + entry.name
        try:
            if entry.is_dir():
                # Not the folder's own time, which a new __pycache__ would change.
                yield path + "/", None
                yield from _stamps(Path(entry.path), path + "/", above | {real})
            else:
                yield path, stamp(entry.stat())
        except OSError:
            # A dangling link, or a file that is going. If it matters, the load will say so.
            yield path, None
