"""Models on this machine: in a folder, or in a load request. All methods block."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from tritoncore.errors import Code, ServingError, invalid
from tritoncore.repository import folders, oddities
from tritoncore.repository.paths import inside
from tritoncore.sources import Fingerprint


class LocalStore:
    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location).absolute()

    def names(self) -> list[str]:
        try:
            return folders.model_names(self._root)
        except OSError as error:
            raise ServingError(
                f"cannot read the model repository '{self.location}': {error.strerror}",
                Code.UNAVAILABLE,
            ) from None

    def doubt(self) -> str:
        return oddities.of_repository(self._root)

    def identity(self) -> object:
        """It changes when a volume is mounted or unmounted there."""
        with suppress(OSError):
            return folders.identity(self._root)
        return None

    def has(self, name: str) -> bool:
        return folders.is_listed(name) and (self._root / name).is_dir()

    def fingerprint(self, name: str) -> Fingerprint:
        return folders.fingerprint(self._root / name)

    def fetch(self, name: str, files: Fingerprint) -> AbstractContextManager[Path]:
        return nullcontext(self._root / name)


def upload_fingerprint(files: Mapping[str, bytes]) -> Fingerprint:
    return {path: hashlib.sha256(content).digest() for path, content in files.items()}


@contextmanager
def uploaded_folder(name: str, files: Mapping[str, bytes]) -> Iterator[Path]:
    """A private folder that holds the files of a load request."""
    with tempfile.TemporaryDirectory(prefix="tritoncore-upload-") as root:
        folder = Path(root) / name
        for relative, content in files.items():
            path = inside(folder, relative, "an uploaded file's name")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            except OSError as error:
                raise invalid(f"cannot store the file {relative!r}: {error.strerror}") from None
        yield folder
