"""What the server does for a backend: nested inference, model control and custom metrics."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeAlias

from tritoncore.backend.request import Request
from tritoncore.messages import Call, InferRequest, OnResponse, Window

MetricKind: TypeAlias = Literal["counter", "gauge", "histogram"]


class Metric(Protocol):
    """One series. An operation that its kind lacks raises `ServingError`."""

    def value(self) -> float: ...

    def increment(self, amount: float) -> None: ...

    def set(self, value: float) -> None: ...

    def observe(self, value: float) -> None: ...

    def close(self) -> None:
        """The series goes when all who asked for it have closed it."""


class MetricFamily(Protocol):
    def metric(self, labels: Mapping[str, str], buckets: Sequence[float] | None = None) -> Metric:
        """Those who ask for the same labels share one series."""

    def close(self) -> None:
        """The family goes when all who asked for it have closed it."""


class Services(Protocol):
    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The server's loop. From another thread, reach `submit` and the coroutines through it."""

    @property
    def stream_window(self) -> Window:
        """The server's default bound on unread responses."""

    def submit(
        self,
        request: InferRequest,
        on_response: OnResponse,
        *,
        window: Window | None = None,
        parents: Sequence[Request] = (),
    ) -> Call:
        """Starts a request, or raises `ServingError`. For the loop only.

        `on_response` is called later, on the loop. A decoupled model needs a `window`.

        `parents` are the running requests on whose behalf the call is made. It is cancelled once
        they all are, and refused if it needs an instance or a resource that they hold.
        """

    async def load_model(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        """`config` is JSON, and `files` maps paths in the model's folder to their content."""

    async def unload_model(self, name: str, unload_dependents: bool = False) -> None: ...

    def is_model_ready(self, name: str, version: str = "") -> bool:
        """For the loop only."""

    def metric_family(self, name: str, description: str, kind: MetricKind) -> MetricFamily:
        """A family on the server's metrics page. Any thread may use it."""

    def report_fatal(self, reason: str) -> None:
        """The process cannot recover, as after a sticky CUDA error: fails liveness. Any thread."""
