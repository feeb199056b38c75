"""ModelStreamInfer: many requests on one call, each with any number of responses.

As in Triton, ordinary models and refusals answer in the order of their requests, while a
decoupled model's responses go out as they come. An error is a message like any other, unless
the client sent the header `triton_grpc_error: true`; then it ends the call with its status.

A request stays open until its last response has been written. The engine's window limits each
decoupled request's unwritten responses, and reading pauses while the stream holds too many open
requests, or too many bytes in either direction. An ordinary model cannot be made to wait, so its
answers are reckoned with from the time of their requests.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial

from tritoncore.config import ModelConfig
from tritoncore.errors import Code, ServingError
from tritoncore.messages import Call, InferRequest, InferResponse
from tritoncore_frontends.common.delivery import Delivery
from tritoncore_frontends.common.offload import start
from tritoncore_frontends.http2.calls import Incoming, Outgoing, StreamCall, reportable, until
from tritoncore_frontends.kserve.grpc.decoding import identify
from tritoncore_frontends.kserve.grpc.encoding import encode_stream_error
from tritoncore_frontends.kserve.grpc.inference import COUNTED_FROM_BYTES, Inference

_MAX_OPEN_REQUEST_BYTES = 256 << 20
_REQUESTS_BEFORE_AN_ANSWER = 64
_ENSEMBLE_WIDTH = 4


@dataclass(slots=True, eq=False)
class _Exchange:
    """One open request."""

    call: Call | None = None
    delivery: Delivery | None = None
    wants_bare_flag: bool = False
    nbytes: int = 0
    decoupled: bool | None = False
    """None while its model is being loaded on demand."""
    held: "_Answer | None" = None
    """Its answer, while that waits for the answers to earlier requests."""


@dataclass(slots=True)
class _Answer:
    exchange: _Exchange
    final: bool
    error: ServingError | None
    message: Outgoing = b""
    """Empty until it has been encoded."""
    is_counted: bool = False


async def stream_infer(inference: Inference, call: StreamCall) -> None:
    await _InferStream(inference).serve(call)


class _InferStream:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._open: set[_Exchange] = set()
        self._order: deque[_Exchange] = deque()
        self._outbox: deque[_Answer] = deque()
        self._open_request_bytes = 0
        self._unwritten_bytes = self._counted_bytes = 0
        self._awaited: set[_Exchange] = set()
        """The open requests to ordinary models, sequences aside."""
        self._answer_bytes = inference.window.nbytes // _REQUESTS_BEFORE_AN_ANSWER + 1
        """What their answers are expected to take: a recent large one's size."""
        self._has_answered = self._is_abandoned = False
        self._can_read, self._can_write = asyncio.Event(), asyncio.Event()
        self._stall_timer: asyncio.TimerHandle | None = None
        self._stall: ServingError | None = None

    async def serve(self, call: StreamCall) -> None:
        """Writes the answers, while a task of its own reads the requests."""
        errors_end_call, outbox = call.metadata.get(b"triton_grpc_error") == b"true", self._outbox
        reader = self._reader = asyncio.create_task(
            until(self._inference.stopping, self._read, call)
        )
        reader.add_done_callback(lambda _: self._can_write.set())
        try:
            while outbox or self._open or not reader.done():
                if not (outbox and (answer := outbox[0]).message):
                    self._can_write.clear()
                    await self._can_write.wait()
                    continue
                if answer.error and errors_end_call:
                    raise answer.error
                await call.write(answer.message)
                if self._stall:
                    raise self._stall
                size, answer.message = len(outbox.popleft().message), b""
                self._unwritten_bytes -= size
                if answer.is_counted:
                    self._counted_bytes -= size
                    self._inference.unread.release_bytes(size)
                if answer.final:
                    self._close(answer.exchange)
                elif answer.exchange.call:
                    answer.exchange.call.mark_read()
                self._can_read.set()
            await reader
        finally:
            self._abandon_requests()

    async def _read(self, call: StreamCall) -> None:
        while (wire := await call.read()) is not None:
            config = await self._submit(wire, call)
            del wire
            while (
                len(self._open) >= self._inference.max_stream_requests
                or self._open_request_bytes >= _MAX_OPEN_REQUEST_BYTES
                or self._unwritten_bytes > self._inference.window.nbytes
                or self._awaits_enough(config)
            ):
                self._can_read.clear()
                await self._can_read.wait()

    def _awaits_enough(self, config: ModelConfig | None) -> bool:
        """Whether the answers to come would fill the window, and the model has its fill too."""
        count = len(self._awaited)
        if not config or count * self._answer_bytes < self._inference.window.nbytes:
            return False
        instances = sum(group.count * (len(group.gpus) or 1) for group in config.instance_group)
        return count >= 2 * max(config.max_batch_size, 1) * (instances or _ENSEMBLE_WIDTH)

    async def _submit(self, wire: Incoming, call: StreamCall) -> ModelConfig | None:
        """Returns the model's config, if this request is now awaited."""
        inference, exchange = self._inference, _Exchange()
        try:
            decoded = await inference.read(wire, call)
            if self._is_abandoned:
                return None
            self._add(exchange)
            request, exchange.delivery, exchange.wants_bare_flag = decoded
            exchange.call = inference.server.submit(
                request, partial(self._on_response, exchange), window=inference.window
            )
        except Exception as error:
            self._add(exchange)
            name, version, id = identify(wire)
            self._on_response(
                exchange, InferResponse(name, version, id, {}, error=reportable(error))
            )
            return None
        config = self._config_of(request)
        exchange.decoupled = config.model_transaction_policy.decoupled if config else None
        if exchange.decoupled:
            self._order.pop()
        if request.sequence_id:
            return None  # One in the backlog waits for another's end, which may be still unread.
        exchange.nbytes = len(wire)
        self._open_request_bytes += len(wire)
        if exchange.decoupled is not False:
            return None
        self._awaited.add(exchange)
        return config

    def _add(self, exchange: _Exchange) -> None:
        if exchange not in self._open:
            self._open.add(exchange)
            self._order.append(exchange)

    def _config_of(self, about: InferRequest | InferResponse) -> ModelConfig | None:
        try:
            return self._inference.server.model(about.model_name, about.model_version).config
        except ServingError:
            return None

    def _on_response(self, exchange: _Exchange, response: InferResponse) -> None:
        if exchange not in self._open:
            return
        if exchange.decoupled is None:
            config = self._config_of(response) or ModelConfig()
            exchange.decoupled = not response.final or config.model_transaction_policy.decoupled
            if exchange.decoupled:
                self._order.remove(exchange)
                self._release_in_order()
        is_bare_flag = response.final and not (
            response.outputs or response.parameters or response.error
        )
        if is_bare_flag and exchange.decoupled and not exchange.wants_bare_flag:
            self._close(exchange)
            self._can_read.set()
            self._can_write.set()
            return
        answer = _Answer(exchange, response.final, response.error)
        if exchange.decoupled:
            self._outbox.append(answer)
        else:
            exchange.held = answer
            self._release_in_order()
        start(self._encode(answer, response))

    async def _encode(self, answer: _Answer, response: InferResponse) -> None:
        exchange = answer.exchange
        try:
            if not answer.error:
                answer.message = await self._inference.write(response, exchange.delivery, True)
                self._count(answer)
        except Exception as error:
            answer.error = reportable(error)
            if exchange.call and not answer.final:
                exchange.call.cancel()  # Its later responses would follow a gap.
        if answer.error:
            answer.message = encode_stream_error(response, answer.error)
        self._unwritten_bytes += len(answer.message)
        self._can_write.set()
        if not (exchange.decoupled or self._stall_timer):
            self._watch_for_stall()

    def _count(self, answer: _Answer) -> None:
        size = len(answer.message)
        if answer.exchange in self._awaited:
            recent = self._answer_bytes * 15 // 16 if self._has_answered else 0
            self._answer_bytes, self._has_answered = max(size, recent), True
        if size >= COUNTED_FROM_BYTES and not self._is_abandoned:
            self._inference.unread.hold_bytes(size)
            self._counted_bytes += size
            answer.is_counted = True

    def _release_in_order(self) -> None:
        while self._order and (answer := self._order[0].held):
            self._order.popleft().held = None
            self._outbox.append(answer)
            self._can_write.set()

    def _watch_for_stall(self, head: _Answer | None = None) -> None:
        """Ordinary models answer whether or not the client reads, so only time limits the pile."""
        self._stall_timer = None
        timeout = self._inference.server.settings.stalled_reader_timeout_secs
        if (
            not timeout
            or not self._outbox
            or self._unwritten_bytes + self._answer_bytes <= self._inference.window.nbytes
        ):
            return
        if self._outbox[0] is not head or not head.message:
            self._stall_timer = asyncio.get_running_loop().call_later(
                timeout, self._watch_for_stall, self._outbox[0]
            )
            return
        # The status has to wait for the write that is under way.
        self._abandon_requests()
        self._stall = ServingError(
            f"the client read no response for {timeout:g} s (--stalled-reader-timeout-secs)",
            Code.CANCELLED,
        )

    def _close(self, exchange: _Exchange) -> None:
        self._open.discard(exchange)
        self._awaited.discard(exchange)
        self._open_request_bytes -= exchange.nbytes
        # Its callback refers back to the exchange, and that cycle would wait for the collector.
        exchange.call = None

    def _abandon_requests(self) -> None:
        if not (self._reader.cancel() or self._reader.cancelled()):
            self._reader.exception()  # The call ends for another reason.
        self._is_abandoned = True
        self._inference.unread.release_bytes(self._counted_bytes)
        self._counted_bytes = 0
        self._outbox.clear()
        self._awaited.clear()
        if self._stall_timer:
            self._stall_timer.cancel()
        abandoned, self._open = self._open, set()
        self._order.clear()
        for exchange in abandoned:
            call, exchange.call, exchange.held = exchange.call, None, None
            if call:
                call.cancel()
