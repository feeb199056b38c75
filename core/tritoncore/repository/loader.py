"""Brings what is loaded of a model in line with its files. Loop only.

Each model has a lock of its own and none is shared, so a model may load another while it loads.
"""

import asyncio
import logging
from dataclasses import dataclass, field, replace

from tritoncore.errors import Code, ServingError, as_serving_error, invalid
from tritoncore.repository import ensembles
from tritoncore.repository.backends import Backends
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.entry import Attempt, Entry
from tritoncore.repository.locator import Locator
from tritoncore.repository.revision import Override, Revision
from tritoncore.repository.rollouts import Rollouts
from tritoncore.repository.stores.local import upload_fingerprint
from tritoncore.repository.tasks import LoadTasks
from tritoncore.repository.threads import in_thread
from tritoncore.scheduling import Runtime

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
        self, runtime: Runtime, catalog: Catalog, locator: Locator, backends: Backends
    ) -> None:
        self._settings = runtime.settings
        self._catalog = catalog
        self._locator = locator
        self._plugins = backends.plugins
        self._tasks = LoadTasks(self._settings.model_load_thread_count)
        self._rollouts = Rollouts(runtime, catalog, backends, self._tasks)

    def load(self, entry: Entry, how: Load) -> asyncio.Future[None]:
        return self._tasks.operate(entry, self._load(entry, how))

    def unload(self, entry: Entry, *, with_steps: bool = False) -> asyncio.Future[None]:
        return self._tasks.operate(entry, self._unload(entry, with_steps))

    async def stop(self, timeout: float) -> bool:
        """Unloads everything, and says whether that ended in time."""
        self._tasks.stopping = True
        for entry in self._catalog:
            # The engine has already given requests and sequences their time.
            for copy in entry.retiring:
                copy.stop_draining()
            self.unload(entry)
        in_time = await self._tasks.finish(timeout)
        if stuck := [e.name for e in self._catalog if e.operations or e.retiring]:
            logger.error("gave up waiting for these models to unload: %s", ", ".join(stuck))
        return in_time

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
                self._rollouts.review_users(entry)

    async def _reconcile(self, entry: Entry, how: Load) -> None:
        self._tasks.refuse_if_stopping()
        revision = await self._read(entry, how)
        try:
            steps_tried_at = self._catalog.changes if revision.is_ensemble else None
            entry.attempt = Attempt(revision.files, revision.versions, steps_tried_at)
            entry.required |= not how.on_demand
            await self._load_steps(entry, revision, how)
            await self._rollouts.replace(entry, revision)
        finally:
            await revision.release()

    async def _read(self, entry: Entry, how: Load) -> Revision:
        current, override = entry.revision, how.override
        if override is None:
            if current and current.store is None:
                return current.hold()
            override = Override(current.override_config if current else None)
        try:
            store = None if override.files else await self._locator.store_of(entry)
            if store is None:
                files = await in_thread(upload_fingerprint, override.files)
            else:
                files = await in_thread(store.fingerprint, entry.name)
        except Exception:
            entry.attempt = Attempt()
            raise
        if how.on_demand and entry.failure and entry.has_tried(files):
            raise entry.failure
        entry.attempt = Attempt(files)
        if (
            current
            and (store, files) == (current.store, current.files)
            and override.config == current.override_config
        ):
            return current.hold()
        try:
            return await in_thread(
                Revision, entry.name, store, files, override, self._settings, self._plugins
            )
        except ServingError as error:
            if error.code is Code.UNAVAILABLE:
                # The download failed, not the model: the same files are worth another try.
                entry.attempt = Attempt()
            raise

    async def _load_steps(self, entry: Entry, revision: Revision, how: Load) -> None:
        steps = await ensembles.find_steps(self._catalog, self._locator, entry, revision)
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

    async def _unload(self, entry: Entry, with_steps: bool) -> None:
        async with entry.lock:
            steps = entry.steps
            entry.forget()
            self._rollouts.switch(entry, {}, None)
            self._rollouts.review_users(entry)
        if with_steps:
            # Requests that the ensemble has accepted still need its steps.
            self._tasks.spawn(self._unload_unused(steps, list(entry.retiring.values())))

    async def _unload_unused(self, steps: list[Entry], after: list[asyncio.Task[None]]) -> None:
        await asyncio.gather(*map(asyncio.shield, after))
        for step in steps:
            if not step.requested and not ensembles.is_in_use(self._catalog, step):
                await self.unload(step, with_steps=True)
