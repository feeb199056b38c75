"""A model's files and config, as they were at one moment."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tritoncore.config import (
    ConfigError,
    Problem,
    apply_defaults,
    locate,
    parse_config_json,
    read_config,
    require_valid,
    resolve_backend,
)
from tritoncore.config.options import ModelOptions
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError, invalid
from tritoncore.plugins import Plugins
from tritoncore.repository import folders, oddities
from tritoncore.repository.agents import run_agents
from tritoncore.repository.paths import check_client_config
from tritoncore.repository.stores.local import uploaded_folder
from tritoncore.repository.threads import in_thread
from tritoncore.settings import Settings
from tritoncore.sources import Fingerprint, ModelStore

logger = logging.getLogger("tritoncore.repository")


@dataclass(frozen=True)
class Override:
    """What a load request gave in place of the repository's config, or of all its files."""

    config: str | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)


class Revision:
    """Made on a loading thread, then counted on the loop.

    A download, an upload or an agent's copy is deleted when the last holder releases it.
    """

    def __init__(
        self,
        name: str,
        store: ModelStore | None,
        files: Fingerprint,
        override: Override,
        settings: Settings,
        backends: Plugins,
        serving: ModelConfig | None,
    ) -> None:
        config_name = settings.model_config_name
        self.name = name
        self.store = store
        """None when the model was uploaded."""
        self.files = files
        self.override_config = override.config
        self._backends = backends
        self._usual = [serving] if serving else []
        """The configs that an override takes the place of."""
        self._holders = 1
        self._warned: set[str] = set()
        with ExitStack() as stack:
            source = (
                uploaded_folder(name, override.files) if store is None else store.fetch(name, files)
            )
            self.folder = stack.enter_context(source)
            # Nothing in an upload is the operator's word, whatever the file is called.
            self.config_path = (
                None if store is None else folders.config_path(self.folder, config_name)
            )
            if store is not None and override.config is None:
                self.warn(oddities.stray_names(self.folder, self.config_path))
            self.config = self._read_config()
            if (folder := run_agents(self.config, self.folder, stack)) != self.folder:
                self._move_to(folder, config_name)
            with self.locating_errors():
                apply_defaults(self.config, name)
                available = folders.version_numbers(self.folder)
                self.versions = folders.select_versions(self.config, available)
                resolve_backend(self.config, folders.version_file_names(self.folder))
            self.validate(self.config, complete=False)
            self.options = ModelOptions.read(self.config, settings)
            self._stack = stack.pop_all()

    @property
    def is_ensemble(self) -> bool:
        return self.config.HasField("ensemble_scheduling")

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds the file and the line to config errors."""
        try:
            yield
        except ConfigError as error:
            raise ConfigError(locate(error.problems, self.config_path)) from None

    def validate(self, config: ModelConfig, *, complete: bool) -> None:
        source, backends = self.config_path, self._backends
        self.warn(require_valid(config, source=source, complete=complete, backends=backends))
        if complete or self.is_ensemble:
            self.warn(locate(oddities.of_labels(self.folder, config), source))
            if self.override_config is not None:
                self._require_tensors(config)

    def _require_tensors(self, config: ModelConfig) -> None:
        """An override is easily taken for a patch. A model that never had outputs may lack them."""
        lacking = [kind for kind in ("input", "output") if not getattr(config, kind)]
        if len(lacking) == 2 or any(getattr(c, kind) for c in self._usual for kind in lacking):
            raise invalid(
                f"the config in the request leaves the model with no {' and no '.join(lacking)}; "
                "it replaces the whole config, so start from the model's own and change that"
            )

    def warn(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if problem.message not in self._warned:
                self._warned.add(problem.message)
                logger.warning("model '%s': %s", self.name, problem)

    def hold(self) -> "Revision":
        self._holders += 1
        return self

    async def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            try:
                await in_thread(self._stack.close)
            except Exception:
                logger.exception("could not clean up the files of model '%s'", self.name)

    def _read_config(self) -> ModelConfig:
        path = self.config_path
        if self.override_config is None:
            return read_config(path) if path else ModelConfig()
        self.config_path = None
        config = parse_config_json(self.override_config)
        try:
            trusted = read_config(path) if path else ModelConfig()
        except ServingError:
            trusted = ModelConfig()
        check_client_config(config, trusted)
        self._usual.append(trusted)
        return config

    def _move_to(self, folder: Path, config_name: str) -> None:
        self.folder = folder
        if self.override_config is None and (path := folders.config_path(folder, config_name)):
            self.config_path, self.config = path, read_config(path)
