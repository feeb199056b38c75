"""A model repository in S3, Google Cloud Storage or Azure Storage. All methods block."""

import logging
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tritoncore.errors import Code, ServingError
from tritoncore.repository import folders
from tritoncore.repository.paths import inside
from tritoncore.sources import Fingerprint

logger = logging.getLogger("tritoncore.repository")

_EXTRA_AND_MOUNT_VARIABLE = {
    "s3": ("s3", "TRITON_AWS_MOUNT_DIRECTORY"),
    "gs": ("gcs", "TRITON_GCS_MOUNT_DIRECTORY"),
    "as": ("azure", "TRITON_AZURE_MOUNT_DIRECTORY"),
}
_PARALLEL_DOWNLOADS = 4
_PROGRESS_SECS = 5.0


class _Stamp(NamedTuple):
    size: int
    e_tag: str | None
    modified: float


class CloudStore:
    """Each fetch fills a new folder, so a download that fails leaves the loaded copy alone."""

    def __init__(self, location: str) -> None:
        self.location = location
        scheme = location.partition(":")[0]
        extra, mount_variable = _EXTRA_AND_MOUNT_VARIABLE[scheme]
        try:
            from tritoncore.repository.stores import buckets
        except ModuleNotFoundError as error:
            raise ServingError(
                f"{scheme}:// repositories need the package {error.name}; in a checkout of "
                f"tritoncore, run `pip install '.[{extra}]'`",
                Code.UNSUPPORTED,
            ) from None
        self._scratch = os.environ.get(mount_variable) or None
        self._latest: dict[str, tuple[Path, Fingerprint]] = {}
        with self._reporting("connect to"):
            self._bucket = buckets.connect(location)

    def names(self) -> list[str]:
        with self._reporting("list"):
            found = self._bucket.list_with_delimiter()["common_prefixes"]
        return sorted(filter(folders.is_listed, found))

    def has(self, name: str) -> bool:
        with self._reporting(f"look for '{name}' in"):
            return folders.is_listed(name) and any(self._bucket.list(name, chunk_size=1))

    def fingerprint(self, name: str) -> Fingerprint:
        with self._reporting(f"list '{name}' in"):
            objects = {
                item["path"].removeprefix(name + "/"): _Stamp(
                    item["size"], item["e_tag"], item["last_modified"].timestamp()
                )
                for page in self._bucket.list(name, chunk_size=1000)
                for item in page
                if item["path"] != name and "__pycache__" not in item["path"].split("/")
            }
        # Tools mark a folder with an empty object, whose closing slash obstore drops.
        directories = {str(parent) for path in objects for parent in Path(path).parents}
        directories |= set(filter(folders.is_version, objects))
        return {
            path + "/" if path in directories else path: None if path in directories else stamp
            for path, stamp in objects.items()
        }

    @contextmanager
    def fetch(self, name: str, files: Fingerprint) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tritoncore-", dir=self._scratch) as root:
            folder = Path(root) / name
            with self._reporting(f"download '{name}' from"):
                self._download(name, files, folder)
            self._latest[name] = folder, files
            yield folder

    def _download(self, name: str, files: Fingerprint, folder: Path) -> None:
        folder.mkdir()
        wanted: dict[str, _Stamp] = {}
        for relative, stamp in files.items():
            target = inside(folder, relative, "an object's name")
            if isinstance(stamp, _Stamp):
                target.parent.mkdir(parents=True, exist_ok=True)
                if not self._reuse(name, relative, stamp, target):
                    wanted[relative] = stamp
            else:
                target.mkdir(parents=True, exist_ok=True)
        total = sum(stamp.size for stamp in wanted.values()) / 1e6
        logger.info("downloading model '%s': %.1f MB", name, total)
        written: list[int] = []

        def download(relative: str) -> None:
            stamp = wanted[relative]
            if not stamp.size:
                (folder / relative).touch()
                return
            result = self._bucket.get(f"{name}/{relative}")
            if result.meta["size"] != stamp.size or _differ(result.meta["e_tag"], stamp.e_tag):
                raise OSError(f"'{relative}' changed while the model was being downloaded")
            with (folder / relative).open("wb") as file:
                for chunk in result.stream(min_chunk_size=4 << 20):
                    written.append(file.write(chunk))

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            downloads = [pool.submit(download, relative) for relative in wanted]
            while (state := wait(downloads, _PROGRESS_SECS, FIRST_EXCEPTION)).not_done:
                if any(each.exception() for each in state.done):
                    break
                done = sum(written) / 1e6
                logger.info("downloading model '%s': %.1f of %.1f MB", name, done, total)
            pool.shutdown(cancel_futures=True)
        for each in state.done:
            each.result()

    def _reuse(self, name: str, relative: str, stamp: _Stamp, target: Path) -> bool:
        """Links a file that the last download already holds."""
        folder, files = self._latest.get(name, (target, {}))
        if files.get(relative) == stamp:
            with suppress(OSError):
                target.hardlink_to(folder / relative)
                return True
        return False

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except ServingError:
            raise
        except Exception as error:
            # obstore follows its message with a dump of Rust structures.
            reason = str(error).partition("\n\nDebug source:")[0].replace("\n", " ")
            message = f"cannot {action} the model repository '{self.location}': {reason}"
            raise ServingError(message, Code.UNAVAILABLE) from None


def _differ(one: str | None, other: str | None) -> bool:
    """Listings and downloads do not agree on whether to quote an ETag."""
    return bool(one and other and one.strip('"') != other.strip('"'))
