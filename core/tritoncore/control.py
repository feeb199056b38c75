"""Triton's management APIs, written once for every protocol."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from tritoncore import logs
from tritoncore.errors import shutting_down
from tritoncore.metrics import Metrics, findings, reports
from tritoncore.metrics.tracing import Tracer
from tritoncore.repository import Repository
from tritoncore.scheduling.facts import facts_of
from tritoncore.scheduling.model import ServedModel
from tritoncore.settings import Settings

EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "cuda_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
)


class EngineControl:
    """It implements `api.Control`."""

    def __init__(
        self, settings: Settings, repository: Repository, metrics: Metrics, tracer: Tracer
    ) -> None:
        self._settings = settings
        self._repository = repository
        self._metrics = metrics
        self._tracer = tracer
        self.accepts_loads = True

    def server_metadata(self) -> dict[str, Any]:
        version = metadata.version("tritoncore")
        return {"name": self._settings.id, "version": version, "extensions": list(EXTENSIONS)}

    def model_metadata(self, name: str, version: str = "") -> dict[str, Any]:
        model = self._repository.find(name, version)
        return {"name": model.name, "versions": self._versions(name, version)} | model.metadata()

    def statistics(self, name: str = "", version: str = "") -> list[dict[str, Any]]:
        if not name:
            return [reports.statistics(model.stats) for model in self._repository.models()]
        versions = self._versions(name, version)
        return [reports.statistics(self._repository.find(name, each).stats) for each in versions]

    def explain(self, name: str = "", version: str = "") -> list[dict[str, Any]]:
        models = self._repository.find(name, version).parts() if name else self._repository.models()
        facts = [facts_of(each) for each in dict.fromkeys(models) if isinstance(each, ServedModel)]
        if name:
            for each in facts:
                each["findings"] = findings.explain(each | {"watched_secs": None}, facts)
        return facts

    async def index(self, ready_only: bool = False) -> list[dict[str, str]]:
        return await self._repository.index(ready_only)

    async def model_status(self) -> list[dict[str, Any]]:
        return await self._repository.status()

    def device_use(self) -> list[dict[str, Any]]:
        return self._metrics.device_use()

    async def load_model(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        if not self.accepts_loads:
            raise shutting_down()
        await self._repository.load(name, config, files)

    async def unload_model(self, name: str, unload_dependents: bool = False) -> None:
        await self._repository.unload(name, unload_dependents)

    def trace_settings(self, model_name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        if model_name:
            self._repository.find(model_name, "")
        if changes:
            self._tracer.update_settings(changes, model_name)
        return self._tracer.get_settings(model_name)

    def log_settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return logs.update_log_settings(changes) if changes else logs.get_log_settings()

    def metrics_page(self) -> bytes:
        return self._metrics.render()

    def _versions(self, name: str, version: str) -> list[str]:
        """Raises if there are none."""
        model = self._repository.find(name, version)
        return [model.version] if version else self._repository.versions(name)
