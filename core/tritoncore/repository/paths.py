"""Keeps the names and paths that come from a client inside the folder that they belong to.

The checks are on the text. Symbolic links are followed: no client can make one, and operators
rely on them, as in a Hugging Face cache or a mounted ConfigMap.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from tritoncore.config.rules.model import named_files
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import invalid

MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY/"
BATCH_STRATEGY_PATH = "TRITON_BATCH_STRATEGY_PATH"
_LONGEST_NAME = 255
_FORBIDDEN = re.compile(r"[/\\\x00\ud800-\udfff]")


def is_plain_name(name: str) -> bool:
    """Whether it names one entry of a folder."""
    return (
        name not in ("", ".", "..")
        and not _FORBIDDEN.search(name)
        and len(name.encode()) <= _LONGEST_NAME
    )


def check_model_name(name: str) -> None:
    if not is_plain_name(name):
        raise invalid(
            f"{name!r:.300} is not a model name; a name is that of one folder in the "
            f"repository, with no slash and at most {_LONGEST_NAME} bytes"
        )


def stays_inside(relative: str) -> bool:
    # Windows' rules take both kinds of slash for separators, so they are the stricter.
    path = PureWindowsPath(relative)
    return bool(path.parts) and not path.anchor and all(map(is_plain_name, path.parts))


def inside(folder: Path, relative: str, what: str) -> Path:
    if not stays_inside(relative):
        raise invalid(
            f"{what} is {relative!r:.300}; it must be a relative path that stays inside the "
            "model's folder"
        )
    return folder / relative


def check_client_config(config: ModelConfig, trusted: ModelConfig) -> None:
    """Refuses paths that lead out of the model's folder, unless the operator's config has them."""
    allowed = set(_outside_paths(trusted))
    for field, path in _outside_paths(config):
        if (field, path) not in allowed:
            raise invalid(
                f"{field} is {path!r:.300}; a config in a load request cannot name a path outside "
                "the model's folder, so set it in the model's config.pbtxt"
            )


def _outside_paths(config: ModelConfig) -> Iterator[tuple[str, str]]:
    for where, _, path in named_files(config):
        if not stays_inside(path):
            yield str(where[0] if where[0] == "cc_model_filenames" else where[-1]), path

    for key in ("EXECUTION_ENV_PATH", BATCH_STRATEGY_PATH):
        path = config.parameters[key].string_value if key in config.parameters else ""
        anchored = path.startswith(MODEL_DIRECTORY) or key == BATCH_STRATEGY_PATH
        if path and not (anchored and stays_inside(path.removeprefix(MODEL_DIRECTORY))):
            yield key, path

    # Runtimes resolve these against the server's working directory.
    yield from (("op_library_filename", p) for p in config.model_operations.op_library_filename)
    accelerators = config.optimization.execution_accelerators
    for each in (*accelerators.gpu_execution_accelerator, *accelerators.cpu_execution_accelerator):
        for key, value in each.parameters.items():
            if key.endswith(("_path", "_paths", "_dir", "_prefix", "_table_name")):
                yield key, value
