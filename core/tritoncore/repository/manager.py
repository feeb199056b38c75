"""The repository as the engine sees it: look-ups, the index and the control modes. Loop only."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from tritoncore.backend import Services
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.repository import ensembles
from tritoncore.repository.backends import Backends
from tritoncore.repository.catalog import Catalog
from tritoncore.repository.entry import Entry
from tritoncore.repository.loader import Load, Loader, failed_load
from tritoncore.repository.locator import Locator
from tritoncore.repository.paths import check_model_name, is_plain_name
from tritoncore.repository.polling import Poller
from tritoncore.repository.progress import LoadEnded
from tritoncore.repository.revision import Override
from tritoncore.repository.status import status_rows
from tritoncore.repository.threads import finish_all, in_thread
from tritoncore.scheduling import Runtime, ServedModel
from tritoncore.settings import Settings

logger = logging.getLogger("tritoncore.repository")


class Repository:
    def __init__(
        self,
        engine_services: Services,
        runtime: Runtime,
        settings: Settings,
        backends: Mapping[str, object],
    ) -> None:
        self._settings = settings
        self._catalog = Catalog()
        self._locator = Locator(settings, self._catalog)
        self._backends = Backends(engine_services, settings, backends)
        self._loader = Loader(runtime, self._catalog, self._locator, self._backends)
        self._opened = asyncio.Event()
        self._started = False
        self._watcher: asyncio.Task[None] | None = None
        self._demands: dict[str, asyncio.Task[None]] = {}
        self._poller: Poller | None = None
        if settings.model_control_mode == "poll":
            self._poller = Poller(self._catalog, self._locator, self._loader)
        runtime.metrics.watch_series(
            "tritoncore_model_load_failed",
            "gauge",
            "1 for a model whose latest load failed",
            lambda: [
                ({"model": e.name, "namespace": e.namespace}, 1) for e in self._catalog.failed()
            ],
        )
        self.find = self._catalog.find
        self.choose = self._catalog.choose
        self.find_sequence = self._catalog.find_sequence

    @property
    def ready(self) -> bool:
        if not self._started:
            return False
        return not self._settings.strict_readiness or not any(
            entry.spoils_readiness for entry in self._catalog
        )

    def is_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.find(name, version).ready
        except ServingError:
            return False

    def versions(self, name: str) -> list[str]:
        return [version for version in self._catalog.resolve(name, None).routes if version]

    def models(self) -> Iterator[ServedModel]:
        for entry in self._catalog:
            yield from (model for version, model in entry.routes.items() if version)

    def copies(self) -> list[ServedModel]:
        """All that may have requests, whether or not new ones reach them."""
        return [model for entry in self._catalog for model in entry.copies()]

    async def index(self, ready_only: bool = False) -> list[dict[str, str]]:
        on_disk: set[tuple[str, str]] = set()
        if not ready_only:
            try:
                listing = await self._locator.listing()
                on_disk = {(name, self._locator.namespace(store)) for name, store in listing}
            except ServingError as error:
                logger.warning("the index lacks the models that were never loaded: %s", error)
        rows = {key: [{"name": key[0]}] for key in on_disk}
        rows |= {(e.name, e.namespace): known for e in self._catalog if (known := e.index())}
        ordered = [row for key in sorted(rows) for row in rows[key]]
        return [row for row in ordered if not ready_only or row.get("state") == "READY"]

    async def status(self) -> list[dict[str, Any]]:
        rows = []
        for number, entry in enumerate(self._catalog, 1):
            rows += status_rows(entry)
            if number % 32 == 0:
                await asyncio.sleep(0)  # Requests go on between the models.
        return rows

    async def start(self) -> None:
        settings = self._settings
        try:
            check_control_settings(settings)
            await self._locator.open()
        finally:
            self._opened.set()
        loads = await self._begin_first_loads()
        # Already, since a change of its files is what ends a load that hangs.
        if self._poller and settings.repository_poll_secs > 0:
            self._watcher = asyncio.create_task(self._poller.run(settings.repository_poll_secs))
        results = await asyncio.gather(*loads, return_exceptions=True)
        failures = [result for result in results if isinstance(result, ServingError)]
        if failures and settings.exit_on_error:
            lines = "\n".join([*self._locator.doubts, *(each.message for each in failures)])
            raise ServingError(f"{lines}\nTo serve the other models, use --exit-on-error=false")
        self._started = True
        if settings.unload_idle_secs > 0:
            self._watcher = asyncio.create_task(self._unload_idle(settings.unload_idle_secs))

    async def stop(self, timeout: float) -> None:
        if self._watcher:
            self._watcher.cancel()
        deadline = asyncio.get_running_loop().time() + timeout
        if await self._loader.stop(timeout):
            try:
                async with asyncio.timeout_at(deadline):
                    await in_thread(self._backends.close)
            except TimeoutError:
                logger.error("gave up waiting for the backends to shut down")

    async def load(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        self._require_explicit("load", name)
        check_model_name(name)
        await self._opened.wait()
        if files:
            self._check_upload(name, config)
            entries = self._catalog.named(name)[:1] or [self._catalog.entry(name, "")]
        else:
            try:
                entries = await self._locator.locate(name)
            except ServingError as error:
                # Triton's clients expect 400 here; 404 would mean that the route is missing.
                code = Code.INVALID_ARGUMENT if error.code is Code.NOT_FOUND else error.code
                message = error.message + await self._locator.near_miss(name)
                raise failed_load(name, ServingError(message, code), was_read=False) from None
        how = Load(override=Override(config or None, files or {}))
        await finish_all([self._request(entry, how) for entry in entries])

    async def unload(self, name: str, unload_dependents: bool = False) -> None:
        self._require_explicit("unload", name)
        check_model_name(name)
        for entry in self._catalog.named(name):
            idle = all(copy.served.idle_secs for copy in entry.versions.values())
            await self._loader.unload(entry, with_steps=unload_dependents)
            # A busy model drains in the background, since the caller may be one of its requests.
            if idle and entry.retiring:
                timeout = self._settings.model_drain_timeout_secs
                await asyncio.wait(entry.retiring.values(), timeout=timeout)

    def load_on_demand(self, name: str) -> Awaitable[None] | None:
        """What a request that found no model should wait for before it looks again."""
        entries = self._catalog.named(name)
        if any(entry.swapping for entry in entries):
            return self._shared(name, partial(_wait_for_swaps, entries))
        if self._catalog.caller_is_loading and any(entry.loads for entry in entries):
            return self._shared(name, lambda: finish_all(e.wait_for_operations() for e in entries))
        if not self._settings.load_on_demand or not is_plain_name(name):
            return None
        if any(entry.routes for entry in entries):
            return None
        return self._shared(name, partial(self._demand, name))

    def expected(self, name: str) -> tuple[ModelConfig, str, str] | None:
        for entry in self._catalog.named(name):
            if (attempt := entry.attempt) and attempt.config and entry.operations:
                return attempt.config, str(max(attempt.versions, default="")), entry.namespace
        return None

    def _shared(self, name: str, wait: Callable[[], Coroutine[Any, Any, None]]) -> Awaitable[None]:
        """One task for all who wait, so that they go on in the order in which they came."""
        if name not in self._demands:
            task = self._demands[name] = asyncio.create_task(wait())
            task.add_done_callback(lambda _: self._demands.pop(name))
        return asyncio.shield(self._demands[name])

    async def _demand(self, name: str) -> None:
        await self._opened.wait()
        how = Load(override=None, on_demand=True)
        # If this fails, the next `find` says why.
        with suppress(ServingError):
            await finish_all([self._request(e, how) for e in await self._locator.locate(name)])

    def _request(self, entry: Entry, how: Load) -> asyncio.Future[None]:
        entry.requested = True
        return (self._poller or self._loader).load(entry, how)

    async def _begin_first_loads(self) -> list[Awaitable[None]]:
        listing = await self._locator.listing()
        names = set(self._settings.load_model)
        if self._settings.model_control_mode != "explicit" or "*" in names:
            names = (names - {"*"}) | {name for name, _ in listing}
        keys = {(name, self._locator.namespace(store)) for name, store in listing if name in names}
        # A name that no repository has gets an entry too, whose load says so.
        keys |= {(name, "") for name in names - {name for name, _ in keys}}
        for name in names:
            check_model_name(name)
        entries = [self._catalog.entry(*key) for key in sorted(keys)]
        self._backends.has_one_model = (
            len(entries) == 1 and self._settings.model_control_mode == "none"
        )
        for entry in entries:
            entry.required = True
        return [self._first_load(entry, self._request(entry, Load())) for entry in entries]

    async def _first_load(self, entry: Entry, loading: Awaitable[None]) -> None:
        try:
            await loading
        except LoadEnded:
            await entry.wait_for_operations()
            if entry.failure:
                raise failed_load(entry.name, entry.failure, was_read=True) from None

    async def _unload_idle(self, limit: float) -> None:
        while True:
            await asyncio.sleep(min(limit / 4, 5))
            for entry in self._catalog:
                if self._may_unload(entry) and all(
                    copy.served.idle_secs >= limit for copy in entry.versions.values()
                ):
                    logger.info("unloading model '%s', idle for %g s", entry.name, limit)
                    self._loader.unload(entry)

    def _may_unload(self, entry: Entry) -> bool:
        """Only what a later load by name would bring back as it is now."""
        return (
            entry.revision is not None
            and entry.revision.override_config is None
            and bool(entry.versions)
            and not entry.operations
            and entry.name not in self._settings.load_model
            and not ensembles.is_in_use(self._catalog, entry)
        )

    def _require_explicit(self, action: str, name: str) -> None:
        if (mode := self._settings.model_control_mode) != "explicit":
            raise ServingError(
                # Triton's words in either mode, on which programs match.
                "explicit model load / unload is not allowed if polling is enabled, or in any mode "
                f"but explicit: cannot {action} '{name:.300}' in the mode '{mode}'; start the "
                "server with --model-control-mode=explicit",
                Code.UNAVAILABLE,
            )

    def _check_upload(self, name: str, config: str | None) -> None:
        if not self._settings.allow_model_upload:
            raise ServingError(
                f"cannot load '{name}' from uploaded files: the server was started with "
                "--allow-model-upload=false",
                Code.PERMISSION_DENIED,
            )
        if not config:
            raise invalid(f"a load of '{name}' with files needs the parameter 'config' too")


async def _wait_for_swaps(entries: list[Entry]) -> None:
    while swaps := [task for entry in entries if entry.swapping for task in entry.operations]:
        await asyncio.wait(swaps, return_when=asyncio.FIRST_COMPLETED)


def check_control_settings(settings: Settings) -> None:
    needing_explicit = {
        "--load-model": settings.load_model,
        "--load-on-demand": settings.load_on_demand,
        "--unload-idle-secs": settings.unload_idle_secs,
    }
    for flag, value in needing_explicit.items():
        if value and settings.model_control_mode != "explicit":
            raise invalid(f"{flag} needs --model-control-mode=explicit")
    if settings.model_config_name and not is_plain_name(settings.model_config_name):
        raise invalid("--model-config-name must be a plain name, of a file in a model's configs")
