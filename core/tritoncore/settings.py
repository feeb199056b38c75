"""What an operator can set on the core. Frontends keep their own options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tritoncore.messages import Window

BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
"""The spellings that Triton takes, in any case."""


@dataclass(frozen=True, slots=True)
class ResourceLimit:
    """One `--rate-limit-resource`. Without a device it holds for every device."""

    name: str
    count: int
    device: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Each field is named after its `tritoncore serve` flag, whose help describes it."""

    id: str = "triton"
    exit_timeout_secs: float = 30
    exit_delay_secs: float = 0

    model_repository: Sequence[str] = ()
    model_control_mode: Literal["none", "poll", "explicit"] = "none"
    load_model: Sequence[str] = ()
    repository_poll_secs: float = 15
    exit_on_error: bool = True
    strict_readiness: bool = True
    disable_auto_complete_config: bool = False
    model_config_name: str = ""
    model_namespacing: bool = False
    model_load_thread_count: int = 4
    model_load_retry_count: int = 0
    model_drain_timeout_secs: float = 30
    allow_model_upload: bool = True
    load_on_demand: bool = False
    unload_idle_secs: float = 0

    backend_directory: str = "/opt/tritonserver/backends"
    backend_config: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By backend name; the entry under "" is for all backends."""

    cpu_budget: int = 0
    """0 derives it from the affinity mask and the cgroup quota."""
    gpu_fallback_to_cpu: bool = False
    min_supported_compute_capability: float = 6.0
    pinned_memory_pool_byte_size: int = 256 << 20
    cuda_memory_pool_byte_size: Sequence[tuple[int, int]] = ()
    """Pairs of a GPU and its bytes."""
    enable_peer_access: bool = True

    rate_limit: Literal["off", "execution_count"] = "off"
    rate_limit_resource: Sequence[ResourceLimit] = ()
    staged_batches: int | None = None
    """For each model; None is twice its instance count."""
    execute_timeout_secs: float = 0
    stream_window: Window = field(default_factory=Window)
    stalled_reader_timeout_secs: float = 120
    max_held_bytes: int = 0
    """0 for a quarter of the memory that the server may use, up to 4 GiB."""
    response_cache_bytes: int = 0
    allow_client_shm: bool = False

    allow_metrics: bool = True
    allow_gpu_metrics: bool = True
    allow_cpu_metrics: bool = True
    metrics_interval_ms: float = 2000
    metrics_config: Mapping[str, str] = field(default_factory=dict)
    trace_config: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By trace mode; the entry under "" holds the global settings."""
