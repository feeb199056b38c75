"""A request that waits for its model: one that loads on demand, or whose old copy went first."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferRequest, InferResponse, OnResponse
from tritoncore.scheduling.job import Job, detached
from tritoncore.scheduling.nesting import join_parents
from tritoncore.scheduling.stream import ResponseStream


class WaitingCall:
    """For the loop only. Once the model is there, it stands for the job that `accept` gives."""

    def __init__(
        self,
        loading: Awaitable[None],
        end_wait: Callable[[], None],
        accept: Callable[[], Job],
        request: InferRequest,
        on_response: OnResponse,
        parents: Sequence[Job],
    ) -> None:
        self.parents = parents
        self._job: Job | None = None
        self._error = ServingError("the request was cancelled", Code.CANCELLED)
        self._cancelled = False
        self._waiting = ExitStack()
        sibling_sets = join_parents(self)

        def on_loaded(loaded: asyncio.Future[None]) -> None:
            end_wait()
            self._waiting.close()
            for siblings in sibling_sets:
                siblings.discard(self)
            if not (self._cancelled or loaded.cancelled()):
                try:
                    loaded.result()
                    self._job = accept()
                    return
                except Exception as raised:
                    self._error = detached(raised)
            name, version = request.model_name, request.model_version
            on_response(InferResponse(name, version, request.id, {}, None, self._error))

        # Others may be waiting for the same load, so cancelling must not reach it.
        self._loaded = asyncio.shield(loading)
        self._loaded.add_done_callback(on_loaded)

    @property
    def stream(self) -> ResponseStream | None:
        return self._job.stream if self._job else None

    def wait_inside(self, context: AbstractContextManager[None]) -> None:
        """Leaves the context when the wait ends. If it cannot be entered, the request fails."""
        try:
            self._waiting.enter_context(context)
        except ServingError as error:
            self.abandon(detached(error))

    def cancel(self) -> None:
        self._cancelled = True
        self._loaded.cancel()
        if self._job:
            self._job.cancel()

    def abandon(self, error: ServingError) -> None:
        self._error = error
        self.cancel()

    def mark_read(self) -> None:
        if self._job:
            self._job.mark_read()
