"""Running the blocking parts of a load off the event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from tritoncore.errors import as_serving_error

P = ParamSpec("P")
T = TypeVar("T")


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Each call gets a daemon thread of its own.

    In a pool, a load that waits for another could take the last thread, and one that is stuck
    would keep the process from exiting.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except (SystemExit, KeyboardInterrupt, StopIteration) as error:
            # A plugin may raise these, and asyncio would end or hang the server for them.
            future.set_exception(as_serving_error(error))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tritoncore-load", daemon=True).start()
    return await asyncio.wrap_future(future)


async def finish_all(steps: Iterable[Awaitable[object]]) -> None:
    """Runs them together and, once all have ended, raises the first error."""
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
