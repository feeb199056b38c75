"""Brings what is loaded of a model in line with its files. Loop only.

Each model has a lock of its own and none is shared, so a model may load another while it loads.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tritoncore.errors import Code, ServingError, as_serving_error, invalid
from tritoncore.repository import ensembles
from tritoncore.repository.backends import Backends
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.changes import corrections
from tritoncore.repository.entry import Attempt, Entry
from tritoncore.repository.locator import Locator
from tritoncore.repository.progress import LoadEnded, Progress
from tritoncore.repository.revision import Override, Revision
from tritoncore.repository.rollouts import Rollouts
from tritoncore.repository.stores.local import upload_fingerprint
from tritoncore.repository.tasks import LoadTasks
from tritoncore.repository.threads import in_thread
from tritoncore.scheduling import Runtime
from tritoncore.sources import Fingerprint, ModelStore

logger = logging.getLogger("tritoncore.repository")


@dataclass(frozen=True, kw_only=True)
class Load:
    """How to load a model."""

    override: Override | None = field(default_factory=Override)
    """None keeps the one that it was last loaded with."""
    on_demand: bool = False
    """For an inference request: it neither repeats a failure nor affects readiness."""


def failed_load(name: str, cause: ServingError, *, was_read: bool) -> ServingError:
    """In Triton's words, on which programs match, for a model whose config could not be read."""
    stage = "" if was_read else ", failed to poll from model repository"
    return ServingError(f"failed to load '{name}'{stage}: {cause.message}", cause.code)


