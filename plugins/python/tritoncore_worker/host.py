"""Connects `triton_python_backend_utils` to the server."""

from __future__ import annotations

import itertools
from typing import Any

from triton_python_backend_utils import (
    InferenceResponseSender,
    Logger,
    TritonError,
    TritonModelException,
)

from . import wire
from .calls import Calls
from .channel import Channel

_FROM_FINALIZERS = ("close_metric", "drop_tensor")


class ServerHost(Calls):
    def __init__(self, channel: Channel, model_dir: str, spill_bytes: int) -> None:
        super().__init__(channel, spill_bytes)
        self.model_dir = model_dir
        self._questions = itertools.count(1)
        self._answers: dict[int, tuple[Any, Any]] = {}
        channel.handlers[wire.ANSWER] = self._answered

    def _answered(self, number: int, value: Any, error: Any) -> None:
        self._answers[number] = value, error

    def ask(self, service: str, *arguments: Any) -> Any:
        number = next(self._questions)
        self._channel.send((wire.ASK, number, service, arguments))
        self._channel.wait(lambda: number in self._answers)
        value, error = self._answers.pop(number)
        if error:
            raise TritonModelException(TritonError(*error))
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
