"""Every model's entry, and the look-up from a name to a copy. Loop only."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tritoncore.errors import Code, ServingError, invalid
from tritoncore.repository.entry import UNKNOWN_MODEL, Entry
from tritoncore.scheduling import ServedModel


class Catalog:
    """Without `--model-namespacing` there is one namespace, ""."""

    def __init__(self) -> None:
        self._by_name: dict[str, dict[str, Entry]] = {}
        self._awaited: defaultdict[Entry, list[Entry | str]] = defaultdict(list)
        """The models whose locks each one's load waits for. A name may lack an entry."""
        self.changes = 0
        """How often any model's copies have been switched."""
        self.caller_is_loading = False
        """True only while a call is submitted that a load has made."""

    def __iter__(self) -> Iterator[Entry]:
        return iter([entry for entries in self._by_name.values() for entry in entries.values()])

    def failed(self) -> list[Entry]:
        """Those whose latest load failed. Any thread may ask."""
        by_namespace = list(self._by_name.values())
        return [entry for each in by_namespace for entry in list(each.values()) if entry.failure]

    def named(self, name: str) -> list[Entry]:
        return list(self._by_name.get(name, {}).values())

    def entry(self, name: str, namespace: str) -> Entry:
        entries = self._by_name.setdefault(name, {})
        if namespace not in entries:
            entries[namespace] = Entry(name, namespace)
        return entries[namespace]

    @contextmanager
    def waiting(self, entry: Entry, others: Sequence[Entry | str]) -> Iterator[None]:
        """For a load that needs other models' locks. Raises if their holders wait for it."""

        def entries(given: Sequence[Entry | str]) -> list[Entry]:
            return [
                e for each in given for e in (self.named(each) if isinstance(each, str) else [each])
            ]

        if cycle := entry.cycle_through(
            entries(others), lambda other: entries(self._awaited[other])
        ):
            raise invalid(f"model '{entry.name}' would wait for its own load to end: {cycle}")
        self._awaited[entry] += others
        try:
            yield
        finally:
            for other in others:
                self._awaited[entry].remove(other)

    @contextmanager
    def calling_from_a_load(self) -> Iterator[None]:
        self.caller_is_loading = True
        try:
            yield
        finally:
            self.caller_is_loading = False

    def find(self, name: str, version: str = "", namespace: str | None = None) -> ServedModel:
        """`namespace` is the caller's, which is tried first."""
        try:
            return self._by_name[name][namespace or ""].routes[version]
        except KeyError:
            pass
        entry = self.resolve(name, namespace)
        if model := entry.routes.get(_plain(version)):
            return model
        raise entry.refusal(version)

    def choose(
        self, name: str, version: str, namespace: str | None, sequence_id: int | str
    ) -> ServedModel:
        """Like `find`, but follows a split of traffic. On the path of every request."""
        try:
            entry = self._by_name[name][namespace or ""]
            if entry.split is None:
                return entry.routes[version]
        except KeyError:
            pass
        split = self.resolve(name, namespace).split
        if split and not _plain(version):
            return split.choose(sequence_id)
        return self.find(name, version, namespace)

    def find_sequence(
        self, name: str, version: str, namespace: str | None, sequence_id: int | str
    ) -> ServedModel | None:
        """The copy where a sequence is open, which may no longer be the one for new requests."""
        if name in self._by_name:
            entry = self.resolve(name, namespace)
            # An id that was started again may still be open in the version that it had before.
            likely = [entry.split.choose(sequence_id)] if entry.split else []
            for model in likely + entry.copies():
                if _plain(version) in ("", model.version) and model.continues(sequence_id):
                    return model
        return None

    def resolve(self, name: str, namespace: str | None) -> Entry:
        entries = self._by_name.get(name)
        if not entries:
            message = f"{UNKNOWN_MODEL}: '{name:.300}' is not found; it is not loaded"
            raise ServingError(message, Code.NOT_FOUND)
        own = entries.get(namespace or "")
        if own and own.attempt:
            return own
        present = [entry for entry in entries.values() if entry.attempt]
        if len(present) > 1:
            raise invalid(
                f"the name '{name}' is ambiguous: it is in the repositories "
                f"{', '.join(entry.namespace for entry in present)}; reach it through an ensemble "
                "in the same repository, or rename it"
            )
        return present[0] if present else next(iter(entries.values()))


def _plain(version: str) -> str:
    return "" if version == "-1" else version.lstrip("0") or version[:1]
