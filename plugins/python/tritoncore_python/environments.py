"""`EXECUTION_ENV_PATH`: finding, unpacking and activating a model's own Python environment."""

import fcntl
import os
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tritoncore.backend import Code, ServingError

if TYPE_CHECKING or sys.version_info >= (3, 11, 4):
    import tarfile
else:  # Such as Debian 12's, whose own module has no extraction filters.
    from backports import tarfile

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
_FOLDER_PREFIX = "tritoncore-env-"
_ACTIVATE = 'for f in "$0"/etc/conda/activate.d/*.sh; do . "$f"; done; exec "$@"'


@dataclass(frozen=True)
class Environment:
    prefix: Path | None = None
    """None for the server's own."""

    def command(self) -> list[str]:
        if self.prefix is None:
            return [sys.executable]
        python = str(_interpreter(self.prefix))
        if any(self.prefix.glob("etc/conda/activate.d/*.sh")):
            return [shutil.which("bash") or "/bin/sh", "-c", _ACTIVATE, str(self.prefix), python]
        return [python]

    def variables(self) -> dict[str, str]:
        variables = dict(os.environ)
        if self.prefix is None:
            return variables
        for name in ("PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX"):
            variables.pop(name, None)
        ours = {
            Path(path).resolve() for path in (*site.getsitepackages(), site.getusersitepackages())
        }
        entries = variables.pop("PYTHONPATH", "").split(os.pathsep)
        if kept := [entry for entry in entries if entry and Path(entry).resolve() not in ours]:
            variables["PYTHONPATH"] = os.pathsep.join(kept)
        variables["PYTHONNOUSERSITE"] = "1"
        is_venv = (self.prefix / "pyvenv.cfg").exists()
        variables["VIRTUAL_ENV" if is_venv else "CONDA_PREFIX"] = str(self.prefix)
        for name, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
            paths = [str(self.prefix / folder), variables.get(name)]
            variables[name] = os.pathsep.join(filter(None, paths))
        return variables


@dataclass(frozen=True)
class _Archive:
    path: Path = field(compare=False)
    """As it was given. Behind a link into another container, it has no real path."""
    file: tuple[int, int]
    """Its device and inode."""
    size: int
    modified_ns: int


class _Copy:
    """A temporary folder, locked for as long as this process lives and wants it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
        self._descriptor = os.open(self.folder, os.O_RDONLY)
        with suppress(OSError):  # Where nothing can be locked, nothing is swept either.
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._descriptor)


def _sweep_abandoned_copies() -> None:
    """Removes what this user's killed servers left behind."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if any(folder.iterdir()):  # An empty one may be about to get its lock.
                    shutil.rmtree(folder, ignore_errors=True)


class Environments:
    """Used from loading threads.

    An archive is unpacked once, and kept until the server stops or the archive has changed and
    no model uses the old copy.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unpacking: dict[tuple[int, int], threading.Lock] = {}
        self._unpacked: dict[_Archive, _Copy] = {}
        self._users: Counter[_Archive] = Counter()

    @contextmanager
    def use(self, setting: str, model_folder: Path) -> Iterator[Environment]:
        if not setting:
            yield Environment()
            return
        path = _locate(setting, model_folder)
        if path.is_dir():
            yield Environment(_interpreter(path).parent.parent)
            return
        archive = _describe(path)
        with self._lock:
            self._users[archive] += 1
        try:
            with self._unpacking.setdefault(archive.file, threading.Lock()):
                if archive not in self._unpacked:
                    self._unpacked[archive] = _unpack(archive.path)
            yield Environment(self._unpacked[archive].folder)
        finally:
            with self._lock:
                self._users[archive] -= 1
            self._remove_outdated()

    def _remove_outdated(self) -> None:
        with self._lock:
            outdated = [
                self._unpacked.pop(archive)
                for archive in list(self._unpacked)
                if not self._users[archive]
                and not (archive.path.is_file() and archive == _describe(archive.path))
            ]
        for copy in outdated:
            copy.remove()

    def close(self) -> None:
        while self._unpacked:
            self._unpacked.popitem()[1].remove()


def _refusal(problem: str) -> ServingError:
    return ServingError(f"EXECUTION_ENV_PATH: {problem}", Code.INVALID_ARGUMENT)


def _describe(path: Path) -> _Archive:
    status = path.stat()
    return _Archive(path, (status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)


def _locate(setting: str, model_folder: Path) -> Path:
    path = Path(os.path.normpath(setting.replace(_MODEL_DIRECTORY, str(model_folder)))).absolute()
    if not path.exists():
        raise _refusal(f"{path} does not exist")
    return path


def _interpreter(prefix: Path) -> Path:
    for name in ("python", "python3"):
        if (prefix / "bin" / name).is_file():
            return prefix / "bin" / name
    raise _refusal(f"{prefix} has no bin/python, so it is not a venv or a conda environment")


def _safe_member(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """A symbolic link may point outside, as a venv's interpreter does; nothing is written there."""
    return (tarfile.tar_filter if member.issym() else tarfile.data_filter)(member, folder)


def _unpack(archive: Path) -> _Copy:
    _sweep_abandoned_copies()
    copy = _Copy()
    folder = copy.folder
    try:
        try:
            with tarfile.open(archive) as contents:
                contents.extractall(folder, filter=_safe_member)
        except (tarfile.TarError, OSError, EOFError, KeyError) as error:
            raise _refusal(f"{archive} cannot be unpacked: {error}") from None
        if not any((folder / "bin" / name).is_file() for name in ("python", "python3")):
            raise _refusal(f"{archive} has no bin/python at its top; make it with conda-pack")
        _relocate(folder, archive)
    except BaseException:
        copy.remove()
        raise
    return copy


def _relocate(folder: Path, archive: Path) -> None:
    """conda-pack adds a script that writes the new location into files that hold the old one."""
    script = folder / "bin" / "conda-unpack"
    if not script.is_file():
        return
    done = subprocess.run(
        [_interpreter(folder), script],
        env=Environment(folder).variables(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise _refusal(f"conda-unpack failed for {archive}: {done.stderr.strip()[-1000:]}")
