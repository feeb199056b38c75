"""One model file, served as if it were a repository. All methods block."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from google.protobuf import text_format

from tritoncore.config import read_config
from tritoncore.config.defaults import FORMATS
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.plugins import BACKENDS
from tritoncore.repository import folders
from tritoncore.sources import Fingerprint


class FileStore:
    """The file's folder stands in for version 1, so weights and modules beside it are found.

    A config.pbtxt counts if it is beside the file, or above the version folder that holds it.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self._file = file = Path(location).absolute()
        self._backend = _backend_for(file)
        in_version = folders.is_version(file.parent.name)
        self._home = file.parent.parent if in_version else file.parent
        self._config = self._home / folders.CONFIG_FILE
        name = self._home.name if in_version and file.stem == "model" else file.stem
        self._name = re.sub(r"[^\w.-]+", "_", name).strip(".") or "model"

    def names(self) -> list[str]:
        return [self._name]

    def has(self, name: str) -> bool:
        return name == self._name

    def fingerprint(self, name: str) -> Fingerprint:
        files: Fingerprint = {"1/": None}
        try:
            files[f"1/{self._file.name}"] = folders.stamp(self._file.stat())
        except OSError as error:
            message = f"cannot read {self.location}: {error.strerror}"
            raise ServingError(message, Code.UNAVAILABLE) from None
        with suppress(OSError):
            files[folders.CONFIG_FILE] = folders.stamp(self._config.stat())
        return files

    @contextmanager
    def fetch(self, name: str, files: Fingerprint) -> Iterator[Path]:
        has_config = folders.CONFIG_FILE in files
        config = read_config(self._config) if has_config else ModelConfig()
        config.name, config.default_model_filename = name, self._file.name
        if not config.backend and not config.platform:
            config.backend = self._backend
        with tempfile.TemporaryDirectory(prefix="tritoncore-file-") as root:
            folder = Path(root) / name
            folder.mkdir()
            (folder / "1").symlink_to(self._file.parent)
            (folder / folders.CONFIG_FILE).write_text(text_format.MessageToString(config))
            # A config may name labels, warm-up data or an environment beside it.
            for path in self._home.iterdir() if has_config else ():
                if path != self._config and not folders.is_version(path.name):
                    (folder / path.name).symlink_to(path)
            yield folder


def _backend_for(file: Path) -> str:
    """Empty for one of Triton's formats, which the file's name decides."""
    known = {Path(each.file_name).suffix: "" for each in FORMATS}
    if file.suffix not in known:
        for name in BACKENDS.names():
            with suppress(ServingError):  # A broken backend costs only its own models.
                known |= dict.fromkeys(getattr(BACKENDS.load(name), "FILE_SUFFIXES", ()), name)
    if file.suffix not in known:
        raise invalid(
            f"cannot serve the file '{file}': give a repository's folder, or a model file whose "
            f"name ends in one of {', '.join(sorted(known))}"
        )
    return known[file.suffix]
