"""Finds models by name across all the repositories."""

import logging
from contextlib import suppress

from tritoncore.config.problems import closest
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.entry import Entry
from tritoncore.repository.paths import check_model_name
from tritoncore.repository.stores import open_store
from tritoncore.repository.stores.local import LocalStore
from tritoncore.repository.threads import in_thread
from tritoncore.settings import Settings
from tritoncore.sources import ModelStore

logger = logging.getLogger("tritoncore.repository")


class Locator:
    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._settings = settings
        self._catalog = catalog
        self.stores: list[ModelStore] = []
        self.doubts: list[str] = []
        """About folders that seem not to be repositories."""

    async def open(self) -> None:
        for location in dict.fromkeys(map(str, self._settings.model_repository)):
            self.stores.append(store := await in_thread(open_store, location))
            if isinstance(store, LocalStore) and (doubt := await in_thread(store.doubt)):
                self.doubts.append(f"--model-repository={location} is no repository: {doubt}")
                logger.warning("%s", self.doubts[-1])

    def namespace(self, store: ModelStore) -> str:
        return store.location if self._settings.model_namespacing else ""

    async def listing(self) -> list[tuple[str, ModelStore]]:
        """Each model's name, with a store that has it."""
        return await in_thread(lambda: [(n, store) for store in self.stores for n in store.names()])

    async def locate(self, name: str) -> list[Entry]:
        """The entries for a name: one, or with namespacing one for each repository that has it."""
        check_model_name(name)
        stores = await self._holding(name)
        if not stores:
            raise self.absent(name)
        namespaces = dict.fromkeys(map(self.namespace, stores))
        return [self._catalog.entry(name, namespace) for namespace in namespaces]

    async def store_of(self, entry: Entry) -> ModelStore:
        stores = await self._holding(entry.name)
        stores = [store for store in stores if self.namespace(store) == entry.namespace]
        if not stores:
            raise self.absent(entry.name)
        if len(stores) > 1:
            raise invalid(
                f"it is in more than one repository ({', '.join(s.location for s in stores)}); "
                "remove all but one, or use --model-namespacing=true"
            )
        return stores[0]

    def absent(self, name: str) -> ServingError:
        return ServingError(f"no model repository has a folder named '{name}'", Code.NOT_FOUND)

    async def near_miss(self, name: str) -> str:
        """An ending for a message, if a folder is spelt almost like the name."""
        with suppress(ServingError):
            names = [other for other, _ in await self.listing()]
            if name not in names and (close := await in_thread(closest, name, names)):
                return f"; did you mean {close!r}?"
        return ""

    async def _holding(self, name: str) -> list[ModelStore]:
        return await in_thread(lambda: [store for store in self.stores if store.has(name)])
