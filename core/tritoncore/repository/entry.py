"""What the server knows about each model, and which copy its requests go to. Loop only."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tritoncore.errors import Code, ServingError, invalid
from tritoncore.repository.layout import Fingerprint
from tritoncore.scheduling import ServedModel

if TYPE_CHECKING:
    from tritoncore.repository.revision import Revision
    from tritoncore.repository.version import LoadedVersion


class Entry:
    """One model, loaded or not."""

    def __init__(self, name: str, namespace: str) -> None:
        self.name = name
        self.namespace = namespace

        self.routes: dict[str, ServedModel] = {}
        """By version; "" leads to the one for requests that name none."""
        self.versions: dict[int, LoadedVersion] = {}
        self.revision: Revision | None = None
        """What was last loaded with success."""
        self.retiring: dict[LoadedVersion, asyncio.Task[None]] = {}
        self.unloaded: set[int] = set()

        self.lock = asyncio.Lock()
        self.operations: set[asyncio.Task[None]] = set()
        """The loads and unloads that hold the lock or wait for it."""
        self.awaited: list[Entry | str] = []
        """The models whose locks its own load waits for. A name may lack an entry."""
        self.swapping = False
        """The old copy has gone first, so requests should wait for the new one."""
        self.attempted: Fingerprint | None = None
        self.attempted_versions: list[int] = []
        self.failure: ServingError | None = None
        """Why the last load failed. An older copy may still be serving."""

        self.requested = False
        """Loaded for its own sake, not only as a step of an ensemble."""
        self.required = False
        """Counts toward strict readiness."""
        self.steps: list[Entry] = []
        self.steps_tried_at: int | None = None
        """For an ensemble, the catalog's `changes` when its steps were last looked for."""
        self.step_problem = ""
        """Why an ensemble that is loaded cannot serve."""

    @property
    def spoils_readiness(self) -> bool:
        if self.versions:
            # An ensemble's steps answer for themselves, and may have been unloaded on purpose.
            return not self.steps and not all(c.served.ready for c in self.versions.values())
        return self.required and self.failure is not None

    def copies(self) -> list[ServedModel]:
        """Those that serve, highest version first, then those that still drain, newest first."""
        serving = [self.versions[number] for number in sorted(self.versions, reverse=True)]
        draining = [copy for copy in reversed(self.retiring) if copy.is_draining]
        return [copy.served for copy in serving + draining]

    def cycle_through(
        self, first: Sequence["Entry"], following: Callable[["Entry"], Sequence["Entry"]]
    ) -> str:
        """A path that leads back here, or ""."""
        paths = [[self, other] for other in first]
        seen: set[Entry] = set()
        while paths:
            path = paths.pop()
            if path[-1] is self:
                return " -> ".join(each.name for each in path)
            if path[-1] not in seen:
                seen.add(path[-1])
                paths += [[*path, other] for other in following(path[-1])]
        return ""

    def publish(self) -> None:
        """Routes requests to `versions`."""
        if not self.versions or self.step_problem or self.revision is None:
            self.routes = {}
            return
        self.routes = {str(n): copy.served for n, copy in sorted(self.versions.items())}
        # After a rollback, a higher version may be loaded only because an ensemble pins it.
        if newest := self.versions.get(max(self.revision.versions)):
            self.routes[""] = newest.served

    def refusal(self, version: str) -> ServingError:
        """Why there is no route."""
        model = f"model '{self.name}'"
        if self.routes:
            loaded = ", ".join(filter(None, self.routes))
            message = f"{model} has no version {version!r:.80} loaded; it serves: {loaded}"
            if self.failure and version in map(str, self.attempted_versions):
                message += f"; {self.failure.message}"
            return ServingError(message, Code.NOT_FOUND)
        if self.step_problem:
            return ServingError(f"{model} cannot serve: {self.step_problem}", Code.UNAVAILABLE)
        if self.failure:
            message = f"{model} failed to load: {self.failure.message}"
            return ServingError(message, Code.UNAVAILABLE)
        if self.operations and self.attempted is not None:
            return ServingError(f"{model} is still loading", Code.UNAVAILABLE)
        return ServingError(f"{model} is not loaded", Code.NOT_FOUND)

    def index(self) -> list[dict[str, str]]:
        """Its rows in the repository index."""
        failure = self.failure.message if self.failure else ""
        states = dict.fromkeys(self.unloaded, ("UNAVAILABLE", "unloaded"))
        states |= {copy.number: ("UNLOADING", "") for copy in self.retiring}
        if self.lock.locked():
            states |= dict.fromkeys(self.attempted_versions, ("LOADING", ""))
        elif failure:
            states |= dict.fromkeys(self.attempted_versions, ("UNAVAILABLE", failure))
        for number, copy in self.versions.items():
            if self.step_problem or not copy.served.ready:
                states[number] = "UNAVAILABLE", self.step_problem or copy.served.unready_reason
            elif failure and number in (self.attempted_versions or self.versions):
                states[number] = "READY", f"still serving, but its reload failed: {failure}"
            else:
                states[number] = "READY", ""
        if failure and not self.versions and not self.attempted_versions:
            return [{"name": self.name, "state": "UNAVAILABLE", "reason": failure}]
        return [
            {"name": self.name, "version": str(number), "state": state}
            | ({"reason": reason} if reason else {})
            for number, (state, reason) in sorted(states.items())
        ]


def _plain(version: str) -> str:
    return "" if version == "-1" else version.lstrip("0") or version[:1]


class Catalog:
    """Every entry. Without `--model-namespacing` there is one namespace, ""."""

    def __init__(self) -> None:
        self._by_name: dict[str, dict[str, Entry]] = {}
        self.changes = 0
        """How often any model's copies have been switched."""

    def __iter__(self) -> Iterator[Entry]:
        return iter([entry for entries in self._by_name.values() for entry in entries.values()])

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

        if cycle := entry.cycle_through(entries(others), lambda other: entries(other.awaited)):
            raise invalid(f"model '{entry.name}' would wait for its own load to end: {cycle}")
        entry.awaited += others
        try:
            yield
        finally:
            for other in others:
                entry.awaited.remove(other)

    def find(self, name: str, version: str = "", namespace: str | None = None) -> ServedModel:
        """On the path of every request. `namespace` is the caller's, which is tried first."""
        try:
            return self._by_name[name][namespace or ""].routes[version]
        except KeyError:
            pass
        entry = self.resolve(name, namespace)
        if model := entry.routes.get(_plain(version)):
            return model
        raise entry.refusal(version)

    def find_sequence(
        self, name: str, version: str, namespace: str | None, sequence_id: int | str
    ) -> ServedModel | None:
        """The copy where a sequence is open, which may no longer be the one for new requests."""
        if name in self._by_name:
            for model in self.resolve(name, namespace).copies():
                if _plain(version) in ("", model.version) and model.continues(sequence_id):
                    return model
        return None

    def resolve(self, name: str, namespace: str | None) -> Entry:
        entries = self._by_name.get(name)
        if not entries:
            raise ServingError(f"unknown model '{name:.300}': it is not loaded", Code.NOT_FOUND)
        own = entries.get(namespace or "")
        if own and own.attempted is not None:
            return own
        present = [entry for entry in entries.values() if entry.attempted is not None]
        if len(present) > 1:
            raise invalid(
                f"the name '{name}' is ambiguous: it is in the repositories "
                f"{', '.join(entry.namespace for entry in present)}; reach it through an ensemble "
                "in the same repository, or rename it"
            )
        return present[0] if present else next(iter(entries.values()))
