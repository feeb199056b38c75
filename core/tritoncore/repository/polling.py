"""Poll mode: watches the repositories, and acts on changes once they have stopped."""

import asyncio
import logging
from typing import TypeAlias

from tritoncore.errors import ServingError
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.entry import Entry
from tritoncore.repository.loader import Load, Loader
from tritoncore.repository.locator import Locator
from tritoncore.repository.threads import in_thread
from tritoncore.sources import Fingerprint

logger = logging.getLogger("tritoncore.repository")

Scan: TypeAlias = dict[tuple[str, str], Fingerprint | None]
"""By name and namespace. None stands for a model whose folder could not be read."""


class Poller:
    """A change counts when two polls in a row see the same files, so a copy can finish first."""

    def __init__(self, catalog: Catalog, locator: Locator, loader: Loader) -> None:
        self._catalog = catalog
        self._locator = locator
        self._loader = loader
        self._last: Scan | None = None

    async def run(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self.poll()

    async def poll(self) -> None:
        try:
            scan = await in_thread(self._scan)
        except Exception as error:
            expected = isinstance(error, ServingError)
            logger.error("polling failed; no model changes: %s", error, exc_info=not expected)
            return
        last, self._last = self._last, scan
        if last is None:
            return
        for key, files in scan.items():
            if files is not None and files == last.get(key):
                entry = self._catalog.entry(*key)
                if not entry.operations and self._is_worth_loading(entry, files):
                    self._loader.load(entry, Load())
        for entry in self._catalog:
            key = entry.name, entry.namespace
            if entry.attempt and key not in scan and key not in last:
                self._loader.unload(entry)

    def _is_worth_loading(self, entry: Entry, files: Fingerprint) -> bool:
        if entry.attempt is None or entry.attempt.files != files:
            return True
        # An ensemble that failed gets another try whenever the models being served change.
        return bool(entry.failure) and entry.attempt.steps_tried_at not in (
            None,
            self._catalog.changes,
        )

    def _scan(self) -> Scan:
        scan: Scan = {}
        for store in self._locator.stores:
            for name in store.names():
                key = name, self._locator.namespace(store)
                try:
                    # A name in two repositories has no files of its own. Its load says why.
                    scan[key] = {} if key in scan else store.fingerprint(name)
                except ServingError as error:
                    logger.warning("cannot poll model '%s': %s", name, error)
                    scan[key] = None
        return scan
