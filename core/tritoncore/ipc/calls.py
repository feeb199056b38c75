"""Business logic scripting: runs a child's calls to other models. For the server's loop only."""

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
    Window,
)
from tritoncore.ipc.codec import pack_error, pack_parameters
from tritoncore.ipc.link import Link
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.wire import Message

_SEQUENCE_START, _SEQUENCE_END = 1, 2


class Calls:
    def __init__(
        self, link: Link, services: Services, parents: Callable[..., Sequence[Request]]
    ) -> None:
        self._link = link
        self.services_of: Callable[[int], Services] = lambda model: services
        """By the number of the model that calls, in a child that has several."""
        self._parents = parents
        self._open: dict[int, Call] = {}
        link.handlers[wire.CALL] = self._start
        link.handlers[wire.CALL_READ] = self._mark_read
        link.handlers[wire.CALL_CANCEL] = self._cancel

    def _start(
        self,
        number: int,
        origin: Message,
        streamed: bool | tuple[int, int],
        fields: Message,
        model: int = 0,
        priority: int = 0,
    ) -> None:
        """`streamed` is a window, or True for the server's default."""
        name, version, request_id, tensors, outputs, parameters, sequence, flags, *rest = fields
        request = InferRequest(
            name, self._link.unpack(tensors), version, request_id, outputs, parameters or {}
        )
        request.timeout_us, request.trace_parent, request.device_outputs = rest
        if sequence or flags:
            request.sequence_id = sequence
            request.sequence_start = bool(flags & _SEQUENCE_START)
            request.sequence_end = bool(flags & _SEQUENCE_END)
        request.priority = priority
        try:
            services = self.services_of(model)
            window = None
            if streamed:
                window = services.stream_window if streamed is True else Window(*streamed)
            self._open[number] = services.submit(
                request,
                partial(self._forward, number),
                window=window,
                parents=self._parents(*origin),
            )
        except ServingError as error:
            if error.code is Code.UNSUPPORTED and not streamed and "decoupled" in error.message:
                hint = f"model '{name}' is decoupled, so call it with decoupled=True"
                error = ServingError(hint, error.code)
            self._link.send(
                (wire.CALL_RESPONSE, number, ([], None, pack_error(error)), True, version)
            )

    def _forward(self, number: int, response: InferResponse) -> None:
        if number not in self._open:
            return
        if response.final:
            del self._open[number]
        error = response.error and pack_error(response.error)
        result = self._link.pack(response.outputs), pack_parameters(response.parameters), error
        # While other responses are expected, they may as well share a write.
        send = self._link.post if self._open else self._link.send
        send((wire.CALL_RESPONSE, number, result, response.final, response.model_version))

    def _mark_read(self, number: int) -> None:
        if call := self._open.get(number):
            call.mark_read()

    def _cancel(self, number: int, reader_gone: bool) -> None:
        if call := self._open.pop(number, None) if reader_gone else self._open.get(number):
            call.cancel()

    def cancel_all(self) -> None:
        while self._open:
            self._open.popitem()[1].cancel()
