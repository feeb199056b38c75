"""Poll mode: watches the repositories, and acts on changes once they have stopped."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from typing import TypeAlias

from tritoncore.errors import ServingError
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.entry import Entry
from tritoncore.repository.loader import Load, Loader
from tritoncore.repository.locator import Locator
from tritoncore.repository.stores.local import LocalStore
from tritoncore.repository.threads import in_thread
from tritoncore.repository.watch import Watch
from tritoncore.sources import Fingerprint, ModelStore

logger = logging.getLogger("tritoncore.repository")

_CLOSING_SECS = 5

Scan: TypeAlias = dict[tuple[str, str], Fingerprint | None]
"""By name and namespace. None stands for a model whose folder could not be read."""


class Poller:
    """A change counts when two polls in a row see the same files, so a copy can finish first."""

    def __init__(self, catalog: Catalog, locator: Locator, loader: Loader) -> None:
        self._catalog = catalog
        self._locator = locator
        self._loader = loader
        self._last: Scan | None = None
        self._listed: dict[str, tuple[list[str], object]] = {}
        """Each store's models and volume, when it last had any."""
        self._watches: defaultdict[Entry, Watch] = defaultdict(Watch)
        self._following: dict[Entry, asyncio.Task[None]] = {}

    async def run(self, interval: float) -> None:
        try:
            while True:
                await self.poll()
                await asyncio.sleep(interval)
        finally:
            for task in self._following.values():
                task.cancel()

    def load(self, entry: Entry, how: Load) -> asyncio.Future[None]:
        """Also notes which files change meanwhile, as the model may be writing them."""
        loading = self._loader.load(entry, how)
        task = self._following[entry] = asyncio.create_task(self._follow(entry, loading))
        task.add_done_callback(
            lambda _: self._following.get(entry) is task and self._following.pop(entry)
        )
        return loading

    async def _follow(self, entry: Entry, loading: asyncio.Future[None]) -> None:
        await asyncio.wait([loading])
        attempt, loaded_ns = entry.attempt, time.time_ns()
        # The old copy may write as it closes.
        await asyncio.wait([loading, *entry.retiring.values()], timeout=_CLOSING_SECS)
        with suppress(ServingError):
            store = await self._locator.store_of(entry)
            if isinstance(store, LocalStore) and attempt and attempt.files:
                files = await in_thread(store.fingerprint, entry.name)
                if own := self._watches[entry].note_load(attempt.files, files, loaded_ns):
                    logger.info("model '%s' seems to write these itself: %s", entry.name, own[:10])

    async def poll(self) -> None:
        attempts = {entry: entry.attempt for entry in self._catalog}
        try:
            scan = await in_thread(self._scan)
        except Exception:
            logger.exception("polling failed; no model changes")
            return
        last, self._last = scan if self._last is None else self._last, scan
        for key, files in scan.items():
            entry = self._catalog.entry(*key)
            # A load that began during the scan may have seen newer files.
            if files is not None and entry.attempt is attempts.get(entry):
                self._note(entry, files)
                if self._is_worth_loading(entry):
                    self.load(entry, Load())
        for entry in self._catalog:
            key = entry.name, entry.namespace
            if entry.attempt and key not in scan and key not in last:
                self._watches.pop(entry, None)
                self._loader.unload(entry)

    def _note(self, entry: Entry, files: Fingerprint) -> None:
        idle_secs = min((model.idle_secs for model in entry.copies()), default=time.time())
        now = time.time_ns()
        self._watches[entry].note_poll(files, now, entry.versions, now - int(idle_secs * 1e9))

    def _is_worth_loading(self, entry: Entry) -> bool:
        watch, attempt = self._watches[entry], entry.attempt
        if not watch.is_still or len(entry.loads) > 1:
            return False
        if attempt is None:
            return not entry.operations
        is_loading = bool(entry.operations) or entry in self._following
        if is_loading and not attempt.files:
            return False
        if watch.settled_changes(attempt.files, is_loading=is_loading):
            return True
        # An ensemble that failed gets another try whenever the models being served change.
        return (
            not is_loading
            and bool(entry.failure)
            and attempt.steps_tried_at not in (None, self._catalog.changes)
        )

    def _scan(self) -> Scan:
        scan: Scan = {}
        for store in self._locator.stores:
            namespace = self._locator.namespace(store)
            try:
                names = self._names(store)
            except ServingError as error:
                logger.error("polling failed, so its models stay as they are: %s", error)
                known, _ = self._listed.get(store.location, ([], None))
                scan |= {(name, namespace): None for name in known}
                continue
            for name in names:
                key = name, namespace
                try:
                    # A name in two repositories has no files of its own. Its load says why.
                    scan[key] = {} if key in scan else store.fingerprint(name)
                except ServingError as error:
                    logger.warning("cannot poll model '%s': %s", name, error)
                    scan[key] = None
        return scan

    def _names(self, store: ModelStore) -> list[str]:
        """An unmounted volume leaves an empty folder, which must not unload everything."""
        names = store.names()
        volume = store.identity() if isinstance(store, LocalStore) else None
        known, old_volume = self._listed.get(store.location, ([], None))
        if not names and known and (len(known) > 1 or volume != old_volume):
            raise ServingError(
                f"the model repository '{store.location}' has become empty, as if it were "
                "unmounted; to unload all its models, remove the last one separately"
            )
        self._listed[store.location] = names, volume
        return names
