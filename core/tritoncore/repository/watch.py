"""Decides, poll by poll, when one model's files are worth a load. It does no I/O.

No file system says who wrote a file, so a model's own are known by when they change: time after
time while it loads, or while it answers. One such change is never enough, since it may be an
operator's, and the essential files are never taken for a model's own.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from tritoncore.repository.changes import changed_paths, corrections, is_essential, version_of
from tritoncore.repository.folders import CONFIG_FILE, FileStamp
from tritoncore.sources import Fingerprint

_SERIAL = re.compile(r"[0-9a-f-]*\d[0-9a-f-]*")
_LARGEST_SLIGHT_GROWTH = 1 << 20
_NO_STAMP = FileStamp(0, 0, 0)


class _Streaks:
    """On how many occasions in a row each file has changed.

    Files that are named by a time, a process or a counter count as one.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def note(self, paths: Iterable[str]) -> None:
        families = {_SERIAL.sub("#", path) for path in paths}
        self._counts = Counter({family: self._counts[family] + 1 for family in families})

    def __getitem__(self, path: str) -> int:
        return self._counts[_SERIAL.sub("#", path)]


class Watch:
    """Times are the wall clock's, like a file's."""

    def __init__(self) -> None:
        self._files: Fingerprint | None = None
        self._polled_ns = 0
        self._moving: set[str] = set()
        """What changed between the last two polls, and may still be arriving."""
        self._by_poll = _Streaks()
        self._by_load = _Streaks()
        self._by_traffic = _Streaks()
        self._left_by_load: Fingerprint = {}

    def note_load(self, before: Fingerprint, after: Fingerprint, loaded_ns: int) -> list[str]:
        """`after` is from when the old copy had closed. Returns the files that the model wrote."""

        def is_own(path: str) -> bool:
            old, new = _stamp(before, path), _stamp(after, path)
            # A script may answer each new copy with another change, as an old one closes.
            is_likely = new.changed_ns <= loaded_ns or new.size > old.size
            return self._by_load[path] >= (2 if is_likely else 4)

        changed = [path for path in changed_paths(before, after) if not is_essential(path)]
        self._by_load.note(changed)
        self._left_by_load = {path: after.get(path) for path in changed if is_own(path)}
        return sorted(self._left_by_load)

    def note_poll(
        self, files: Fingerprint, now_ns: int, served: Collection[int], last_answer_ns: int
    ) -> None:
        """`served` are the versions that are loaded."""
        last, self._files = self._files, files
        self._moving = {CONFIG_FILE, *files} if last is None else changed_paths(last, files)
        # Only a loaded copy can be writing, and not as fast as weights are copied.
        slight = [
            path
            for path in (self._moving if last and served else ())
            if version_of(path) in (None, *served)
            and not is_essential(path)
            and isinstance(files.get(path), FileStamp | None)
            and _stamp(files, path).size - _stamp(last or {}, path).size < _LARGEST_SLIGHT_GROWTH
        ]
        self._by_poll.note(slight)
        if last_answer_ns > self._polled_ns:
            self._by_traffic.note(p for p in slight if _stamp(files, p).changed_ns < last_answer_ns)
        self._polled_ns = now_ns

    @property
    def is_still(self) -> bool:
        """Whether nothing seems to be arriving. A file that never rests would hold up all else."""
        return all(
            not is_essential(path) and (self._by_traffic[path] >= 2 or self._by_poll[path] >= 3)
            for path in self._moving
        )

    def settled_changes(self, tried: Fingerprint, *, is_loading: bool) -> set[str]:
        """What differs from the files that were last `tried`, less the model's own."""
        files = self._files or {}

        def is_own(path: str) -> bool:
            return not is_essential(path) and (
                self._by_traffic[path] >= 2
                or (path in self._left_by_load and self._left_by_load[path] == files.get(path))
                or (is_loading and self._by_load[path] >= 1)
            )

        changes = corrections(tried, files) if is_loading else changed_paths(tried, files)
        return {path for path in changes - self._moving if not is_own(path)}


def _stamp(files: Fingerprint, path: str) -> FileStamp:
    stamp = files.get(path)
    return stamp if isinstance(stamp, FileStamp) else _NO_STAMP
