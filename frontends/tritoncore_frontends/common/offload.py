"""The one rule for large work: the same function runs off the loop once its cost passes a limit.

A cost is in bytes of text, such as JSON or strings, to be read or written. Handlers are coroutines
that `start` runs at once, so one that meets nothing large never needs a task.
"""

import asyncio
import os
import pickle
import signal
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, TypeVarTuple

import anyio
import anyio.to_process
import anyio.to_thread
import numpy as np

from tritoncore.errors import Code, ServingError
from tritoncore.tensors import Array, from_raw, size_in_bytes, to_raw

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

LARGE = 256 << 10
"""A few milliseconds of work, which is as much as the loop does at a stretch."""
BLOCKING = LARGE + 1
"""The cost of whatever waits for a GPU."""
VALUE_COST = 8
"""Of one element that is handled by itself."""
_HUGE = 8 * LARGE


def copy_cost(size: int) -> int:
    return size >> 4


def strings_cost(strings: Array) -> int:
    cost = strings.size * VALUE_COST
    # Adding up the lengths is itself slow when there are many.
    return cost if cost > LARGE else cost + (size_in_bytes(strings) >> 3)


class Offload:
    """Runs at most `width` large jobs of each kind at once."""

    def __init__(self, width: int, huge_width: int | None = None) -> None:
        """Conversions that take many times longer than the rest have a line of their own."""
        self.conversions = 0
        """Those that are running or waiting."""
        self._threads = ThreadPoolExecutor(width, "offload")
        self._lines = anyio.Semaphore(width), anyio.Semaphore(huge_width or width)
        self._processes = anyio.CapacityLimiter(2 * width)

    async def run(
        self, cost: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """For work that lets go of the GIL, which a thread can do."""
        if cost <= LARGE:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def convert(
        self, cost: int, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """For JSON, whose codec keeps the GIL and so needs a process. Cancelling ends that."""
        if cost <= LARGE:
            return function(*arguments)
        await asyncio.sleep(0)  # anyio needs the task that this asks `start` for.
        self.conversions += 1
        try:
            async with self._lines[cost > _HUGE]:
                # anyio would copy its arguments on the loop, so they go by a file in memory.
                with os.fdopen(os.memfd_create("conversion"), "w+b") as file:
                    await anyio.to_thread.run_sync(_store, (function, arguments), file)
                    path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
                    await anyio.to_process.run_sync(
                        _in_child, path, cancellable=True, limiter=self._processes
                    )
                    result: Result = await anyio.to_thread.run_sync(_take, file)
                    return result
        except anyio.BrokenWorkerProcess:
            raise ServingError(
                "the process that converts large JSON ended, perhaps for lack of memory; "
                "binary tensor data needs far less",
                Code.UNAVAILABLE,
            ) from None
        finally:
            self.conversions -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _in_child(path: Path) -> None:
    # These are meant for the server, which lets requests finish. The child ends with its pipe.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with path.open("r+b") as file:
        function, arguments = _take(file)
        _store(function(*arguments), file)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: object) -> Any:
        if isinstance(item, memoryview):
            return bytes, (pickle.PickleBuffer(item),)
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            # Pickling millions of strings one by one would keep the GIL throughout.
            return from_raw, ("", "BYTES", item.shape, to_raw(item))
        return NotImplemented


def _store(item: object, file: BinaryIO) -> None:
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
    file.seek(0)


def _take(file: BinaryIO) -> Any:
    item = pickle.load(file)
    file.seek(0)
    file.truncate()
    return item


def start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
    """Runs `work` now, and makes a task only if it has to wait, like Python 3.12's eager tasks.

    Until its first wait it has no task, so it cannot use `asyncio.timeout` or the like.
    """
    try:
        awaited = work.send(None)
    except StopIteration:
        return None
    return asyncio.create_task(_finish(work, awaited))


async def _finish(work: Coroutine[Any, Any, None], awaited: object) -> None:
    await _resume(work, awaited)


@types.coroutine
def _resume(work: Coroutine[Any, Any, None], awaited: object) -> Generator[object, None, None]:
    """Passes what `work` waits for to the task, and the task's cancellation to `work`."""
    try:
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
    except StopIteration:
        return
