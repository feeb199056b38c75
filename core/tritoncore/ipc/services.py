"""Answers a child's requests for model control, metrics and held tensors. For the loop only."""

import asyncio
import inspect
import itertools
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tritoncore.backend import Metric, MetricFamily, Services, ServingError, on_host
from tritoncore.ipc.codec import pack_error
from tritoncore.ipc.link import Link
from tritoncore.ipc.portable import wire


class ChildServices:
    def __init__(self, link: Link, services: Services, logger: logging.Logger) -> None:
        self._link = link
        self._logger = logger
        self._handles = itertools.count(1)
        self._families: dict[int, MetricFamily] = {}
        self._metrics: dict[int, Metric] = {}
        self._tasks: set[asyncio.Future[Any]] = set()
        self.offered: dict[str, Callable[..., Any]] = {
            "load_model": services.load_model,
            "unload_model": services.unload_model,
            "is_model_ready": services.is_model_ready,
            "allocate_tensor": link.held_tensors.allocate,
            "export_tensor": link.held_tensors.export,
            "tensor_to_host": self._tensor_to_host,
            "receive_strings": self._receive_strings,
            "drop_tensor": link.held_tensors.take,
            "open_family": lambda *what: self._hold(self._families, services.metric_family(*what)),
            "open_metric": self._open_metric,
            "close_metric": self._close_metric,
            "value": lambda handle: float(self._metrics[handle].value()),
            "increment": lambda handle, amount: self._metrics[handle].increment(amount),
            "set": lambda handle, value: self._metrics[handle].set(value),
            "observe": lambda handle, value: self._metrics[handle].observe(value),
        }
        link.handlers[wire.ASK] = self._serve

    def _serve(self, number: int, service: str, arguments: tuple[Any, ...]) -> None:
        self._answer(number, partial(self.offered[service], *arguments))

    def _answer(self, number: int, compute: Callable[[], Any]) -> None:
        try:
            value = compute()
        except Exception as raised:
            error = raised if isinstance(raised, ServingError) else ServingError(repr(raised))
            if number:
                self._link.send((wire.ANSWER, number, None, pack_error(error)))
            else:
                self._logger.error("%s", error.message)
            return
        if value is not None and inspect.isawaitable(value):
            self._answer_later(number, value)
        elif number:
            self._link.send((wire.ANSWER, number, value, None))

    def _answer_later(self, number: int, work: Awaitable[Any]) -> None:
        def on_done(task: asyncio.Future[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                self._answer(number, task.result)

        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(on_done)

    async def _tensor_to_host(self, token: int) -> list[wire.Message]:
        return self._link.pack({"": await self._link.held_tensors.to_host(token)})

    def _receive_strings(self, packed: list[wire.Message], shape: tuple[int, ...]) -> Any:
        (joined,) = self._link.unpack(packed).values()
        return self._link.held_tensors.receive_strings(on_host(joined), shape)

    def _hold(self, held: dict[int, Any], item: object) -> int:
        held[handle := next(self._handles)] = item
        return handle

    def _open_metric(self, family: int, labels: dict[str, str], buckets: list[float] | None) -> int:
        return self._hold(self._metrics, self._families[family].metric(labels, buckets))

    def _close_metric(self, handle: int) -> None:
        if held := self._metrics.pop(handle, None) or self._families.pop(handle, None):
            held.close()

    def close_metrics(self) -> None:
        for handle in [*self._metrics, *self._families]:
            self._close_metric(handle)
