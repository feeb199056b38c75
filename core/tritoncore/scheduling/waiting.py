"""Requests that wait for their model: one that loads on demand, or whose old copy went first.

They are pending like any other. Once the model's config has been read, its queue policy applies to
them and its gauge counts them. Until then, only a request's own timeout does. For the loop only.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from time import monotonic_ns
from typing import TypeAlias

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferRequest, InferResponse, OnResponse
from tritoncore.metrics import FailureReason, Metrics, ModelStats
from tritoncore.policies.queue import RequestQueue
from tritoncore.scheduling.alarms import Alarms
from tritoncore.scheduling.budget import Account, Budget, held_size
from tritoncore.scheduling.job import Job, detached
from tritoncore.scheduling.lookup import Models
from tritoncore.scheduling.nesting import join_parents
from tritoncore.scheduling.stream import ResponseStream

Proceed: TypeAlias = Callable[[int], Job | None]
"""Hands a request to its model, given when it began to wait. It may raise."""


class WaitingCall:
    """Once the model is there, it stands for the job that `proceed` gives."""

    rows, length, deadline_ns, later_steps_ns = 1, 1, 0, 0
    batching_key: Hashable = None

    def __init__(
        self,
        room: "_Room",
        request: InferRequest,
        proceed: Proceed,
        on_response: OnResponse,
        parents: Sequence[Job],
    ) -> None:
        self.parents = parents
        self.priority, self.timeout_us = request.priority, request.timeout_us
        self.accepted_ns = monotonic_ns()
        self.on_leaving = ExitStack()
        self._room = room
        self._names = request.model_name, request.model_version, request.id
        self._callbacks: tuple[Proceed, OnResponse] | None = proceed, on_response
        self._job: Job | None = None

    @property
    def stream(self) -> ResponseStream | None:
        return self._job.stream if self._job else None

    def wait_inside(self, context: AbstractContextManager[None]) -> None:
        """Leaves the context when the wait ends. If it cannot be entered, the request fails."""
        try:
            self.on_leaving.enter_context(context)
        except ServingError as error:
            self._room.withdraw(self, detached(error), "OTHER")

    def leave(self, error: ServingError | None) -> None:
        """Ends the wait: with an error, or by going on to the model."""
        assert self._callbacks
        (proceed, on_response), self._callbacks = self._callbacks, None
        self.on_leaving.close()
        if error is None:
            try:
                self._job = proceed(self.accepted_ns)
                return
            except Exception as raised:
                error = detached(raised)
        response = InferResponse(*self._names, {}, None, error)
        asyncio.get_running_loop().call_soon(on_response, response)

    def cancel(self) -> None:
        if self._job:
            self._job.cancel()
        elif self._callbacks:
            error = ServingError("the request was cancelled", Code.CANCELLED)
            self._room.withdraw(self, error, "CANCELED")

    def mark_read(self) -> None:
        if self._job:
            self._job.mark_read()


class _Room:
    """Those that wait for one model."""

    def __init__(self, name: str, budget: Budget, metrics: Metrics, alarms: Alarms) -> None:
        self.calls: dict[WaitingCall, None] = {}
        self._account = Account(budget)
        self._metrics = metrics
        self._alarms = alarms
        self._stats: ModelStats | None = None
        self._config = ModelConfig(name=name)
        self._queue = RequestQueue(self._config, self._drop)

    def enter(self, call: WaitingCall, request: InferRequest) -> None:
        nbytes = held_size(request)
        try:
            with ExitStack() as leaving:
                if call.parents:
                    self._account.add(nbytes)
                else:
                    self._account.admit(nbytes, request.nbytes)
                leaving.callback(self._account.add, -nbytes)
                self._queue.add(call, call.accepted_ns)
                call.on_leaving = leaving.pop_all()
        except ServingError:
            if self._stats:
                self._stats.record_failure("REJECTED", 0)
            raise
        for siblings in join_parents(call):
            call.on_leaving.callback(siblings.discard, call)
        self.calls[call] = None
        self._count(1)
        self._alarms.set(self._expire, self._queue.timeouts.first_rank)

    def adopt(self, config: ModelConfig, version: str, namespace: str) -> None:
        """Puts those who wait already under the model's rules."""
        if self._stats:
            return
        self._config.metric_tags.update(config.metric_tags)
        self._stats = self._metrics.acquire(config.name, version, self._config, namespace)
        self._count(len(self.calls))
        self._queue = RequestQueue(config, self._drop)
        for call in list(self.calls):
            try:
                self._queue.add(call, call.accepted_ns)
            except ServingError as error:
                self._drop(call, detached(error), "REJECTED")
        self._expire()

    def withdraw(self, call: WaitingCall, error: ServingError, reason: FailureReason) -> None:
        self._queue.remove(call)
        self._drop(call, error, reason)

    def close(self, error: ServingError | None) -> None:
        self._alarms.clear(self._expire)
        while self.calls:
            for call in list(self.calls):
                if call in self.calls:
                    self._queue.remove(call)
                    self._drop(call, error, "OTHER")
        if self._stats:
            self._metrics.release(self._stats, self._config)

    def _expire(self) -> None:
        self._queue.advance(monotonic_ns())
        self._alarms.set(self._expire, self._queue.timeouts.first_rank)

    def _drop(self, call: WaitingCall, error: ServingError | None, reason: FailureReason) -> None:
        del self.calls[call]
        self._count(-1)
        if error and self._stats:
            self._stats.record_failure(reason, monotonic_ns() - call.accepted_ns)
        call.leave(error)

    def _count(self, change: int) -> None:
        if self._stats:
            self._stats.awaiting_load += change


class WaitingRooms:
    def __init__(self, budget: Budget, metrics: Metrics, alarms: Alarms) -> None:
        self._shared = budget, metrics, alarms
        self._rooms: dict[str, _Room] = {}

    def __bool__(self) -> bool:
        return any(room.calls for room in self._rooms.values())

    def wait(
        self,
        models: Models,
        request: InferRequest,
        proceed: Proceed,
        on_response: OnResponse,
        parents: Sequence[Job] = (),
    ) -> WaitingCall | None:
        """For a request whose model was not found. None if it is not on its way either."""
        name = request.model_name
        if name not in self._rooms:
            if (loading := models.load_on_demand(name)) is None:
                return None
            self._open(name, loading)
            self.review(models, name)
        call = WaitingCall(self._rooms[name], request, proceed, on_response, parents)
        self._rooms[name].enter(call, request)
        return call

    def review(self, models: Models, name: str) -> None:
        """The model's config may have been read."""
        if name in self._rooms and (expected := models.expected(name)):
            self._rooms[name].adopt(*expected)

    def abandon(self, error: ServingError) -> None:
        for room in self._rooms.values():
            for call in list(room.calls):
                room.withdraw(call, error, "OTHER")

    def _open(self, name: str, loading: Awaitable[None]) -> None:
        def close(loaded: asyncio.Future[None]) -> None:
            raised = (
                ServingError("the load was stopped") if loaded.cancelled() else loaded.exception()
            )
            self._rooms.pop(name).close(None if raised is None else detached(raised))

        self._rooms[name] = _Room(name, *self._shared)
        asyncio.ensure_future(loading).add_done_callback(close)
