"""ModelStreamInfer: many requests on one call, each with any number of responses.

As in Triton, ordinary models and refusals answer in the order of their requests, while a
decoupled model's responses go out as they come. An error is a message like any other, unless
the client sent the header `triton_grpc_error: true`; then it ends the call with its status.

A request stays open until its last response has been written. The engine's window limits each
decoupled request's unwritten responses, and reading pauses while the stream holds too many open
requests, or too many bytes in either direction.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tritoncore.errors import Code, ServingError, shutting_down
from tritoncore.messages import Call, InferResponse
from tritoncore_frontends.grpc.calls import (
    Incoming,
    Outgoing,
    StreamCall,
    reportable,
)
from tritoncore_frontends.grpc.decoding import Delivery, identify
from tritoncore_frontends.grpc.encoding import encode_response, encode_stream_error
from tritoncore_frontends.grpc.inference import Inference

if TYPE_CHECKING:
    from tritoncore.scheduling import ServedModel

_MAX_OPEN_REQUEST_BYTES = 256 << 20


@dataclass(slots=True, eq=False)
class _Exchange:
    """One open request."""

    call: Call | None = None
    model: "ServedModel | None" = None
    delivery: Delivery | None = None
    nbytes: int = 0
    in_order: bool = True
    held: "_Answer | None" = None
    """Its answer, while that waits for the answers to earlier requests."""


# The message, its request, whether it is that request's last, and its error.
_Answer = tuple[Outgoing, _Exchange, bool, ServingError | None]


class InferStream:
    def __init__(self, inference: Inference, call: StreamCall) -> None:
        self._inference = inference
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._errors_end_call = dict(call.metadata).get("triton_grpc_error") == "true"
        self._open: set[_Exchange] = set()
        self._order: deque[_Exchange] = deque()
        # While it is not empty, its head is being written or is about to be.
        self._outbox: deque[_Answer] = deque()
        self._open_request_bytes = 0
        self._unwritten_bytes = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._reading = True
        self._no_more_requests = False
        self._last_status: ServingError | None = None
        self._ended = False
        call.read()

    def on_message(self, message: Incoming | None) -> None:
        self._reading = False
        if message is None:
            self._no_more_requests = True
        elif not self._no_more_requests:
            self._submit(message)
        self._advance()

    def on_written(self) -> None:
        message, exchange, final, _ = self._outbox.popleft()
        self._unwritten_bytes -= len(message)
        if self._outbox:
            self._write()
        if final:
            self._close(exchange)
        elif exchange.call:
            exchange.call.mark_read()
        if not self._reading or self._no_more_requests:
            self._advance()

    def on_cancel(self) -> None:
        self._ended = True
        self._outbox.clear()
        self._abandon_requests()

    def on_shutdown(self) -> None:
        if not self._no_more_requests:
            self._no_more_requests, self._last_status = True, shutting_down()
        self._advance()

    def _submit(self, wire: Incoming) -> None:
        inference, exchange = self._inference, _Exchange()
        self._open.add(exchange)
        try:
            request, exchange.delivery = inference.decode(wire, self._call.metadata)
            exchange.call = inference.engine.submit(
                request, partial(self._on_response, exchange), window=inference.window
            )
        except Exception as error:
            about = identify(wire)
            refusal = InferResponse(
                about.model_name, about.model_version, about.id, {}, error=reportable(error)
            )
            self._order.append(exchange)
            self._on_response(exchange, refusal)
            return
        if not request.sequence_id:
            # A sequence in the backlog waits for another's end, which may be still unread.
            exchange.nbytes = len(wire)
            self._open_request_bytes += len(wire)
        exchange.model = inference.find_model(request)
        if exchange.model and exchange.model.decoupled:
            exchange.in_order = False
        else:
            self._order.append(exchange)

    def _on_response(self, exchange: _Exchange, response: InferResponse) -> None:
        if exchange not in self._open:
            return
        if exchange.model is None and exchange.call:
            self._settle_order(exchange, response)
        delivery, error = exchange.delivery, response.error
        if not error:
            is_bare_flag = response.final and not (response.outputs or response.parameters)
            if is_bare_flag and not exchange.in_order and not (delivery and delivery.empty_final):
                self._close(exchange)
                self._advance()
                return
            try:
                placed = None
                if delivery and (delivery.spans or delivery.classes):
                    placed = self._inference.deliver(response, delivery, exchange.model)
                message = encode_response(response, placed, streamed=True)
            except Exception as failure:
                error = reportable(failure)
        if error:
            message = encode_stream_error(response, error)

        self._unwritten_bytes += len(message)
        if exchange.in_order:
            exchange.held = message, exchange, True, error
            self._release_in_order()
            if self._stall_timer is None:
                self._watch_for_stall()
        else:
            self._queue((message, exchange, response.final, error))

    def _settle_order(self, exchange: _Exchange, response: InferResponse) -> None:
        """Only now can we tell whether a model that was loaded on demand is decoupled."""
        exchange.model = self._inference.find_model(response)
        decoupled = not response.final or (exchange.model and exchange.model.decoupled)
        if decoupled and exchange.in_order:
            exchange.in_order = False
            self._order.remove(exchange)
            self._release_in_order()

    def _release_in_order(self) -> None:
        while self._order and (answer := self._order[0].held):
            self._order.popleft().held = None
            self._queue(answer)

    def _queue(self, answer: _Answer) -> None:
        if not self._outbox:
            # Responses come in bursts. Waiting for the rest lets them share a packet.
            self._loop.call_soon(self._write)
        self._outbox.append(answer)

    def _write(self) -> None:
        if self._ended:
            return
        outbox = self._outbox
        message, _, _, error = outbox[0]
        if error and self._errors_end_call:
            self._finish(error)
        else:
            self._call.write(message, more=len(outbox) > 1 and not outbox[1][3])

    def _advance(self) -> None:
        """Reads on, or ends the call, if the time has come."""
        if self._ended:
            return
        if self._no_more_requests:
            if not self._open and not self._outbox:
                self._finish(self._last_status)
        elif (
            not self._reading
            and len(self._open) < self._inference.max_stream_requests
            and self._open_request_bytes < _MAX_OPEN_REQUEST_BYTES
            and self._unwritten_bytes <= self._inference.window.nbytes
        ):
            self._reading = True
            self._call.read()

    def _watch_for_stall(self, head: _Answer | None = None) -> None:
        """Ordinary models answer whether or not the client reads, so only time limits the pile."""
        self._stall_timer = None
        timeout = self._inference.engine.settings.stalled_reader_timeout_secs
        if (
            not timeout
            or not self._outbox
            or self._unwritten_bytes <= self._inference.window.nbytes
        ):
            return
        if self._outbox[0] is not head:
            self._stall_timer = self._loop.call_later(
                timeout, self._watch_for_stall, self._outbox[0]
            )
            return
        # The status has to wait for the write that is under way.
        self._outbox = deque([head])
        self._abandon_requests()
        self._no_more_requests = True
        self._last_status = ServingError(
            f"the client read no response for {timeout:g} s (--stalled-reader-timeout-secs)",
            Code.CANCELLED,
        )

    def _close(self, exchange: _Exchange) -> None:
        self._open.discard(exchange)
        self._open_request_bytes -= exchange.nbytes
        # Its callback refers back to the exchange, and that cycle would wait for the collector.
        exchange.call = None

    def _abandon_requests(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        abandoned, self._open = self._open, set()
        self._order.clear()
        for exchange in abandoned:
            call, exchange.call, exchange.held = exchange.call, None, None
            if call:
                call.cancel()

    def _finish(self, error: ServingError | None) -> None:
        self.on_cancel()
        self._call.finish(error)
