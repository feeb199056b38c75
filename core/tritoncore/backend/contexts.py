"""What each hook is given. The server makes these; a backend only reads them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

from tritoncore.backend.loading import Loading
from tritoncore.backend.services import Services
from tritoncore.config.schema import ModelConfig, ModelInstanceGroup

DeviceKind: TypeAlias = Literal["CPU", "GPU", "MODEL"]


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What `tritoncore_backend` yields: the backend's traits, and any state its models share."""

    state: Any = None
    default_model_filename: str = ""
    device_kinds: tuple[DeviceKind, ...] = ("CPU",)
    default_cpu_instances: int = 1
    accepts_device_tensors: bool = False
    """If not, inputs that are on a GPU are copied to the host before `execute`."""
    gpu_trial: str = ""
    """A Python program that fails, with the reason as its last line, if it cannot use GPU 0."""


@dataclass(kw_only=True)
class BackendContext:
    name: str
    config: Mapping[str, str]
    """Its `--backend-config` settings, over those given for all backends."""
    directory: Path
    """The `--backend-directory`."""
    cpu_budget: int
    """The logical CPUs that the whole server may keep busy."""
    services: Services
    logger: logging.Logger
    has_one_model: bool = False
    """The server can never have a second model, so idle threads that spin hold up no other."""
    state: Any = None
    """The `state` of the `Backend` that was yielded."""


@dataclass(kw_only=True)
class ModelContext:
    backend: BackendContext
    name: str
    version: int
    directory: Path
    """The version's folder. Its parent is the model's."""
    config: ModelConfig
    """By the time instances are opened it is complete, with its instance groups filled in."""
    auto_complete: bool
    """False under `--disable-auto-complete-config`."""
    default_max_batch_size: int
    execute_timeout_secs: float
    """0 for none. The server watches a plain `execute`; an async one must watch itself."""
    logger: logging.Logger
    """Writes to the server's log under the model's name."""
    memory_limit_bytes: int = 0
    """For each process that the model has to itself; 0 for none."""
    state: Any = None
    """What `tritoncore_model` yielded."""
    is_check: bool = False
    """Under `tritoncore check`: no instance follows, so raise what one would find at once."""
    loading: Loading = field(default_factory=Loading)
    """Read it anew for each wait: adding instances later is another load."""

    @property
    def parameters(self) -> dict[str, str]:
        return {key: value.string_value for key, value in self.config.parameters.items()}


class InstanceHealth(Protocol):
    """How an instance says whether it can work. Any thread may call these."""

    def down(self, reason: str) -> None:
        """It has lost its state and is recovering. Its sequences fail; other requests wait."""

    def up(self) -> None:
        """It has recovered."""

    def failing(self, reason: str) -> None:
        """It cannot say when it will recover. Unless another instance may serve, requests fail."""

    def dead(self, reason: str) -> None:
        """It will not recover. When a model's last instance is dead, its queue fails."""

    def set_ready(self, ready: bool, reason: str = "") -> None:
        """Changes only what readiness checks say: the instance still gets requests."""


@dataclass(kw_only=True)
class InstanceContext:
    model: ModelContext
    name: str
    group: ModelInstanceGroup
    kind: DeviceKind
    device_id: int | None
    """The CUDA ordinal, when `kind` is "GPU". Run there or raise; never fall back."""
    gpu_uuid: str
    model_file: Path
    """The `default_model_filename`, or this GPU's entry in `cc_model_filenames`. May not exist."""
    threads: int
    """This instance's even share of the CPU budget among the model's instances, at least 1."""
    health: InstanceHealth
