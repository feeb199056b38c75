"""Replaces a model's copies with those of a new revision. Loop only, under the entry's lock.

A new copy is opened and warmed before any request is routed to it, and until that switch a failure
changes nothing. Old copies drain in the background: whoever asked for the load may be one of
their requests.
"""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tritoncore.errors import ServingError
from tritoncore.repository import ensembles
from tritoncore.repository.backends import Backends
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.entry import Entry
from tritoncore.repository.progress import LoadEnded, Progress
from tritoncore.repository.revision import Revision
from tritoncore.repository.services import LoadWaits
from tritoncore.repository.tasks import LoadTasks
from tritoncore.repository.threads import finish_all
from tritoncore.repository.version import LoadedVersion, open_ensemble, open_model
from tritoncore.scheduling import Runtime

logger = logging.getLogger("tritoncore.repository")


class Rollouts:
    def __init__(
        self, runtime: Runtime, catalog: Catalog, backends: Backends, tasks: LoadTasks
    ) -> None:
        self._runtime = runtime
        self._catalog = catalog
        self._backends = backends
        self._tasks = tasks

    async def replace(self, entry: Entry, revision: Revision, progress: Progress) -> None:
        self._tasks.refuse_if_stopping()
        decoupled = revision.is_ensemble and ensembles.check_steps(self._catalog, entry, revision)
        kept = {
            number: copy
            for number, copy in entry.versions.items()
            if number in revision.versions
            and copy.can_become(revision)
            and not _changes_decoupling(copy, decoupled)
        }
        missing = [number for number in revision.versions if number not in kept]
        if missing and (entry.versions or entry.retiring) and revision.options.unload_before_reload:
            entry.swapping = True
            staying = {n: copy for n, copy in self._pinned(entry).items() if n not in missing}
            self.switch(entry, staying | kept, entry.revision)
            closing = asyncio.gather(*map(asyncio.shield, entry.retiring.values()))
            await progress.wait("waiting for its old copy to close", closing)

        opened: dict[int, LoadedVersion] = {}
        try:
            for number in missing:
                opened[number] = await self._open(entry, revision, number, decoupled, progress)
            if revision.is_ensemble:
                # A step may have changed meanwhile, and from here on the ensemble pins it.
                ensembles.check_steps(self._catalog, entry, revision)
            for copy in kept.values():
                if copy.needs_instances(revision):
                    await progress.wait("adding instances", self._regroup(copy, revision, progress))
        except Exception:
            closing_new = finish_all([copy.close() for copy in opened.values()])
            with suppress(LoadEnded):
                await progress.wait("closing its other new versions", closing_new)
            raise
        for copy in kept.values():
            copy.take_policy(revision)
        entry.clear_faults()
        self.switch(entry, self._pinned(entry) | kept | opened, revision)
        if opened:
            logger.info("loaded model '%s' version %s", entry.name, ", ".join(map(str, opened)))

    async def _regroup(self, copy: LoadedVersion, revision: Revision, progress: Progress) -> None:
        for removal in await copy.regroup(revision, progress):
            self._tasks.spawn(removal)

    async def _open(
        self, entry: Entry, revision: Revision, number: int, decoupled: bool, progress: Progress
    ) -> LoadedVersion:
        runtime, namespace = self._runtime, entry.namespace
        waits = LoadWaits(partial(self._waiting_for, entry), self._catalog.calling_from_a_load)
        retries = runtime.settings.model_load_retry_count
        while True:
            progress.refuse_if_ended()
            logger.info("loading model '%s' version %d", entry.name, number)
            try:
                if revision.is_ensemble:
                    return await open_ensemble(runtime, namespace, revision, number, decoupled)
                async with self._tasks.slot(progress):
                    opening = open_model(
                        runtime, namespace, revision, number, self._backends, waits, progress
                    )
                    doing = f"opening version {number}"
                    return await progress.wait(doing, opening, LoadedVersion.close)
            except Exception as error:
                if progress.ended or (retries := retries - 1) < 0:
                    raise
                logger.warning("model '%s' failed to load; trying again: %s", entry.name, error)

    @contextmanager
    def _waiting_for(self, entry: Entry, names: Sequence[str]) -> Iterator[None]:
        with self._catalog.waiting(entry, names), self._tasks.extra_slot():
            yield

    def _pinned(self, entry: Entry) -> dict[int, LoadedVersion]:
        numbers = ensembles.pinned_versions(self._catalog, entry) if entry.versions else ()
        return {number: copy for number, copy in entry.versions.items() if number in numbers}

    def switch(
        self, entry: Entry, versions: dict[int, LoadedVersion], revision: Revision | None
    ) -> None:
        """Routes to `versions`. The other copies retire."""
        if revision:
            revision.hold()
        if entry.revision:
            self._tasks.spawn(entry.revision.release())
        self._catalog.changes += 1
        timeout = 0 if self._tasks.stopping else self._runtime.settings.model_drain_timeout_secs
        for copy in entry.switch(versions, revision):
            copy.start_draining(timeout)
            entry.retire(copy, self._tasks.spawn(self._close(entry, copy)))

    async def _close(self, entry: Entry, copy: LoadedVersion) -> None:
        try:
            await copy.close()
        finally:
            entry.note_closed(copy)
        logger.info("unloaded a copy of model '%s' version %d", entry.name, copy.number)
        for step in copy.revision.config.ensemble_scheduling.step:
            for other in self._catalog.named(step.model_name):
                if other.revision and other.versions.keys() - other.revision.versions:
                    self._tasks.operate(other, self._drop_unpinned(other))

    async def _drop_unpinned(self, entry: Entry) -> None:
        async with entry.lock:
            if revision := entry.revision:
                wanted = {n: copy for n, copy in entry.versions.items() if n in revision.versions}
                self.switch(entry, self._pinned(entry) | wanted, revision)

    def review_users(self, step: Entry) -> None:
        """An ensemble serves only while its steps are loaded and fit it."""
        if self._tasks.stopping:
            return
        for user in ensembles.users_of(self._catalog, step):
            if not user.revision or not user.versions:
                continue
            if any(each.swapping for each in user.steps):
                continue  # Its requests wait for that step, whose load ends with a review too.
            problem = ""
            try:
                decoupled = ensembles.check_steps(self._catalog, user, user.revision)
            except ServingError as error:
                problem = error.message
            else:
                if any(_changes_decoupling(copy, decoupled) for copy in user.versions.values()):
                    self._tasks.operate(user, self._reopen_ensemble(user))
            if user.set_step_problem(problem):
                if problem:
                    logger.warning("ensemble '%s' cannot serve: %s", user.name, problem)
                self.review_users(user)

    async def _reopen_ensemble(self, entry: Entry) -> None:
        async with entry.lock:
            if entry.revision and entry.revision.is_ensemble:
                with self._tasks.progress(entry, None) as progress:
                    await self.replace(entry, entry.revision, progress)
                self.review_users(entry)


def _changes_decoupling(copy: LoadedVersion, steps_decoupled: bool) -> bool:
    declared = copy.revision.config.model_transaction_policy.decoupled
    return copy.revision.is_ensemble and copy.served.decoupled != (declared or steps_decoupled)
