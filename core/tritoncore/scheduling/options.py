"""Scheduling settings that a model may give itself, as parameters named `tritoncore.*`."""

from tritoncore.config.schema import ModelConfig
from tritoncore.settings import Settings


def _option(config: ModelConfig, name: str) -> str:
    key = f"tritoncore.{name}"
    # Indexing a protobuf map would insert the key.
    return config.parameters[key].string_value if key in config.parameters else ""


def execute_timeout(config: ModelConfig, settings: Settings) -> float:
    return float(_option(config, "execute_timeout_secs") or settings.execute_timeout_secs)


def staged_batches(config: ModelConfig, settings: Settings) -> int | None:
    own = _option(config, "staged_batches")
    return int(own) if own else settings.staged_batches


def max_unfinished_requests(config: ModelConfig) -> int:
    """0 for no limit."""
    return int(_option(config, "max_unfinished_requests") or 0)
