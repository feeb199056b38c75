"""A host's life: it obeys the server's commands until the last, `finalize`."""

import asyncio
import gc
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import pluggy

from tritoncore.backend import Backend, BackendContext, ModelConfig, ModelContext, Window
from tritoncore.backend.fitting import enter_backend, hooks_of
from tritoncore.backend.hooks import BackendHooks
from tritoncore.config.problems import ConfigError
from tritoncore.devices.driver import reporting_fatal_errors
from tritoncore.devices.heap import keep_freed_buffers
from tritoncore.devices.memory import limit_pools
from tritoncore.errors import ServingError, as_serving_error
from tritoncore.ipc.codec import pack_error
from tritoncore.ipc.host.instance import InstanceInHost
from tritoncore.ipc.host.model import ModelInHost, describe_files
from tritoncore.ipc.host.requests import Requests
from tritoncore.ipc.host.services import HostServices
from tritoncore.ipc.portable import lifetime, wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message
from tritoncore.plugins import BACKENDS

logger = logging.getLogger("tritoncore.host")


class _Host:
    def __init__(self, channel: Channel, settings: dict[str, Any]) -> None:
        self._channel = channel
        self._settings = settings
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="loop", daemon=True).start()
        self._requests = Requests(channel, loop)
        self._services = HostServices(self._requests, Window(*settings["window"]))
        self._stack = ExitStack()
        self._hooks: pluggy.HookRelay
        self._backend: BackendContext
        self._traits: Backend
        self._models: dict[int, ModelInHost] = {}
        self._instances: dict[int, InstanceInHost] = {}
        self._obeying: set[threading.Thread] = set()
        self._commands: dict[str, Callable[..., None]] = {
            "tritoncore_backend": self._on_thread(self._open_backend),
            "tritoncore_model": self._open_model,
            "tritoncore_instance": self._open_instance,
            "leave_instance": self._leave_instance,
            "leave_model": self._leave_model,
            "stacks": lambda command: self._obey(command, self._stacks),
            "finalize": self._on_thread(self._stack.close, then=lambda: lifetime.exit_now(0)),
        }
        channel.handlers[wire.COMMAND] = self._on_command
        channel.handlers[wire.EXECUTE] = self._on_batch
        channel.handlers[wire.SHOW_TASKS] = lambda: None

    def _on_command(self, command: int, name: str, arguments: Message) -> None:
        self._commands[name](command, *arguments)

    def _on_batch(self, number: int, packed: list[Message], instance: int, details: Any) -> None:
        self._instances[instance].start(number, self._requests.accept(packed, details))

    def _obey(self, command: int, work: Callable[..., Any], *arguments: Any) -> None:
        self._obeying.add(threading.current_thread())
        try:
            outcome: Message = work(*arguments), None
        except BaseException as error:
            if not isinstance(error, ServingError):
                logger.error("The backend '%s' raised", self._settings["backend"], exc_info=error)
            outcome = None, pack_error(as_serving_error(error))
        self._obeying.discard(threading.current_thread())
        self._channel.send((wire.OUTCOME, command, *outcome))

    def _on_thread(
        self, work: Callable[..., Any], then: Callable[[], None] = lambda: None
    ) -> Callable[..., None]:
        def run(command: int, *arguments: Any) -> None:
            self._obey(command, work, *arguments)
            then()

        return lambda *given: threading.Thread(
            target=run, args=given, name="load", daemon=True
        ).start()

    def _open_backend(self, config: dict[str, str]) -> dict[str, Any]:
        settings = self._settings
        name, module = settings["source"]
        what = BACKENDS.describe(name)
        plugin = import_module(module) if module else BACKENDS.load(name)
        self._hooks = hooks_of(plugin, BackendHooks, "tritoncore_instance", what)
        self._backend = BackendContext(
            name=settings["backend"],
            config=config,
            directory=Path(settings["directory"]),
            cpu_budget=settings["cpu_budget"],
            has_one_model=settings["has_one_model"],
            services=self._services,
            logger=logging.getLogger("tritoncore.backend." + settings["backend"]),
        )
        self._stack.enter_context(reporting_fatal_errors(self._services.report_fatal))
        self._traits = enter_backend(self._hooks, self._backend, self._stack, what)
        gc.freeze()
        names = {field.name for field in fields(Backend)} - {"state"}
        return {name: getattr(self._traits, name) for name in names}

    def _open_model(
        self, command: int, number: int, directory: str, config: bytes, given: dict[str, Any]
    ) -> None:
        context = ModelContext(
            backend=replace(self._backend, services=self._services.for_model(number)),
            directory=Path(directory),
            config=ModelConfig.FromString(config),
            logger=logging.getLogger("tritoncore.model." + given["name"]),
            **given,
        )
        self._models[number] = model = ModelInHost(self._hooks, self._traits, context)

        def enter() -> Message:
            files = describe_files(context.directory)
            try:
                model.enter()
            except ConfigError as error:
                found = [(p.severity.value, p.message, p.fix, p.field) for p in error.problems]
                return None, None, found
            return context.config.SerializeToString(), files, None

        model.hold()
        self._on_thread(enter, then=model.release)(command)

    def _leave_model(self, command: int, number: int) -> None:
        model = self._models.pop(number, None)
        self._on_thread(model.release if model else lambda: None)(command)

    def _open_instance(self, command: int, number: int, model: int, *details: Any) -> None:
        instance = InstanceInHost(number, self._models[model], self._requests)
        self._instances[number] = instance
        instance.do(lambda: self._obey(command, instance.enter, *details))

    def _leave_instance(self, command: int, number: int) -> None:
        instance = self._instances.pop(number)
        instance.do(lambda: self._obey(command, instance.leave))

    def _stacks(self) -> str:
        """Of the threads that are at work. A host may have thousands that are not."""
        busy = [each.working_thread() for each in self._instances.values()]
        threads = {*self._obeying, *busy} - {None, threading.current_thread()}
        frames = sys._current_frames()
        return "".join(
            f"{thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
            for thread in threads
            if thread and thread.ident in frames
        )


class _LogToServer(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        # Verbose lines are usually discarded, so they do not get a write of their own.
        send = self._channel.queue if record.levelno <= logging.DEBUG else self._channel.send
        try:
            text = str(self.format(record))
        except Exception:
            self.handleError(record)
        else:
            send((wire.LOG, record.levelno, text, record.name, record.pathname, record.lineno))


def main() -> NoReturn:
    channel, settings = lifetime.connect(is_host=True)
    keep_freed_buffers()
    limit_pools(settings["pinned_bytes"], settings["idle_bytes"])
    logging.getLogger().addHandler(_LogToServer(channel))
    logging.getLogger("tritoncore").setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    _Host(channel, settings)
    try:
        channel.wait(lambda: False)
    except BaseException:
        traceback.print_exc()
    lifetime.exit_now(1)
