"""Where a model's files come from. All methods block."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from tritoncore.errors import Code, ServingError, invalid
from tritoncore.repository import layout
from tritoncore.repository.layout import Fingerprint
from tritoncore.repository.paths import inside

CLOUD_EXTRAS = {"s3": "s3", "gs": "gcs", "as": "azure"}


class Store(Protocol):
    """One `--model-repository`."""

    location: str

    def names(self) -> list[str]: ...

    def has(self, name: str) -> bool: ...

    def fingerprint(self, name: str) -> Fingerprint: ...

    def fetch(self, name: str, files: Fingerprint) -> AbstractContextManager[Path]:
        """The model's folder on this machine, which lasts until the context is left."""


def open_store(location: str) -> Store:
    scheme, separator, _ = location.partition("://")
    if not separator:
        return LocalStore(location)
    if scheme not in CLOUD_EXTRAS:
        raise invalid(
            f"the model repository '{location}' must be a folder, or start with s3://, gs:// "
            "or as://"
        )
    try:
        from tritoncore.repository.cloud import CloudStore
    except ModuleNotFoundError as error:
        raise ServingError(
            f"{scheme}:// repositories need the package {error.name}; in a checkout of "
            f"tritoncore, run `pip install '.[{CLOUD_EXTRAS[scheme]}]'`",
            Code.UNSUPPORTED,
        ) from None
    return CloudStore(location)


class LocalStore:
    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location).absolute()

    def names(self) -> list[str]:
        try:
            return layout.model_names(self._root)
        except OSError as error:
            raise ServingError(
                f"cannot read the model repository '{self.location}': {error.strerror}",
                Code.UNAVAILABLE,
            ) from None

    def has(self, name: str) -> bool:
        return layout.is_listed(name) and (self._root / name).is_dir()

    def fingerprint(self, name: str) -> Fingerprint:
        return layout.fingerprint(self._root / name)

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
