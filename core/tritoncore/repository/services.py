"""The engine's services as one copy of a model sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from tritoncore.backend import Request, Services
from tritoncore.messages import Call, InferRequest, OnResponse, Window
from tritoncore.scheduling.waiting import WaitingCall

WaitingFor: TypeAlias = Callable[[Sequence[str]], AbstractContextManager[None]]
"""Given the models that a load now waits for, if any, returns what to enter meanwhile."""


class ModelServices:
    """A load or unload that a model asks for may hold up its own load, which has to know."""

    def __init__(self, services: Services, waiting_for: WaitingFor) -> None:
        self._services = services
        self._waiting_for = waiting_for
        self.load_is_waiting = True
        """For the model's code, as when that initializes."""

    @contextmanager
    def _awaiting(self, name: str) -> Iterator[None]:
        with self._waiting_for([name] if self.load_is_waiting else []):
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
