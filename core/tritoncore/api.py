"""The public API for frontends and for plugins that add routes: all that they see of the server.

Unless a member says otherwise, use it on the server's loop only. Failures raise `ServingError`.
"""

import asyncio
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from tritoncore.config import ModelConfig, config_to_dict
from tritoncore.errors import Code, ServingError
from tritoncore.messages import Call, InferRequest, InferResponse, OnResponse, Window
from tritoncore.settings import Settings
from tritoncore.shared_memory.registry import Kind as RegionKind
from tritoncore.shared_memory.registry import SharedMemory, Span
from tritoncore.sources import Fingerprint, ModelStore
from tritoncore.tensors import CONFIG_DTYPES, Tensor

__all__ = [
    "CONFIG_DTYPES",
    "AsgiApp",
    "Call",
    "Code",
    "Control",
    "Fingerprint",
    "InferRequest",
    "InferResponse",
    "ModelStore",
    "ModelView",
    "RegionKind",
    "Route",
    "ServerApi",
    "ServingError",
    "SharedMemory",
    "Span",
    "Tensor",
    "Window",
    "config_to_dict",
]

AsgiApp: TypeAlias = Callable[[Any, Any, Any], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Route:
    """An ASGI app on the HTTP port.

    An entry point in the group `tritoncore.routes` names a function that is given the `ServerApi`
    and returns routes.
    """

    path: str
    """As in Starlette: `/pets/{name}`, or `/pets/{rest:path}` for everything below."""
    app: AsgiApp
    methods: Collection[str] = ("GET",)
    api: str = "inference"
    """The name by which `--http-restricted-api` guards it: one of the server's, or a new one."""
    describe_error: Callable[[int, str], tuple[int, object]] | None = None
    """Given a refusal's status and message, returns the status and JSON document to send."""
    summary: str = ""
    """This and the rest are for /openapi.json. An app with an `openapi()` describes itself."""
    body: Any = None
    """The type of the request's body: any that msgspec knows, such as a Struct or a dataclass."""
    body_media_type: str = "application/json"
    answer: Any = None
    """The type of the response's JSON."""


class ModelView(Protocol):
    """One loaded version of a model. It may be read after the model has been unloaded."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def config(self) -> ModelConfig:
        """Complete, and not to be changed."""

    @property
    def labels(self) -> Mapping[str, Sequence[str]]:
        """The names of each output's classes."""

    def metadata(self) -> dict[str, Any]:
        """Its name, platform, inputs and outputs, in KServe's form."""


class Control(Protocol):
    """Triton's management APIs. Results have the form that the HTTP routes give as JSON."""

    def server_metadata(self) -> dict[str, Any]: ...

    def model_metadata(self, name: str, version: str = "") -> dict[str, Any]: ...

    def statistics(self, name: str = "", version: str = "") -> list[dict[str, Any]]:
        """Without a name, of every model; without a version, of every version."""

    def explain(self, name: str = "", version: str = "") -> list[dict[str, Any]]:
        """What limits a model and any steps that it has; without a name, every model."""

    async def index(self, ready_only: bool = False) -> list[dict[str, str]]: ...

    async def model_status(self) -> list[dict[str, Any]]:
        """The index's rows of what has been asked for, with devices and counts, for the page."""

    def device_use(self) -> list[dict[str, Any]]:
        """How busy and how full the CPUs and each GPU are. It blocks, so call it on a thread."""

    async def load_model(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        """`config` is JSON, and `files` maps paths in the model's folder to their content."""

    async def unload_model(self, name: str, unload_dependents: bool = False) -> None: ...

    def trace_settings(self, model_name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Makes any changes, and returns the model's settings; without a name, the server's."""

    def log_settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Makes any changes, and returns the settings."""

    def metrics_page(self) -> bytes:
        """In Prometheus's text format. It is slow with many models, and any thread may call it."""


class ServerApi(Protocol):
    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def control(self) -> Control: ...

    @property
    def shared_memory(self) -> SharedMemory: ...

    @property
    def live(self) -> bool: ...

    @property
    def ready(self) -> bool: ...

    def is_model_ready(self, name: str, version: str = "") -> bool: ...

    def model(self, name: str, version: str = "") -> ModelView:
        """The given version, or the highest that is loaded."""

    def models(self) -> Iterable[ModelView]:
        """Every loaded version of every model."""

    async def require_model(self, name: str, version: str = "") -> ModelView:
        """Like `model`, but under `--load-on-demand` it loads one that is not there."""

    def stream(self, request: InferRequest) -> AsyncGenerator[InferResponse, None]:
        """A request's responses, from a model of any kind. An error among them is raised.

        This call submits the request, or refuses it, so start reading at once.
        The model is held back while they go unread. Closing the generator cancels the rest.
        """

    def submit(
        self, request: InferRequest, on_response: OnResponse, *, window: Window | None = None
    ) -> Call:
        """Starts a request without a task. `on_response` is called later, on the loop.

        A decoupled model needs a `window`.
        """

    def before_refusing(self, send_away: Callable[[float], Awaitable[None]]) -> None:
        """A stopping server awaits `send_away(secs)` while it still serves, for about `secs`.

        It is to tell clients to reconnect, since a balancer cannot move an open connection.
        """

    def count_refusal(self, model_name: str, model_version: str = "") -> None:
        """Counts a request that failed before it could be submitted."""

    def request_memory(self, model_name: str, model_version: str, size: int) -> memoryview:
        """Room for a large request that is about to be read, where its model's backend wants it."""

    def hold_bytes(self, count: int) -> None:
        """Counts a buffer toward `--max-held-bytes`. Raises if the server holds too much."""

    def release_bytes(self, count: int) -> None: ...

    def add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Adds a series to the metrics page. `read` is called on the thread that renders it."""

    def add_counter(
        self, name: str, description: str, read: Callable[[], list[tuple[dict[str, str], int]]]
    ) -> None:
        """Like `add_gauge`, but `read` gives the labels and the count of each of its series."""
