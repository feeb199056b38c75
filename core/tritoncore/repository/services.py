"""The engine's services as one copy of a model sees them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from tritoncore.backend import Request, Services
from tritoncore.messages import Call, InferRequest, OnResponse, Window
from tritoncore.scheduling.waiting import WaitingCall

WaitingFor: TypeAlias = Callable[[str], AbstractContextManager[None]]


class ModelServices:
    """A load or unload that a model asks for may hold up its own load, which has to know."""

    def __init__(self, services: Services, waiting_for: WaitingFor) -> None:
        self._services = services
        self._waiting_for = waiting_for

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
            call.wait_inside(self._waiting_for(request.model_name))
        return call

    async def load_model(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> None:
        with self._waiting_for(name):
            await self._services.load_model(name, config, files)

    async def unload_model(self, name: str, unload_dependents: bool = False) -> None:
        with self._waiting_for(name):
            await self._services.unload_model(name, unload_dependents)
