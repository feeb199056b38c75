"""A model repository in S3, Google Cloud Storage or Azure Storage. All methods block."""

import logging
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from tritoncore.errors import Code, ServingError
from tritoncore.repository import folders
from tritoncore.repository.paths import inside, is_plain_name
from tritoncore.repository.stores.buckets import Stamp, connect
from tritoncore.sources import Fingerprint

logger = logging.getLogger("tritoncore.repository")

_EXTRA_AND_MOUNT_VARIABLE = {
    "s3": ("s3", "TRITON_AWS_MOUNT_DIRECTORY"),
    "gs": ("gcs", "TRITON_GCS_MOUNT_DIRECTORY"),
    "as": ("azure", "TRITON_AZURE_MOUNT_DIRECTORY"),
}
_PARALLEL_DOWNLOADS = 4
_PROGRESS_SECS = 5.0


class CloudStore:
    """Each fetch fills a new folder, so a download that fails leaves the loaded copy alone."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._extra, mount_variable = _EXTRA_AND_MOUNT_VARIABLE[location.partition(":")[0]]
        self._scratch = os.environ.get(mount_variable) or None
        self._latest: dict[str, tuple[Path, Fingerprint]] = {}
        with self._reporting("connect to"):
            self._bucket, self._root = connect(location)

    def names(self) -> list[str]:
        with self._reporting("list"):
            found = [key[len(self._root) : -1] for key in self._bucket.folders(self._root)]
        return sorted(name for name in found if is_plain_name(name) and folders.is_listed(name))

    def has(self, name: str) -> bool:
        with self._reporting(f"look for '{name}' in"):
            return folders.is_listed(name) and any(self._bucket.objects(f"{self._root}{name}/"))

    def fingerprint(self, name: str) -> Fingerprint:
        prefix = f"{self._root}{name}/"
        with self._reporting(f"list '{name}' in"):
            objects = {
                PurePosixPath(stamp.key[len(prefix) :].lstrip("/")): stamp
                for stamp in self._bucket.objects(prefix)
            }
        # Tools mark a folder with an empty object, whose name may lack the closing slash.
        parents = {parent for path in objects for parent in path.parents}
        files: Fingerprint = {}
        for path, stamp in objects.items():
            if path.parts and "__pycache__" not in path.parts:
                if stamp.key.endswith("/") or path in parents or folders.is_version(str(path)):
                    files[f"{path}/"] = None
                else:
                    files[str(path)] = stamp
        return files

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
        wanted: dict[str, Stamp] = {}
        for relative, stamp in files.items():
            target = inside(folder, relative, "an object's name")
            if isinstance(stamp, Stamp):
                target.parent.mkdir(parents=True, exist_ok=True)
                if not self._reuse(name, relative, stamp, target):
                    wanted[relative] = stamp
            else:
                target.mkdir(parents=True, exist_ok=True)
        total = sum(stamp.size for stamp in wanted.values()) / 1e6
        logger.info("downloading model '%s': %.1f MB", name, total)
        begun: list[Path] = []

        def download(relative: str) -> None:
            with (folder / relative).open("wb") as file:
                begun.append(folder / relative)
                self._bucket.download(wanted[relative].key, file)

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            downloads = [pool.submit(download, relative) for relative in wanted]
            while (state := wait(downloads, _PROGRESS_SECS, FIRST_EXCEPTION)).not_done:
                if any(each.exception() for each in state.done):
                    break
                done = sum(path.stat().st_size for path in begun) / 1e6
                logger.info("downloading model '%s': %.1f of %.1f MB", name, done, total)
            pool.shutdown(cancel_futures=True)
        for each in state.done:
            each.result()
        now = self.fingerprint(name)
        for relative, stamp in wanted.items():
            if now.get(relative) != stamp:
                raise OSError(f"'{relative}' changed while the model was being downloaded")

    def _reuse(self, name: str, relative: str, stamp: Stamp, target: Path) -> bool:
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
        except ImportError as error:
            raise ServingError(
                f"the model repository '{self.location}' needs the package {error.name}; in a "
                f"checkout of tritoncore, run `pip install '.[{self._extra}]'`",
                Code.UNSUPPORTED,
            ) from None
        except Exception as error:
            reason = " ".join(str(error).split())
            message = f"cannot {action} the model repository '{self.location}': {reason}"
            raise ServingError(message, Code.UNAVAILABLE) from None
