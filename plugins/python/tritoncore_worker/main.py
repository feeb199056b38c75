"""The worker's life: it obeys the server's commands on the main thread, then exits."""

from __future__ import annotations

import inspect
import json
import sys
import threading
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from triton_python_backend_utils import Logger, ModelConfig, TritonModelException, _host
from tritoncore.ipc.portable import lifetime, wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message

from . import debugger, devices
from .codec import describe, format_traceback
from .descendants import serve_descendants
from .executor import Executor
from .host import ServerHost
from .loader import load_model_class
from .senders import running_loop

if TYPE_CHECKING:
    import asyncio

_READINESS_INTERVAL_SECS = 0.25


class Worker:
    def __init__(self, channel: Channel, settings: dict[str, Any]) -> None:
        self._channel = channel
        self._file = Path(settings["file"])
        self._root = Path(settings["root"])
        self._backend_folder = str(settings["backend_folder"])
        self._device_inputs = bool(settings["device_inputs"])
        self._host = ServerHost(channel, settings["model_dir"], settings["window_bytes"])
        _host.current = self._host
        serve_descendants(self._host, channel)
        devices.configure(settings.get("only_gpu"), settings["idle_bytes"])
        self._class: Any = None
        self._model: Any = None
        self._executor: Executor
        self._commands: deque[tuple[int, str, Message]] = deque()
        self._batches: deque[int] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_async = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._finalizing = threading.Event()
        channel.handlers[wire.COMMAND] = self._on_command
        channel.handlers[wire.EXECUTE] = self._on_batch
        channel.handlers[wire.SHOW_TASKS] = self._show_tasks

    def serve(self) -> None:
        while not self._finalizing.is_set():
            if self._is_async:
                self._serve_async()
            else:
                self._serve_plain()
            self._obey(*self._commands.popleft())

    def _serve_plain(self) -> None:
        batches, commands = self._batches, self._commands

        def has_work() -> object:
            return batches or commands

        while True:
            self._channel.wait(has_work)
            if not batches:
                return
            self._executor.run(batches.popleft(), self._resolve)

    def _serve_async(self) -> None:
        loop = self._event_loop()
        self._channel.watch(loop)
        while not self._commands:
            loop.run_forever()

    def _on_command(self, number: int, name: str, arguments: Message) -> None:
        self._commands.append((number, name, arguments))
        if self._is_async and self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _on_batch(self, number: int, requests: list[Message]) -> None:
        self._executor.accept(number, requests)
        if not self._is_async or self._loop is None:
            self._batches.append(number)
        elif self._loop is running_loop():
            self._start_task(number)
        else:
            self._loop.call_soon_threadsafe(self._start_task, number)

    def _start_task(self, number: int) -> None:
        loop = self._event_loop()
        task = loop.create_task(self._executor.run_async(number))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._executor.overlaps:
            # After the task's first step, so that requests stay queued while the loop is busy.
            loop.call_soon(self._ask_for_more, number)

    def _ask_for_more(self, number: int) -> None:
        if self._executor.is_running(number):
            self._channel.send((wire.YIELDED, number))

    def _show_tasks(self) -> None:
        for task in self._tasks.copy():
            frames = []
            step: object = task.get_coro()
            while frame := getattr(step, "cr_frame", None):
                frames.append((frame, frame.f_lineno))
                step = getattr(step, "cr_await", None)
            lines = traceback.StackSummary.extract(iter(frames)).format()
            sys.stderr.write("".join(["An async execute is waiting at:\n", *lines]))

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None or self._loop.is_closed():
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Awaitable):
            return self._event_loop().run_until_complete(value)
        return value

    def _obey(self, number: int, name: str, arguments: Message) -> None:
        commands: dict[str, Callable[..., Any]] = {
            "auto_complete_config": self._complete,
            "initialize": self._initialize,
            "finalize": self._finalize,
        }
        try:
            self._channel.send((wire.OUTCOME, number, commands[name](*arguments), None))
        except (Exception, SystemExit) as exception:
            Logger.log_error(format_traceback(exception))
            self._channel.send((wire.OUTCOME, number, None, describe(exception, str(self._root))))

    def _model_class(self) -> Any:
        if self._class is None:
            self._class = load_model_class(self._file, self._root, self._backend_folder)
        return self._class

    def _complete(self, config: str) -> str | None:
        complete = getattr(self._model_class(), "auto_complete_config", None)
        if complete is None:
            return None
        completed = complete(ModelConfig(config))
        if not isinstance(completed, ModelConfig):
            raise TritonModelException(
                "auto_complete_config must return the pb_utils.ModelConfig that it was given, "
                f"not {type(completed).__name__}"
            )
        return str(completed)

    def _initialize(self, args: dict[str, str]) -> bool:
        """Returns whether `execute` is async."""
        model_class = self._model_class()
        if inspect.iscoroutinefunction(getattr(model_class, "execute", None)):
            self._event_loop()  # What the model makes now must belong to the loop that runs it.
        config = json.loads(args["model_config"])
        self._host.uses_gpu = args["model_instance_kind"] != "CPU"
        threads = set(threading.enumerate())
        model = model_class()
        outcome = model.initialize(args) if hasattr(model, "initialize") else None
        if isinstance(outcome, Awaitable):
            self._resolve(outcome)
        elif not threads.issuperset(threading.enumerate()):
            self._loop = None  # Triton leaves that loop to the model, whose thread may run it.
        self._model = model
        if not callable(getattr(model, "execute", None)):
            raise TritonModelException(f"TritonPythonModel in {self._file} has no execute method")
        self._executor = Executor(
            model.execute, config, str(self._root), self._device_inputs, self._channel
        )
        self._is_async = inspect.iscoroutinefunction(model.execute)
        if self._is_async:
            self._event_loop()
        if callable(getattr(model, "is_ready", None)):
            state = self._readiness()
            self._channel.send((wire.HEALTH, "set_ready", state))
            threading.Thread(target=self._watch_readiness, args=[state], daemon=True).start()
        return self._is_async

    def _readiness(self) -> tuple[bool, str]:
        try:
            answer = self._model.is_ready()
            if inspect.iscoroutine(answer):
                import asyncio

                if self._loop and self._loop.is_running():
                    answer = asyncio.run_coroutine_threadsafe(answer, self._loop).result()
                elif threading.current_thread() is threading.main_thread():
                    answer = self._resolve(answer)
                else:
                    answer = asyncio.run(answer)
        except Exception as exception:
            return False, f"is_ready raised {describe(exception, str(self._root))[0]}"
        if type(answer).__name__ not in ("bool", "bool_"):
            return False, f"is_ready returned {type(answer).__name__}, not a bool"
        return (True, "") if answer else (False, "is_ready returned False")

    def _watch_readiness(self, state: tuple[bool, str]) -> None:
        while not self._finalizing.wait(_READINESS_INTERVAL_SECS):
            before, state = state, self._readiness()
            if state != before:
                self._channel.send((wire.HEALTH, "set_ready", state))

    def _finalize(self) -> None:
        self._finalizing.set()
        if hasattr(self._model, "finalize"):
            self._resolve(self._model.finalize())


def main() -> NoReturn:
    channel, settings = lifetime.connect()
    debugger.install()
    try:
        Worker(channel, settings).serve()
    except SystemExit as request:
        if not isinstance(request.code, (int, type(None))):
            print(request.code, file=sys.stderr)
        code = request.code
        lifetime.exit_now(code if isinstance(code, int) else int(code is not None))
    except BaseException:
        traceback.print_exc()
        lifetime.exit_now(1)
    lifetime.exit_now(0)
