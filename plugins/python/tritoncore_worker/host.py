"""Connects `triton_python_backend_utils` to the server."""

from __future__ import annotations

from typing import Any

from triton_python_backend_utils import (
    InferenceResponseSender,
    Logger,
    TritonModelException,
)
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.channel import Channel

from .calls import Calls
from .codec import unpack_error

_FROM_FINALIZERS = ("close_metric", "drop_tensor")


class ServerHost(Calls):
    def __init__(self, channel: Channel, model_dir: str, spill_bytes: int) -> None:
        super().__init__(channel, spill_bytes)
        self.model_dir = model_dir

    def ask(self, service: str, *arguments: Any) -> Any:
        value, error = self._channel.ask(service, arguments)
        if error:
            raise TritonModelException(unpack_error(error))
        return value

    def tell(self, service: str, *arguments: Any) -> None:
        send = self._channel.defer if service in _FROM_FINALIZERS else self._channel.queue
        send((wire.ASK, 0, service, arguments))

    def log(self, level: int, message: str) -> None:
        # Verbose lines are usually discarded, so they do not get a write of their own.
        send = self._channel.queue if level == Logger.VERBOSE else self._channel.send
        send((wire.LOG, level, message))

    def make_sender(self) -> InferenceResponseSender:
        raise TritonModelException("only a request that execute was given has a response sender")
