"""The `Services` that a hosted backend is given. Each is a message to the server."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from tritoncore.backend import Request
from tritoncore.backend.services import MetricKind
from tritoncore.errors import ServingError
from tritoncore.ipc.codec import pack_parameters, unpack_error
from tritoncore.ipc.host.devices import ask
from tritoncore.ipc.host.requests import HostedRequest, Requests
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message
from tritoncore.messages import InferRequest, InferResponse, OnResponse, Window


class HostServices:
    def __init__(self, requests: Requests, stream_window: Window) -> None:
        self.loop = requests.loop
        self.stream_window = stream_window
        self._requests = requests
        self._channel = requests.channel
        self._model = 0
        self._numbers = itertools.count(1)
        self._calls: dict[int, tuple[str, str, OnResponse]] = {}
        self._channel.handlers[wire.CALL_RESPONSE] = self._receive

    def for_model(self, number: int) -> "HostServices":
        """The server has to know whose load a call may hold up."""
        services = copy(self)
        services._model = number
        return services

    def submit(
        self,
        request: InferRequest,
        on_response: OnResponse,
        *,
        window: Window | None = None,
        parents: Sequence[Request] = (),
    ) -> "_Call":
        """A refusal comes as the final response, since the server is not waited for."""
        fields = (
            *map(str, (request.model_name, request.model_version, request.id)),
            self._requests.pack(dict(request.inputs), stay_on_gpu=request.inputs),
            list(map(str, request.outputs)),
            pack_parameters(request.parameters),
            request.sequence_id if type(request.sequence_id) is str else int(request.sequence_id),
            bool(request.sequence_start) | bool(request.sequence_end) << 1,
            int(request.timeout_us),
            str(request.trace_parent),
            bool(request.device_outputs),
        )
        number = next(self._numbers)
        self._calls[number] = request.model_name, request.id, on_response
        origin = None, [parent.key for parent in parents if isinstance(parent, HostedRequest)]
        streamed = (window.count, window.nbytes) if window else False
        priority = int(request.priority)
        self._channel.send((wire.CALL, number, origin, streamed, fields, self._model, priority))
        return _Call(self._channel, number)

    def _receive(self, number: int, result: Message, final: bool, version: str) -> None:
        name, request_id, on_response = self._calls.pop(number) if final else self._calls[number]
        tensors, parameters, error = result
        outputs = self._requests.codec.unpack(tensors)
        error = error and unpack_error(error)
        response = InferResponse(name, version, request_id, outputs, parameters, error, final)
        self.loop.call_soon_threadsafe(self._deliver, on_response, response)

    def _deliver(self, on_response: OnResponse, response: InferResponse) -> None:
        try:
            self._requests.devices.fetch(response.outputs, True, None)
        except ServingError as error:
            response.outputs, response.error = {}, error
        on_response(response)

    async def load_model(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        given = files and {str(path): bytes(content) for path, content in files.items()}
        await asyncio.to_thread(ask, self._channel, "load_model", self._model, name, config, given)

    async def unload_model(self, name: str, unload_dependents: bool = False) -> None:
        arguments = self._model, name, bool(unload_dependents)
        await asyncio.to_thread(ask, self._channel, "unload_model", *arguments)

    def is_model_ready(self, name: str, version: str = "") -> bool:
        return bool(ask(self._channel, "is_model_ready", name, version))

    def metric_family(self, name: str, description: str, kind: MetricKind) -> "_Family":
        handle = ask(self._channel, "open_family", name, description, kind)
        return _Family(self._channel, handle, kind)

    def report_fatal(self, reason: str) -> None:
        """It costs only this host, which is replaced."""
        self._channel.send((wire.ASK, 0, "report_fatal", (str(reason),)))


class _Call:
    def __init__(self, channel: Channel, number: int) -> None:
        self._channel = channel
        self._number = number

    def cancel(self) -> None:
        self._channel.send((wire.CALL_CANCEL, self._number, False))

    def mark_read(self) -> None:
        self._channel.post((wire.CALL_READ, self._number))


class _Handle:
    def __init__(self, channel: Channel, handle: int, kind: MetricKind) -> None:
        self._channel = channel
        self._handle = handle
        self._kind = kind

    def close(self) -> None:
        self._channel.defer((wire.ASK, 0, "close_metric", (self._handle,)))


class _Family(_Handle):
    def metric(
        self, labels: Mapping[str, str], buckets: Sequence[float] | None = None
    ) -> "_Metric":
        bounds = None if buckets is None else list(map(float, buckets))
        handle = ask(self._channel, "open_metric", self._handle, dict(labels), bounds)
        return _Metric(self._channel, handle, self._kind)


class _Metric(_Handle):
    def value(self) -> float:
        return float(ask(self._channel, "value", self._handle))

    def increment(self, amount: float) -> None:
        is_sound = self._kind == "gauge" or (self._kind == "counter" and amount >= 0)
        self._change("increment", amount, is_sound)

    def set(self, value: float) -> None:
        self._change("set", value, self._kind == "gauge")

    def observe(self, value: float) -> None:
        self._change("observe", value, self._kind == "histogram")

    def _change(self, operation: str, value: Any, is_sound: bool) -> None:
        """Only one that the server will refuse is waited for, to raise its error."""
        if is_sound:
            self._channel.queue((wire.ASK, 0, operation, (self._handle, float(value))))
        else:
            ask(self._channel, operation, self._handle, float(value))
