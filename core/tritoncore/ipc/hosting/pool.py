"""The hosts of one backend. Each starts when it is first needed, and ends when it is empty."""

import asyncio
import itertools
import os
import sys
from collections.abc import Coroutine, Hashable
from dataclasses import replace
from typing import Any

from tritoncore.backend import Backend, BackendContext
from tritoncore.ipc.hosting.host import Host, Tenant
from tritoncore.ipc.input_memory import InputMemory
from tritoncore.ipc.instance import restart_attempts
from tritoncore.ipc.process import Launch, pool_variables
from tritoncore.settings import Settings

# The server's own path comes first, since a program that embeds it may have changed that.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1])['path']; "
    "from tritoncore.ipc.host.main import main; main()"
)
_SPARE_SECS = 2


class HostPool:
    """Made on a loading thread, and then used on the loop."""

    def __init__(
        self, backend: BackendContext, source: tuple[str, str], settings: Settings
    ) -> None:
        self.settings = settings
        self.restart_attempts = restart_attempts(backend)
        self.traits = Backend()
        self.numbers = itertools.count(1)
        self.returning = asyncio.Semaphore(max(1, settings.model_load_thread_count))
        """Bounds the loads in a host that takes over from one with many models."""
        self.memory = InputMemory(backend.services.loop)
        """One for all the hosts, so that a request can be read before its host is known."""
        self._backend = backend
        self._source = source
        self._hosts: dict[Hashable, Host] = {}
        self._spare: Host | None = None
        self._closing: set[asyncio.Task[None]] = set()

    async def open(self) -> Backend:
        """Only a host can say what the backend's traits are. The first model takes it over."""
        self._spare = self._start()
        self.traits = Backend(**await asyncio.shield(self._spare.opened))
        self._backend.services.loop.call_later(_SPARE_SECS, self._drop_spare)
        # The host copies what its backend cannot take on a GPU, so the loop never waits for that.
        return replace(self.traits, state=self, accepts_device_tensors=True)

    def join(self, key: Hashable, number: int, tenant: Tenant) -> Host:
        """Tenants that give the same key share a host."""
        host = self._hosts.get(key)
        if not (host and host.usable):
            if self._spare and self._spare.usable:
                host, self._spare = self._spare, None
            else:
                host = self._start()
            self._hosts[key] = host
        host.tenants[number] = tenant
        return host

    async def leave(self, key: Hashable, number: int, host: Host, *, gently: bool) -> None:
        del host.tenants[number]
        if not host.tenants:
            if self._hosts.get(key) is host:
                del self._hosts[key]
            await host.close(gently=gently)

    async def close(self) -> None:
        self._drop_spare()
        await asyncio.gather(*self._closing)
        await asyncio.gather(*(host.close(gently=False) for host in self._hosts.values()))
        self.memory.close()

    def _start(self) -> Host:
        backend, window = self._backend, self._backend.services.stream_window
        settings = {
            "backend": backend.name,
            "source": self._source,
            "directory": str(backend.directory),
            "cpu_budget": backend.cpu_budget,
            "has_one_model": backend.has_one_model,
            "window": (window.count, window.nbytes),
            "path": list(map(str, sys.path)),
        }
        command = [sys.executable, "-P", "-u", "-c", _PROGRAM]
        variables = pool_variables(backend) | dict(os.environ)
        return Host(backend, Launch(command, variables, settings), self.memory)

    def _drop_spare(self) -> None:
        if self._spare:
            self.spawn(self._spare.close(gently=True))
            self._spare = None

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """For a part of closing, which goes on whoever is cancelled meanwhile."""
        self._closing.add(task := asyncio.create_task(work))
        task.add_done_callback(self._closing.discard)
        return task
