"""One copy of a model in a host."""

import hashlib
import os
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pluggy

from tritoncore.backend import Backend, BatchRule, ModelConfig, ModelContext
from tritoncore.backend.layout import BatchLayout
from tritoncore.devices.heap import release_free_memory


class ModelInHost:
    """The server holds it, as does each thread that uses it. The last to let go closes it."""

    def __init__(self, hooks: pluggy.HookRelay, traits: Backend, context: ModelContext) -> None:
        self.hooks = hooks
        self.traits = traits
        self.context = context
        self.layout: BatchLayout
        self.rule: BatchRule | None = None
        self._config = b""
        self._holders = 1
        self._counting = threading.Lock()
        self._configuring = threading.Lock()
        self._stack = ExitStack()

    def enter(self) -> None:
        if (lifetime := self.hooks.tritoncore_model(model=self.context)) is not None:
            self.context.state = self._stack.enter_context(lifetime)

    def configure(self, config: bytes, uses_backend_rule: bool) -> None:
        """Takes on the config as the server has finished it, or later regrouped it."""
        with self._configuring:
            if not self._config:
                self.context.config.ParseFromString(config)
                self.layout = BatchLayout(self.context.config)
                if uses_backend_rule and not self.layout.rows_are_slots:
                    self.rule = self.hooks.tritoncore_batch_rule(model=self.context)
            elif config != self._config:
                self.context.config = ModelConfig.FromString(config)
            self._config = config

    def hold(self) -> None:
        with self._counting:
            self._holders += 1

    def release(self) -> None:
        with self._counting:
            self._holders -= 1
            if self._holders:
                return
        try:
            self._stack.close()
        except BaseException:
            self.context.logger.exception("the model failed to close")
        # The contexts are in reference cycles, and a model's memory must not wait for those.
        self.context.state = self.rule = None
        release_free_memory()


def describe_files(folder: Path) -> str:
    """Changes when a file does."""
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = Path(parent, name).stat()
                found.append((parent, name, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()
