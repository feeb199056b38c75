"""This package in a process that a model has started, whose calls the model's worker makes.

Each call is one connection to the worker, so it does not matter who forks, or when.
"""

from __future__ import annotations

import json
from copy import copy
from multiprocessing.connection import Client, Connection
from typing import TYPE_CHECKING, Any

from ._errors import TritonModelException
from ._request import TRITONSERVER_MEMORY_CPU, InferenceRequest, PreferredMemory
from ._response import InferenceResponse, InferenceResponseSender, ResponseIterator

if TYPE_CHECKING:
    import asyncio


class WorkerHost:
    def __init__(self, worker: str) -> None:
        self._address, self._key, self.model_dir = json.loads(worker)

    def _open(self, method: str, *arguments: Any) -> Connection:
        try:
            connection = Client(self._address, "AF_UNIX", authkey=self._key.encode())
        except OSError as error:
            raise TritonModelException(f"the model's process cannot be reached: {error}") from None
        connection.send((method, arguments))
        return connection

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._open(method, *arguments) as connection:
            return _receive(connection)

    def infer(self, request: InferenceRequest) -> InferenceResponse:
        response: InferenceResponse = self._call("infer", _to_host(request))
        return response

    def infer_into(self, request: InferenceRequest, future: asyncio.Future[Any]) -> None:
        def settle(call: asyncio.Future[Any]) -> None:
            if not future.done():
                error = call.exception()
                future.set_exception(error) if error else future.set_result(call.result())

        future.get_loop().run_in_executor(None, self.infer, request).add_done_callback(settle)

    def stream(self, request: InferenceRequest) -> ResponseIterator:
        return _Responses(self._open("stream", _to_host(request)))

    def make_sender(self) -> InferenceResponseSender:
        raise TritonModelException("only a request that execute was given has a response sender")

    def ask(self, service: str, *arguments: Any) -> Any:
        return self._call("ask", service, *arguments)

    def tell(self, service: str, *arguments: Any) -> None:
        self._call("tell", service, *arguments)

    def log(self, level: int, message: str) -> None:
        self._call("log", level, message)


class _Responses(ResponseIterator):
    """Dropping it closes the connection, which cancels the call."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _next(self) -> InferenceResponse | None:
        self._connection.send("next")
        response: InferenceResponse | None = _receive(self._connection)
        return response

    def __next__(self) -> InferenceResponse:
        if (response := self._next()) is None:
            raise StopIteration
        return response

    async def __anext__(self) -> InferenceResponse:
        import asyncio

        if (response := await asyncio.to_thread(self._next)) is None:
            raise StopAsyncIteration
        return response

    def cancel(self) -> None:
        self._connection.send("cancel")


def _to_host(request: InferenceRequest) -> InferenceRequest:
    """Memory on a GPU cannot be pickled."""
    request = copy(request)
    request._preferred_memory = PreferredMemory(TRITONSERVER_MEMORY_CPU)
    return request


def _receive(connection: Connection) -> Any:
    outcome = connection.recv()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
