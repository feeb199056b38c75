"""The engine's services as one copy of a model sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from tritoncore.backend import Request, Services
from tritoncore.messages import Call, InferRequest, OnResponse, Window
from tritoncore.scheduling.waiting import WaitingCall


class LoadWaits(NamedTuple):
    """What a model's services enter, to tell the repository how its load depends on others."""

    waiting_for: Callable[[Sequence[str]], AbstractContextManager[None]]
    """Given the models that the load now waits for, if any."""
    calling: Callable[[], AbstractContextManager[None]]
    """A call that is submitted inside it waits for a model that is on its way."""


class ModelServices:
    """A load or unload that a model asks for may hold up its own load, which has to know."""

    def __init__(self, services: Services, waits: LoadWaits) -> None:
        self._services = services
        self._waits = waits
        self.load_is_waiting = True
        """For the model's code, as when that initializes."""

    @contextmanager
    def _awaiting(self, name: str) -> Iterator[None]:
        with self._waits.waiting_for([name] if self.load_is_waiting else []):
            yield

    def __getattr__(self, name: str) -> Any:
        return getattr(self._services, name)

    def submit(
        self,
        request: InferRequest,
        on_response: OnResponse,
        *,
        window: Window | None = None,
        parents: Sequence[Request] = (),
    ) -> Call:
        with self._waits.calling() if self.load_is_waiting else nullcontext():
            call = self._services.submit(request, on_response, window=window, parents=parents)
        if isinstance(call, WaitingCall):
            call.wait_inside(self._awaiting(request.model_name))
        return call

    async def load_model(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        with self._awaiting(name):
            await self._services.load_model(name, config, files)

    async def unload_model(self, name: str, unload_dependents: bool = False) -> None:
        with self._awaiting(name):
            await self._services.unload_model(name, unload_dependents)
