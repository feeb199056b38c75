"""Unit-testing a `model.py` without a server. docs/python-models.md has an example."""

from __future__ import annotations

import asyncio
import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Union, cast

from . import _host
from ._errors import TritonError, TritonModelException
from ._request import InferenceRequest
from ._response import InferenceResponse, InferenceResponseSender, ResponseIterator

__all__ = ["FakeServer", "RecordingSender", "sender_of"]

Model = Callable[[InferenceRequest], Union[InferenceResponse, Iterable[InferenceResponse]]]


class RecordingSender(InferenceResponseSender):
    """The response sender of a request that a test made."""

    def __init__(self) -> None:
        self.responses: list[InferenceResponse] = []
        self.cancelled = False
        """Set it to see what the model does when its request is cancelled."""

    @property
    def ended(self) -> bool:
        """Whether the final flag has been sent."""
        return self._closed

    def is_cancelled(self) -> bool:
        return self.cancelled

    def _deliver(self, response: InferenceResponse | None, final: bool) -> None:
        if response is not None:
            kept = copy.copy(response)
            kept._tensors = [copy.deepcopy(t) if t.is_cpu() else t for t in response._tensors]
            self.responses.append(kept)


def sender_of(request: InferenceRequest) -> RecordingSender:
    return cast(RecordingSender, request.get_response_sender())


class _Responses(ResponseIterator):
    def __init__(self, responses: Iterable[InferenceResponse]) -> None:
        self._responses = iter(responses)

    def __next__(self) -> InferenceResponse:
        return next(self._responses)

    async def __anext__(self) -> InferenceResponse:
        for response in self._responses:
            return response
        raise StopAsyncIteration

    def cancel(self) -> None:
        self._responses = iter(())


class FakeServer:
    """Inside `with FakeServer(models)`, calls to other models go to plain functions.

    Each takes the request and returns a response, or an iterable of them for a decoupled model.
    Metrics are kept in memory, and `Logger` writes to the `logging` module.
    """

    def __init__(self, models: Mapping[str, Model] | None = None, model_dir: str = ".") -> None:
        self.model_dir = model_dir
        self._models = dict(models or {})
        self._loaded = set(self._models)
        self._handles = itertools.count(1)
        self._keys: dict[int, object] = {}
        self._values: dict[object, float] = {}

    def __enter__(self) -> FakeServer:
        self._outer = _host.current
        _host.current = self
        return self

    def __exit__(self, *exception: object) -> None:
        _host.current = self._outer

    def infer(self, request: InferenceRequest) -> InferenceResponse:
        result = self._call(request)
        if isinstance(result, InferenceResponse):
            return result
        message = f"model '{request._model_name}' is decoupled: call it with decoupled=True"
        return InferenceResponse(error=TritonError(message, TritonError.UNSUPPORTED))

    def infer_into(self, request: InferenceRequest, future: asyncio.Future[Any]) -> None:
        future.set_result(self.infer(request))

    def stream(self, request: InferenceRequest) -> ResponseIterator:
        result = self._call(request)
        return _Responses([result] if isinstance(result, InferenceResponse) else result)

    def _call(self, request: InferenceRequest) -> InferenceResponse | Iterable[InferenceResponse]:
        if request._model_name not in self._loaded:
            return InferenceResponse(error=_absent(request._model_name))
        return self._models[request._model_name](request)

    def make_sender(self) -> InferenceResponseSender:
        return RecordingSender()

    def log(self, level: int, message: str) -> None:
        logging.getLogger("triton_python_backend_utils").log(level, "%s", message)

    def ask(self, service: str, *arguments: Any) -> Any:
        subject = arguments[0]
        if service == "is_model_ready":
            return subject in self._loaded
        if service == "load_model":
            if subject not in self._models:
                raise TritonModelException(_absent(subject))
            return self._loaded.add(subject)
        if service == "unload_model":
            return self._loaded.discard(subject)
        if service == "value":
            return self._values.get(self._keys[subject], 0.0)
        handle = next(self._handles)
        if service == "open_family":
            self._keys[handle] = subject
        else:
            self._keys[handle] = (self._keys[subject], frozenset(arguments[1].items()))
        return handle

    def tell(self, service: str, *arguments: Any) -> None:
        if service in ("increment", "set"):
            handle, value = arguments
            before = self.ask("value", handle) if service == "increment" else 0.0
            self._values[self._keys[handle]] = before + value


def _absent(name: str) -> TritonError:
    return TritonError(
        f"no server is running, and no FakeServer has the model '{name}'", TritonError.NOT_FOUND
    )
