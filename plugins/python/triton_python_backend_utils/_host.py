"""What this package needs from around it: a worker's server, or the stand-in for unit tests."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import asyncio

    from ._request import InferenceRequest
    from ._response import InferenceResponse, InferenceResponseSender, ResponseIterator


class Host(Protocol):
    model_dir: str

    def infer(self, request: InferenceRequest) -> InferenceResponse: ...

    def infer_into(self, request: InferenceRequest, future: asyncio.Future[Any]) -> None: ...

    def stream(self, request: InferenceRequest) -> ResponseIterator: ...

    def make_sender(self) -> InferenceResponseSender:
        """For a request that did not come from the server."""

    def ask(self, service: str, *arguments: Any) -> Any:
        """Waits for the result, or raises `TritonModelException`."""

    def tell(self, service: str, *arguments: Any) -> None:
        """Gets no answer. The services that let go of something are safe in `__del__`."""

    def log(self, level: int, message: str) -> None:
        """`level` is one of the `logging` module's."""


current: Host
WORKER_VARIABLE = "TRITONCORE_WORKER"
"""Tells the processes that a model starts how to reach its worker."""


def __getattr__(name: str) -> Host:
    """Runs only while no worker has set `current`."""
    if name != "current":
        raise AttributeError(name)
    global current
    if worker := os.environ.get(WORKER_VARIABLE):
        from ._descendant import WorkerHost

        current = WorkerHost(worker)
    else:
        from .testing import FakeServer

        current = FakeServer()
    return current
