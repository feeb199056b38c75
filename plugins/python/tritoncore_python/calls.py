"""Business logic scripting: runs a worker's calls to other models. For the server's loop only."""

from collections.abc import Callable, Sequence
from functools import partial

from tritoncore.backend import (
    Call,
    Code,
    InferRequest,
    InferResponse,
    Request,
    Services,
    ServingError,
)
from tritoncore_python.link import Link, pack_error
from tritoncore_worker import wire
from tritoncore_worker.wire import Message

_SEQUENCE_START, _SEQUENCE_END = 1, 2


class Calls:
    def __init__(
        self, link: Link, services: Services, parents: Callable[..., Sequence[Request]]
    ) -> None:
        self._link = link
        self._services = services
        self._parents = parents
        self._open: dict[int, Call] = {}
        link.handlers[wire.CALL] = self._start
        link.handlers[wire.CALL_READ] = self._mark_read
        link.handlers[wire.CALL_CANCEL] = self._cancel

    def _start(self, number: int, origin: Message, streamed: bool, fields: Message) -> None:
        name, version, request_id, tensors, outputs, parameters, sequence, flags, *rest = fields
        request = InferRequest(
            name, self._link.unpack(tensors), version, request_id, outputs, parameters or {}
        )
        request.timeout_us, request.trace_parent, request.device_outputs = rest
        if sequence or flags:
            request.sequence_id = sequence
            request.sequence_start = bool(flags & _SEQUENCE_START)
            request.sequence_end = bool(flags & _SEQUENCE_END)
        try:
            self._open[number] = self._services.submit(
                request,
                partial(self._forward, number),
                window=self._services.stream_window if streamed else None,
                parents=self._parents(*origin),
            )
        except ServingError as error:
            if error.code is Code.UNSUPPORTED and not streamed and "decoupled" in error.message:
                hint = f"model '{name}' is decoupled, so call it with decoupled=True"
                error = ServingError(hint, error.code)
            self._link.send((wire.CALL_RESPONSE, number, ([], None, pack_error(error)), True))

    def _forward(self, number: int, response: InferResponse) -> None:
        if number not in self._open:
            return
        if response.final:
            del self._open[number]
        parameters = response.parameters and {
            str(key): value if type(value) in (bool, int, float) else str(value)
            for key, value in response.parameters.items()
        }
        error = response.error and pack_error(response.error)
        result = self._link.pack(response.outputs), parameters, error
        # While other responses are expected, they may as well share a write.
        send = self._link.post if self._open else self._link.send
        send((wire.CALL_RESPONSE, number, result, response.final))

    def _mark_read(self, number: int) -> None:
        if call := self._open.get(number):
            call.mark_read()

    def _cancel(self, number: int, reader_gone: bool) -> None:
        if call := self._open.pop(number, None) if reader_gone else self._open.get(number):
            call.cancel()

    def cancel_all(self) -> None:
        while self._open:
            self._open.popitem()[1].cancel()
