"""What the server knows about one model, and which copy its requests go to. Loop only."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError
from tritoncore.repository.changes import changed_paths
from tritoncore.repository.progress import Progress
from tritoncore.repository.revision import Revision
from tritoncore.repository.traffic import Split
from tritoncore.repository.version import LoadedVersion
from tritoncore.scheduling import ServedModel
from tritoncore.sources import Fingerprint

UNKNOWN_MODEL = "Request for unknown model"
"""Triton's words, up to each refusal's semicolon: programs match on them."""


@dataclass
class Attempt:
    """How far a model's latest load has come."""

    files: Fingerprint = field(default_factory=dict)
    """Empty if they could not be read, so that any files are worth another try."""
    versions: list[int] = field(default_factory=list)
    steps_tried_at: int | None = None
    """For an ensemble, the catalog's `changes` when its steps were looked for."""
    config: ModelConfig | None = None


class Entry:
    """One model, loaded or not."""

    def __init__(self, name: str, namespace: str) -> None:
        self.name = name
        self.namespace = namespace

        # What serves. Only this class's methods change it.
        self.revision: Revision | None = None
        self.versions: dict[int, LoadedVersion] = {}
        self.routes: dict[str, ServedModel] = {}
        """By version; "" leads to the one for requests that name none."""
        self.split: Split | None = None
        """If there is one, it chooses for those requests instead."""
        self.retiring: dict[LoadedVersion, asyncio.Task[None]] = {}
        self._unloaded: set[int] = set()
        self._step_problem = ""

        # What has been asked of it since it was last unloaded, and what came of that.
        self.requested = False
        """Loaded for its own sake, not only as a step of an ensemble."""
        self.required = False
        """Counts toward strict readiness: it was asked for at start-up, or has served."""
        self.attempt: Attempt | None = None
        self.failure: ServingError | None = None
        """Why the last load failed. An older copy may still be serving."""
        self.steps: list[Entry] = []

        self.lock = asyncio.Lock()
        self.operations: set[asyncio.Task[None]] = set()
        """The loads and unloads that hold the lock or wait for it."""
        self.loads: list[Progress] = []
        """The loads among them, oldest first."""
        self.swapping = False
        """The old copy has gone first, so requests should wait for the new one."""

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

    async def wait_for_operations(self) -> None:
        """Also for a load that takes the place of one under way."""
        while self.operations:
            await asyncio.wait(self.operations)

    def has_tried(self, files: Fingerprint) -> bool:
        return self.attempt is not None and not changed_paths(self.attempt.files, files)

    def clear_faults(self) -> None:
        self.failure, self._step_problem = None, ""

    def forget(self) -> None:
        """From here on it is as if nobody had asked for it."""
        self.requested = self.required = False
        self.attempt, self.steps = None, []
        self.clear_faults()

    def switch(
        self, versions: dict[int, LoadedVersion], revision: Revision | None
    ) -> list[LoadedVersion]:
        """Routes requests to `versions`, and returns the copies to `retire`."""
        before, self.versions, self.revision = self.versions, versions, revision
        self._route()
        return [copy for number, copy in before.items() if versions.get(number) is not copy]

    def retire(self, copy: LoadedVersion, closing: asyncio.Task[None]) -> None:
        self.retiring[copy] = closing

    def note_closed(self, copy: LoadedVersion) -> None:
        del self.retiring[copy]
        self._unloaded.add(copy.number)

    def set_step_problem(self, problem: str) -> bool:
        """Why an ensemble that is loaded cannot serve, or "". Returns whether that is news."""
        is_news, self._step_problem = problem != self._step_problem, problem
        self._route()
        return is_news

    def _route(self) -> None:
        self.split = None
        if not self.versions or self._step_problem or self.revision is None:
            self.routes = {}
            return
        self.routes = {str(n): copy.served for n, copy in sorted(self.versions.items())}
        shares = {
            self.versions[number].served: share
            for number, share in sorted(self.revision.options.traffic)
            if share and number in self.versions
        }
        if shares:
            self.split = Split(shares)
            self.routes[""] = self.split.main
        # After a rollback, a higher version may be loaded only because an ensemble pins it.
        elif newest := self.versions.get(max(self.revision.versions)):
            self.routes[""] = newest.served

    def refusal(self, version: str) -> ServingError:
        """Why there is no route."""
        model = f"{UNKNOWN_MODEL}: '{self.name}'"
        asked = f"{model} version {version:.80}"
        if self.routes:
            message = f"{asked} is not found; it serves: {', '.join(filter(None, self.routes))}"
            if self.failure and self.attempt and version in map(str, self.attempt.versions):
                message += f"; {self.failure.message}"
            return ServingError(message, Code.NOT_FOUND)
        start = (
            f"{asked} is not at ready state" if version else f"{model} has no available versions"
        )
        if self._step_problem:
            return ServingError(f"{start}; it cannot serve: {self._step_problem}", Code.UNAVAILABLE)
        if self.failure:
            message = f"{start}; it failed to load: {self.failure.message}"
            return ServingError(message, Code.UNAVAILABLE)
        if self.operations and self.attempt:
            return ServingError(f"{start}; it is still loading", Code.UNAVAILABLE)
        return ServingError(f"{start}; it is not loaded", Code.NOT_FOUND)

    def index(self) -> list[dict[str, str]]:
        """Its rows in the repository index."""
        failure = self.failure.message if self.failure else ""
        attempted = self.attempt.versions if self.attempt else []
        states = dict.fromkeys(self._unloaded, ("UNAVAILABLE", "unloaded"))
        states |= {copy.number: ("UNLOADING", "") for copy in self.retiring}
        if self.lock.locked():
            states |= dict.fromkeys(attempted, ("LOADING", ""))
        elif failure:
            states |= dict.fromkeys(attempted, ("UNAVAILABLE", failure))
        for number, copy in self.versions.items():
            if self._step_problem or not copy.served.ready:
                states[number] = "UNAVAILABLE", self._step_problem or copy.served.unready_reason
            elif failure and number in (attempted or self.versions):
                states[number] = "READY", f"still serving, but its reload failed: {failure}"
            else:
                states[number] = "READY", ""
        if failure and not self.versions and not attempted:
            return [{"name": self.name, "state": "UNAVAILABLE", "reason": failure}]
        return [
            {"name": self.name, "version": str(number), "state": state}
            | ({"reason": reason} if reason else {})
            for number, (state, reason) in sorted(states.items())
        ]
