"""The model source `hf:NAME[@REVISION]` or `hf:./folder`: a repository of one generated entry."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tritoncore.api import Code, Fingerprint, ServingError
from tritoncore_transformers.hub import POINTER_FILE, is_hub_name, served_name


class HubStore:
    def __init__(self, location: str) -> None:
        self.location = location
        given = location.removeprefix("hf:").removeprefix("//")
        self._folder: Path | None = None
        if given.startswith((".", "/", "~")):
            self._folder = Path(given).expanduser().resolve()
            self._name = self._folder.name
            if not self._folder.is_dir():
                raise ServingError(f"'{location}': {self._folder} is no folder", Code.NOT_FOUND)
            return
        name, _, revision = given.partition("@")
        if not is_hub_name(name):
            raise ServingError(
                f"'{location}' names no model; write hf:OWNER/NAME[@REVISION], or hf:./FOLDER",
                Code.INVALID_ARGUMENT,
            )
        self._name = served_name(name)
        self._pointer = {"model": name, "revision": revision or "main"}

    def names(self) -> list[str]:
        return [self._name]

    def has(self, name: str) -> bool:
        return name == self._name

    def fingerprint(self, name: str) -> Fingerprint:
        if self._folder is None:
            return {f"1/{POINTER_FILE}": self.location}
        found = {path.name: path.stat() for path in self._folder.iterdir() if path.is_file()}
        return {f"1/{file}": (each.st_size, each.st_mtime_ns) for file, each in found.items()}

    @contextmanager
    def fetch(self, name: str, files: Fingerprint) -> Iterator[Path]:
        """The backend does the downloading, as it does for an entry that a user wrote."""
        with tempfile.TemporaryDirectory(prefix="tritoncore-hf-") as root:
            (entry := Path(root, name)).mkdir()
            (entry / "config.pbtxt").write_text('backend: "transformers"\n')
            if self._folder is None:
                (entry / "1").mkdir()
                (entry / "1" / POINTER_FILE).write_text(json.dumps(self._pointer))
            else:
                (entry / "1").symlink_to(self._folder)
            yield entry
