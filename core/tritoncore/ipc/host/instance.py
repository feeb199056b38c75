"""One instance in a host, and the thread on which it is opened, run and closed."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from time import monotonic_ns
from typing import Any

from tritoncore.backend import Batch, InstanceContext, Tensor
from tritoncore.backend.fitting import instance_lifetime
from tritoncore.backend.pipeline import Overlapping
from tritoncore.config.schema import ModelInstanceGroup
from tritoncore.devices.heap import release_free_memory
from tritoncore.errors import ServingError, as_serving_error
from tritoncore.ipc.host.model import ModelInHost
from tritoncore.ipc.host.requests import HostedRequest, Requests, is_plain
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.channel import Channel


class _Health:
    """An `InstanceHealth` that tells the server."""

    def __init__(self, channel: Channel, instance: int) -> None:
        self._channel = channel
        self._instance = instance

    def _tell(self, method: str, *arguments: object) -> None:
        self._channel.send((wire.HEALTH, self._instance, method, arguments))

    def down(self, reason: str) -> None:
        self._tell("down", str(reason))

    def up(self) -> None:
        self._tell("up")

    def failing(self, reason: str) -> None:
        self._tell("failing", str(reason))

    def dead(self, reason: str) -> None:
        self._tell("dead", str(reason))

    def set_ready(self, ready: bool, reason: str = "") -> None:
        self._tell("set_ready", bool(ready), str(reason))


class _Batch(Batch):
    __slots__ = ()

    def scatter(self, outputs: Mapping[str, Tensor]) -> None:
        """These answers are the last of the execution, so they travel with the news of its end."""
        self.compute_end_ns = monotonic_ns()
        are_plain = all(map(is_plain, outputs.values()))
        request: Any
        for request, part in zip(self, self._layout.split(self, outputs), strict=True):
            request.respond_with_batch(part, are_plain)


class InstanceInHost:
    def __init__(self, number: int, model: ModelInHost, requests: Requests) -> None:
        self._number = number
        self._model = model
        self._requests = requests
        self._stack = ExitStack()
        self._context: InstanceContext
        self._execute: Callable[[Batch], Any] | None = None
        self._is_async = False
        self._is_executing = False
        self._has_left = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.do = self._inbox.put
        self._run_soon: Callable[[Callable[[], None]], object] = self.do
        self._thread = threading.Thread(target=self._live, name="instance", daemon=True)
        self._thread.start()
        model.hold()

    def _live(self) -> None:
        while not self._has_left:
            self._inbox.get()()

    def working_thread(self) -> threading.Thread | None:
        return self._thread if self._is_executing else None

    def enter(
        self, given: dict[str, Any], file: str, group: bytes, config: bytes, uses_rule: bool
    ) -> tuple[int, bool]:
        """Returns how many batches it takes at once, and whether it is a pipeline."""
        model = self._model
        self._thread.name = f"instance {given['name']}"
        model.configure(config, uses_rule)
        self._context = InstanceContext(
            model=model.context,
            group=ModelInstanceGroup.FromString(group),
            model_file=Path(file),
            health=_Health(self._requests.channel, self._number),
            **given,
        )
        self._requests.may_use_gpus |= self._context.kind != "CPU"
        lifetime = instance_lifetime(model.hooks, self._context)
        if isinstance(lifetime, AbstractAsyncContextManager):
            instance = self._on_loop(lifetime.__aenter__())
            self._stack.callback(lambda: self._on_loop(lifetime.__aexit__(None, None, None)))
        else:
            instance = self._stack.enter_context(lifetime)
        self._stack.callback(setattr, self, "_execute", None)
        release_free_memory()  # Loading leaves behind as much as the weights take.
        if isinstance(instance, Overlapping):
            self._execute, self._run_soon = instance.run, instance.threads.submit
            self._stack.callback(instance.threads.shutdown)
            return instance.max_concurrency, True
        self._execute = instance.execute
        self._is_async = inspect.iscoroutinefunction(instance.execute)
        concurrency = int(getattr(instance, "max_concurrency", 1)) if self._is_async else 1
        return concurrency, False

    def leave(self) -> None:
        self._has_left = True
        try:
            if self._is_async:
                self._on_loop(self._cancel_tasks())
            self._stack.close()
        finally:
            self._model.release()

    def _on_loop(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._requests.loop).result()

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def start(self, number: int, requests: list[HostedRequest]) -> None:
        if self._is_async:
            self._requests.loop.call_soon_threadsafe(self._start_task, number, requests)
        else:
            self._run_soon(partial(self._run, number, requests))

    def _start_task(self, number: int, requests: list[HostedRequest]) -> None:
        self._tasks.add(task := asyncio.create_task(self._run_async(number, requests)))
        task.add_done_callback(self._tasks.discard)

    def _run(self, number: int, requests: list[HostedRequest]) -> None:
        assert self._execute
        self._is_executing = True
        times = None
        try:
            self._fetch(requests)
            times = self._execute_all(self._execute, self._batches(requests))
        except BaseException as raised:
            self._fail(requests, raised)
        self._is_executing = False
        self._requests.conclude(number, requests, times, self._context.model.name)

    def _execute_all(self, execute: Callable[[Batch], Any], batches: list[Batch]) -> Any:
        """Apart from `_run`, so that no batch is still held when the server is told."""
        for batch in batches:
            try:
                execute(batch)
            except BaseException as raised:
                self._fail(batch, raised)
        return _compute_times(batches)

    async def _run_async(self, number: int, requests: list[HostedRequest]) -> None:
        assert self._execute
        batches: list[Batch] = []
        try:
            if self._requests.devices.awaited:
                await asyncio.to_thread(self._fetch, requests)
            for batch in (batches := self._batches(requests)):
                await self._execute(batch)
        except BaseException as raised:
            self._fail(requests, raised)
        self._requests.conclude(number, requests, _compute_times(batches), self._context.model.name)

    def _fetch(self, requests: list[HostedRequest]) -> None:
        devices = self._requests.devices
        if devices.awaited:
            context = self._context
            stay = self._model.traits.accepts_device_tensors and context.kind != "CPU"
            for request in requests:
                devices.fetch(request.inputs, stay, context.device_id)

    def _batches(self, requests: list[HostedRequest]) -> list[Batch]:
        """The server's batcher cannot call the backend's rule, so its batch may have to be cut."""
        rule, layout = self._model.rule, self._model.layout
        if rule is None:
            return [_Batch(requests, layout)]
        batches: list[Batch] = []
        for request in requests:
            if batch := next((batch for batch in batches if rule(batch, request)), None):
                batch.append(request)
            else:
                batches.append(_Batch([request], layout))
        return batches

    def _fail(self, requests: list[Any], raised: BaseException) -> None:
        if not isinstance(raised, ServingError | asyncio.CancelledError):
            message = "Instance '%s' failed to execute a batch"
            self._context.model.logger.error(message, self._context.name, exc_info=raised)
        for request in requests:
            request.fail(as_serving_error(raised))


def _compute_times(batches: list[Batch]) -> tuple[int, int] | None:
    times = (batches[0].compute_start_ns, batches[-1].compute_end_ns) if batches else (0, 0)
    return (int(times[0]), int(times[1])) if all(times) else None
