"""Brings what is loaded of a model in line with its files. Loop only.

Each model has a lock of its own and none is shared, so a model may load another while it loads.
A new copy is opened and warmed before any request is routed to it, and until that switch a failure
changes nothing. Old copies drain in the background: whoever asked for the load may be one of
their requests.
"""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tritoncore.errors import Code, ServingError, as_serving_error, invalid, shutting_down
from tritoncore.repository import ensembles
from tritoncore.repository.backends import Backends
from tritoncore.repository.entry import Catalog, Entry
from tritoncore.repository.revision import Override, Revision
from tritoncore.repository.sources import Sources
from tritoncore.repository.stores import upload_fingerprint
from tritoncore.repository.threads import finish_all, in_thread
from tritoncore.repository.version import LoadedVersion
from tritoncore.scheduling import Runtime
from tritoncore.settings import Settings

logger = logging.getLogger("tritoncore.repository")


@dataclass(frozen=True, kw_only=True)
class Load:
    """How to load a model."""

    override: Override | None = field(default_factory=Override)
    """None keeps the one that it was last loaded with."""
    on_demand: bool = False
    """For an inference request: it neither repeats a failure nor affects readiness."""


class Loader:
    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        catalog: Catalog,
        sources: Sources,
        backends: Backends,
    ) -> None:
        self._runtime = runtime
        self._settings = settings
        self._catalog = catalog
        self._sources = sources
        self._backends = backends
        self._slots = asyncio.Semaphore(max(1, settings.model_load_thread_count))
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = False

    def load(self, entry: Entry, how: Load) -> asyncio.Future[None]:
        """The load goes on even if the result is cancelled or never awaited."""
        return self._operate(entry, self._load(entry, how))

    def unload(self, entry: Entry, *, with_steps: bool = False) -> asyncio.Future[None]:
        return self._operate(entry, self._unload(entry, with_steps))

    @contextmanager
    def _extra_slot(self) -> Iterator[None]:
        """Lets one more load run, for as long as a running one may be waiting for another."""
        self._slots.release()
        try:
            yield
        finally:
            self._spawn(self._take_slot_back())

    @contextmanager
    def _waiting_for(self, copy: LoadedVersion, name: str) -> Iterator[None]:
        """Around a load or unload of `name` that the copy's own code asked for."""
        names = [name] if copy.is_initializing else []
        with self._catalog.waiting(copy.entry, names), self._extra_slot():
            yield

    async def _take_slot_back(self) -> None:
        await self._slots.acquire()

    async def stop(self, timeout: float) -> bool:
        """Unloads everything, and says whether that ended in time."""
        self._stopping = True
        for entry in self._catalog:
            # The engine has already given requests and sequences their time.
            for copy in entry.retiring:
                copy.stop_draining()
            self.unload(entry)
        deadline = asyncio.get_running_loop().time() + timeout
        while self._tasks and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait(self._tasks, timeout=left)
        if stuck := [e.name for e in self._catalog if e.operations or e.retiring]:
            logger.error("gave up waiting for these models to unload: %s", ", ".join(stuck))
        for task in self._tasks:
            task.cancel()
        return not self._tasks

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _operate(self, entry: Entry, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        task = self._spawn(work)
        entry.operations.add(task)
        task.add_done_callback(entry.operations.discard)
        result = asyncio.shield(task)
        # Failures are logged and kept on the entry, so nobody has to collect them.
        result.add_done_callback(lambda done: done.cancelled() or done.exception())
        return result

    async def _load(self, entry: Entry, how: Load) -> None:
        async with entry.lock:
            steps = entry.steps
            try:
                await self._reconcile(entry, how)
            except Exception as error:
                cause = as_serving_error(error)
                message = f"failed to load '{entry.name}': {cause.message}"
                if error is not entry.failure:
                    kept = "; the copy that was loaded before still serves" * bool(entry.routes)
                    logger.error("%s%s", message, kept, exc_info=cause is not error)
                # A fresh error, because a traceback would keep the failed copy's memory.
                entry.failure = ServingError(cause.message, cause.code)
                if entry.versions:
                    entry.steps = steps
                raise ServingError(message, cause.code) from None
            finally:
                entry.swapping = False
                self._review_users(entry)

    async def _reconcile(self, entry: Entry, how: Load) -> None:
        self._refuse_if_stopping()
        revision = await self._read(entry, how)
        try:
            entry.attempted_versions = revision.versions
            entry.required |= not how.on_demand
            await self._load_steps(entry, revision, how)
            await self._replace(entry, revision)
        finally:
            await revision.release()

    async def _read(self, entry: Entry, how: Load) -> Revision:
        current, override = entry.revision, how.override
        if override is None:
            if current and current.store is None:
                return current.hold()
            override = Override(current.override_config if current else None)
        try:
            store = None if override.files else await self._sources.store_of(entry)
            if store:
                files = await in_thread(store.fingerprint, entry.name)
            else:
                files = await in_thread(upload_fingerprint, override.files)
        except Exception:
            entry.attempted, entry.attempted_versions = {}, []
            raise
        if how.on_demand and entry.failure and files == entry.attempted:
            raise entry.failure
        entry.attempted, entry.attempted_versions, entry.steps_tried_at = files, [], None
        if (
            current
            and (store, files) == (current.store, current.files)
            and override.config == current.override_config
        ):
            return current.hold()
        try:
            return await in_thread(
                Revision, entry.name, store, files, override, self._settings, self._backends.plugins
            )
        except ServingError as error:
            if error.code is Code.UNAVAILABLE:
                # The download failed, not the model: the same files are worth another try.
                entry.attempted = {}
            raise

    async def _load_steps(self, entry: Entry, revision: Revision, how: Load) -> None:
        entry.steps_tried_at = self._catalog.changes if revision.is_ensemble else None
        steps = await ensembles.find_steps(self._catalog, self._sources, entry, revision)
        if cycle := entry.cycle_through(steps, lambda step: step.steps):
            raise invalid(f"it contains itself: {cycle}")
        entry.steps = steps
        with self._catalog.waiting(entry, steps):
            await asyncio.gather(
                *(self._load_step(each, how) for each in steps), return_exceptions=True
            )

    async def _load_step(self, step: Entry, how: Load) -> None:
        if step.operations:
            await asyncio.wait(step.operations)
            if step.versions or step.failure:
                return
        # In the other modes, start-up and polling load every model in their own time.
        if self._settings.model_control_mode == "explicit":
            await self.load(step, replace(how, override=None))

    async def _replace(self, entry: Entry, revision: Revision) -> None:
        self._refuse_if_stopping()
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
            pinned = self._pinned(entry)
            staying = {number: copy for number, copy in pinned.items() if number not in missing}
            self._switch(entry, staying | kept, entry.revision)
            await asyncio.gather(*map(asyncio.shield, entry.retiring.values()))

        opened: dict[int, LoadedVersion] = {}
        try:
            for number in missing:
                opened[number] = await self._open(entry, revision, number, decoupled)
            if revision.is_ensemble:
                # A step may have changed meanwhile, and from here on the ensemble pins it.
                ensembles.check_steps(self._catalog, entry, revision)
            for copy in kept.values():
                for runner in await copy.update(revision):
                    self._spawn(copy.remove(runner, self._settings.model_drain_timeout_secs))
        except Exception:
            await finish_all(copy.close() for copy in opened.values())
            raise
        entry.failure, entry.step_problem = None, ""
        self._switch(entry, self._pinned(entry) | kept | opened, revision)
        if opened:
            logger.info("loaded model '%s' version %s", entry.name, ", ".join(map(str, opened)))

    async def _open(
        self, entry: Entry, revision: Revision, number: int, decoupled: bool
    ) -> LoadedVersion:
        retries = self._settings.model_load_retry_count
        while True:
            self._refuse_if_stopping()
            logger.info("loading model '%s' version %d", entry.name, number)
            copy = LoadedVersion(self._runtime, self._settings, entry, revision, number)
            try:
                if revision.is_ensemble:
                    await copy.open_ensemble(decoupled=decoupled)
                else:
                    async with self._slots:
                        self._refuse_if_stopping()
                        await copy.open(self._backends, partial(self._waiting_for, copy))
            except Exception as error:
                await copy.close()
                if (retries := retries - 1) < 0:
                    raise
                logger.warning("model '%s' failed to load; trying again: %s", entry.name, error)
            else:
                return copy

    async def _unload(self, entry: Entry, with_steps: bool) -> None:
        async with entry.lock:
            steps, entry.steps = entry.steps, []
            entry.requested = entry.required = False
            entry.failure = entry.attempted = None
            entry.attempted_versions = []
            entry.step_problem = ""
            self._switch(entry, {}, None)
            self._review_users(entry)
        if with_steps:
            # Requests that the ensemble has accepted still need its steps.
            self._spawn(self._unload_unused(steps, list(entry.retiring.values())))

    async def _unload_unused(self, steps: list[Entry], after: list[asyncio.Task[None]]) -> None:
        await asyncio.gather(*map(asyncio.shield, after))
        for step in steps:
            users = ensembles.users_of(self._catalog, step)
            if not step.requested and not any(user.versions or user.operations for user in users):
                await self.unload(step, with_steps=True)

    def _pinned(self, entry: Entry) -> dict[int, LoadedVersion]:
        numbers = ensembles.pinned_versions(self._catalog, entry) if entry.versions else ()
        return {number: copy for number, copy in entry.versions.items() if number in numbers}

    def _switch(
        self, entry: Entry, versions: dict[int, LoadedVersion], revision: Revision | None
    ) -> None:
        """Routes to `versions`. The other copies retire."""
        before = entry.versions
        if entry.revision is not revision:
            if entry.revision:
                self._spawn(entry.revision.release())
            entry.revision = revision.hold() if revision else None
        entry.versions = versions
        self._catalog.changes += 1
        entry.publish()
        for number, copy in before.items():
            if versions.get(number) is not copy:
                copy.start_draining(
                    0 if self._stopping else self._settings.model_drain_timeout_secs
                )
                entry.retiring[copy] = self._spawn(self._retire(entry, copy))

    async def _retire(self, entry: Entry, copy: LoadedVersion) -> None:
        try:
            await copy.close()
        finally:
            del entry.retiring[copy]
            entry.unloaded.add(copy.number)
        logger.info("unloaded a copy of model '%s' version %d", entry.name, copy.number)
        for step in copy.revision.config.ensemble_scheduling.step:
            for other in self._catalog.named(step.model_name):
                if other.revision and other.versions.keys() - other.revision.versions:
                    self._operate(other, self._drop_unpinned(other))

    async def _drop_unpinned(self, entry: Entry) -> None:
        async with entry.lock:
            if revision := entry.revision:
                wanted = {n: copy for n, copy in entry.versions.items() if n in revision.versions}
                self._switch(entry, self._pinned(entry) | wanted, revision)

    def _review_users(self, step: Entry) -> None:
        """An ensemble serves only while its steps are loaded and fit it."""
        if self._stopping:
            return
        for user in self._catalog:
            revision = user.revision
            if not revision or not user.versions or step not in user.steps:
                continue
            if any(each.swapping for each in user.steps):
                continue  # Its requests wait for that step, whose load ends with a review too.
            before = user.step_problem
            try:
                decoupled = ensembles.check_steps(self._catalog, user, revision)
            except ServingError as error:
                user.step_problem = error.message
            else:
                user.step_problem = ""
                if any(_changes_decoupling(copy, decoupled) for copy in user.versions.values()):
                    self._operate(user, self._reopen_ensemble(user))
            if user.step_problem != before:
                if user.step_problem:
                    logger.warning("ensemble '%s' cannot serve: %s", user.name, user.step_problem)
                user.publish()
                self._review_users(user)

    async def _reopen_ensemble(self, entry: Entry) -> None:
        async with entry.lock:
            if entry.revision and entry.revision.is_ensemble:
                await self._replace(entry, entry.revision)
                self._review_users(entry)

    def _refuse_if_stopping(self) -> None:
        if self._stopping:
            raise shutting_down()


def _changes_decoupling(copy: LoadedVersion, steps_decoupled: bool) -> bool:
    declared = copy.revision.config.model_transaction_policy.decoupled
    return copy.revision.is_ensemble and copy.served.decoupled != (declared or steps_decoupled)