class Loader:
    def __init__(
        self, runtime: Runtime, catalog: Catalog, locator: Locator, backends: Backends
    ) -> None:
        self._runtime = runtime
        self._settings = runtime.settings
        self._catalog = catalog
        self._locator = locator
        self._plugins = backends.plugins
        self._tasks = LoadTasks(self._settings.model_load_thread_count)
        self._rollouts = Rollouts(runtime, catalog, backends, self._tasks)

    def load(self, entry: Entry, how: Load) -> asyncio.Future[None]:
        """It ends an earlier load that other files, or another config, have made pointless."""
        return self._tasks.operate(entry, self._load(entry, how))

    def unload(self, entry: Entry, *, with_steps: bool = False) -> asyncio.Future[None]:
        return self._tasks.operate(entry, self._unload(entry, with_steps))

    async def stop(self, timeout: float) -> bool:
        """Unloads everything, and says whether that ended in time."""
        self._tasks.stopping = True
        for entry in self._catalog:
            for progress in entry.loads:
                progress.end_now("the server is shutting down")
            # The engine has already given requests and sequences their time.
            for copy in entry.retiring:
                copy.stop_draining()
            self.unload(entry)
        in_time = await self._tasks.finish(timeout)
        if stuck := [e.name for e in self._catalog if e.operations or e.retiring]:
            logger.error("gave up waiting for these models to unload: %s", ", ".join(stuck))
        return in_time

    async def _load(self, entry: Entry, how: Load) -> None:
        if entry.loads and how.override is not None:
            self._tasks.spawn(self._end_outdated(entry, list(entry.loads), how.override))
        with self._tasks.progress(entry, how.override) as progress:
            async with entry.lock:
                steps = entry.steps
                try:
                    await self._reconcile(entry, how, progress)
                except Exception as error:
                    if entry.versions:
                        entry.steps = steps
                    raise self._note_failure(entry, error) from None
                finally:
                    entry.swapping = False
                    self._rollouts.review_users(entry)

    def _note_failure(self, entry: Entry, error: Exception) -> ServingError:
        """Returns a fresh error, because a traceback would keep the failed copy's memory."""
        cause = as_serving_error(error)
        if isinstance(error, LoadEnded):
            logger.warning("model '%s': %s", entry.name, cause.message)
            return LoadEnded(f"failed to load '{entry.name}': {cause.message}", cause.code)
        was_read = bool(entry.attempt and entry.attempt.versions)
        failure = failed_load(entry.name, cause, was_read=was_read)
        if error is not entry.failure:
            kept = "; the copy that was loaded before still serves" * bool(entry.routes)
            logger.error("%s%s", failure.message, kept, exc_info=cause is not error)
        entry.failure = ServingError(cause.message, cause.code)
        return failure

    async def _end_outdated(self, entry: Entry, earlier: list[Progress], new: Override) -> None:
        for progress in earlier:
            if progress.override not in (None, new):
                progress.end_soon("a later one brought another config or other files")
        if not new.files:
            with suppress(ServingError):
                _, files = await self._fingerprint(entry, new)
                for progress in earlier:
                    if corrections(progress.files or files, files):
                        progress.end_soon("the model's files have changed")

    async def _reconcile(self, entry: Entry, how: Load, progress: Progress) -> None:
        self._tasks.refuse_if_stopping()
        progress.refuse_if_ended()
        revision = await self._read(entry, how, progress)
        try:
            steps_tried_at = self._catalog.changes if revision.is_ensemble else None
            entry.attempt = Attempt(
                revision.files, revision.versions, steps_tried_at, revision.config
            )
            self._runtime.waiting.review(self._runtime.models, entry.name)
            await self._load_steps(entry, revision, how, progress)
            await self._rollouts.replace(entry, revision, progress)
            entry.required |= not how.on_demand
        finally:
            await revision.release()

    async def _fingerprint(
        self, entry: Entry, override: Override
    ) -> tuple[ModelStore | None, Fingerprint]:
        if override.files:
            return None, await in_thread(upload_fingerprint, override.files)
        store = await self._locator.store_of(entry)
        return store, await in_thread(store.fingerprint, entry.name)

    async def _read(self, entry: Entry, how: Load, progress: Progress) -> Revision:
        current, override = entry.revision, how.override
        if override is None:
            if current and current.store is None:
                return current.hold()
            override = Override(current.override_config if current else None)
        try:
            listing = self._fingerprint(entry, override)
            store, files = await progress.wait("listing its files", listing)
        except Exception:
            entry.attempt = Attempt()
            raise
        if how.on_demand and entry.failure and entry.has_tried(files):
            raise entry.failure
        entry.attempt, progress.files = Attempt(files), files
        if (
            current
            and (store, files) == (current.store, current.files)
            and override.config == current.override_config
        ):
            return current.hold()
        serving = next((copy.config for copy in entry.copies()), None)
        arguments = entry.name, store, files, override, self._settings, self._plugins, serving
        try:
            reading = progress.in_thread(Revision, *arguments)
            return await progress.wait("fetching and checking its files", reading, Revision.release)
        except ServingError as error:
            if error.code is Code.UNAVAILABLE and not progress.ended:
                # The download failed, not the model: the same files are worth another try.
                entry.attempt = Attempt()
            raise

    async def _load_steps(
        self, entry: Entry, revision: Revision, how: Load, progress: Progress
    ) -> None:
        if not revision.is_ensemble:
            entry.steps = []
            return
        steps = await ensembles.find_steps(self._catalog, self._locator, entry, revision)
        if cycle := entry.cycle_through(steps, lambda step: step.steps):
            raise invalid(f"it contains itself: {cycle}")
        entry.steps = steps
        with self._catalog.waiting(entry, steps):
            loads = [self._load_step(each, how) for each in steps]
            await progress.wait(
                "waiting for its steps", asyncio.gather(*loads, return_exceptions=True)
            )

    async def _load_step(self, step: Entry, how: Load) -> None:
        if step.operations:
            await step.wait_for_operations()
            if step.versions or step.failure:
                return
        # In the other modes, start-up and polling load every model in their own time.
        if self._settings.model_control_mode == "explicit":
            await self.load(step, replace(how, override=None))

    async def _unload(self, entry: Entry, with_steps: bool) -> None:
        for progress in entry.loads:
            progress.end_soon("the model is being unloaded")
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
