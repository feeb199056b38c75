"""Work too slow for the event loop.

A thread helps only with work that releases the GIL. Reading and writing JSON does not, so that
goes to a child process, which is started on first use and ends when it has been idle a while.
"""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

from tritoncore.errors import Code, ServingError, as_serving_error

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_IDLE_SECS = 30
_CHILD_PROGRAM = f"from {__name__} import answer_calls; answer_calls()"


class Offload:
    """For the server's loop only."""

    def __init__(self, width: int) -> None:
        self._threads = ThreadPoolExecutor(width, "http-work")
        self._pipe_threads = ThreadPoolExecutor(width, "http-json")
        self._slots = asyncio.Semaphore(width)
        self._idle: dict[_Child, asyncio.TimerHandle] = {}

    async def in_thread(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def in_process(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """The function, its arguments and its result are pickled. Cancelling ends the child."""
        loop = asyncio.get_running_loop()
        async with self._slots:
            child = self._take_child()
            try:
                result, error = await loop.run_in_executor(
                    self._pipe_threads, child.call, function, arguments
                )
            except BaseException:
                self._end(child)
                raise
            self._idle[child] = loop.call_later(_IDLE_SECS, self._end, child)
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        for child in list(self._idle):
            self._end(child)
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pipe_threads.shutdown(wait=False)

    def _take_child(self) -> "_Child":
        while self._idle:
            child, timer = self._idle.popitem()
            timer.cancel()
            if child.process.poll() is None:
                return child
            child.reap()
        return _Child()

    def _end(self, child: "_Child") -> None:
        if timer := self._idle.pop(child, None):
            timer.cancel()
        child.process.kill()
        try:
            self._pipe_threads.submit(child.reap)
        except RuntimeError:
            # A call was cancelled after `close`.
            child.reap()


class _Child:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                "OPENBLAS_NUM_THREADS": "1",
            },
            # Ctrl-C is for the server, which lets requests finish. The child ends with its pipe.
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self._calls, self._answers = self.process.stdin, self.process.stdout

    def call(self, function: object, arguments: object) -> tuple[Any, ServingError | None]:
        """On a thread. Pickling straight to a pipe releases the GIL at least every 64 kB."""
        try:
            pickle.dump((function, arguments), self._calls, pickle.HIGHEST_PROTOCOL)
            self._calls.flush()
            return pickle.load(self._answers)  # type: ignore[no-any-return]
        except (OSError, EOFError, pickle.UnpicklingError):
            raise ServingError(
                "the process that converts large JSON ended, perhaps for lack of memory; "
                "binary tensor data needs far less",
                Code.UNAVAILABLE,
            ) from None

    def reap(self) -> None:
        self.process.wait()
        for pipe in (self._calls, self._answers):
            with suppress(OSError):
                pipe.close()


def answer_calls() -> None:
    """The child's main program."""
    calls, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    # A supervisor may signal every process of the service at once.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(_answer(*pickle.load(calls)), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()


def _answer(function: Callable[..., Any], arguments: Any) -> tuple[Any, ServingError | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        return None, as_serving_error(error)
