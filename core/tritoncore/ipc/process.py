"""A child as the operating system sees it: its start, its output and its end."""

import fcntl
import json
import logging
import os
import re
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from tritoncore.backend import BackendContext
from tritoncore.devices.memory import pool_limits
from tritoncore.errors import ServingError
from tritoncore.ipc.portable import arena

_SOCKET_BUFFER = 1 << 20
_LONGEST_LINE = 64 << 10
_UNFINISHED_LINE_SECS = 0.5
_MEMORY_CHECK_SECS = 0.02
# By default these libraries' idle threads spin, on cores that another model is waiting for.
_SLEEPING_POOLS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
_TERMINAL_CODES = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")


@dataclass(frozen=True)
class Launch:
    """All that decides how a child starts. Children with equal launches are interchangeable."""

    command: list[str]
    """It gets `settings` as one more argument, which `portable.lifetime.connect` reads."""
    variables: dict[str, str]
    settings: dict[str, Any]


def pool_variables(backend: BackendContext) -> dict[str, str]:
    """Defaults for a child's environment. Spinning is quicker for a model that is alone."""
    return {} if backend.has_one_model or "OMP_WAIT_POLICY" in os.environ else dict(_SLEEPING_POOLS)


class ChildProcess:
    """Starting one blocks for a moment. The caller takes over `inbound`.

    The child leads a process group, so that a terminal's Ctrl-C does not reach it, and so that
    the processes which it starts end with it.
    """

    def __init__(self, launch: Launch, input_memory: int, logger: logging.Logger) -> None:
        self._logger = logger
        self._lock = threading.Lock()
        self._exited = threading.Event()
        self._verdict = ""
        self.last_words: deque[str] = deque(maxlen=3)
        """The latest lines on its standard error."""
        with ExitStack() as theirs, ExitStack() as ours:
            # A socket for each direction. On a shared one, Linux wakes a child that is blocked in
            # `recv` whenever the server reads, which doubles its context switches.
            # The server keeps both ends of this one, to learn what a dead child left unread.
            self.writer, self._far_reader = _one_way(ours, ours)
            far_writer, self.reader = _one_way(theirs, ours)
            lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, self._lifeline)
            self.inbound = arena.create_file()
            ours.callback(os.close, self.inbound)

            descriptors = [self._far_reader.fileno(), far_writer.fileno()]
            descriptors += input_memory, self.inbound, lifeline
            settings = json.dumps({**launch.settings, **pool_limits(), "descriptors": descriptors})
            try:
                self._process = subprocess.Popen(
                    [*launch.command, settings],
                    env=launch.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            except OSError as error:
                raise ServingError(f"the model's process cannot be started: {error}") from None
            self.pid = self._process.pid
            _kill_group_on_close(lifeline, self.pid)
            ours.pop_all()
        self._relay = _start_thread("model output", self._relay_output)

    def on_exit(self, callback: Callable[[str], None]) -> None:
        """Calls back, on another thread, with words such as "exited with code 3"."""
        _start_thread("model exit", self._wait, callback)

    def limit_memory(self, limit: int) -> None:
        """Kills it once it holds more. A limit on address space would count what is never used."""
        _start_thread("model memory", self._watch_memory, limit)

    def _watch_memory(self, limit: int) -> None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            while not self._exited.wait(_MEMORY_CHECK_SECS):
                memory = process.memory_info()
                if (held := memory.rss - getattr(memory, "shared", 0)) > limit:
                    self._verdict = (
                        f"was killed, because it held {held} bytes of memory, and "
                        f"tritoncore.memory_limit_bytes is {limit}"
                    )
                    self.signal(signal.SIGKILL)
                    return

    def count_unread(self) -> int:
        """Once it has gone: the bytes that it was sent and never read."""
        count = 0
        with suppress(BlockingIOError):
            while data := self._far_reader.recv(_SOCKET_BUFFER, socket.MSG_DONTWAIT):
                count += len(data)
        return count

    def close_sockets(self) -> None:
        for end in (self.reader, self.writer, self._far_reader):
            end.close()

    def signal(self, number: int) -> None:
        with self._lock, suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.kill(self.pid, number)

    def _wait(self, callback: Callable[[str], None]) -> None:
        with suppress(AttributeError, ChildProcessError):
            # Until the child is reaped, its id cannot pass to another process or group.
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            with self._lock:
                self._process.wait()
        status = self._process.wait()
        self._exited.set()
        os.close(self._lifeline)
        self._relay.join(1)  # Its last lines explain its end, so they come first.
        callback(self._verdict or _describe_status(status))

    def _relay_output(self) -> None:
        # Unlike epoll, this takes no descriptor, and they may have run out.
        with selectors.PollSelector() as selector:
            pipes = (self._process.stdout, logging.INFO), (self._process.stderr, logging.WARNING)
            outputs = [_Output(partial(self._log_line, level)) for _, level in pipes]
            for (pipe, _), output in zip(pipes, outputs, strict=True):
                assert pipe is not None
                selector.register(pipe, selectors.EVENT_READ, (pipe, output))
            while selector.get_map():
                waiting = any(output.unfinished for output in outputs)
                for key, _ in selector.select(_UNFINISHED_LINE_SECS if waiting else None):
                    pipe, output = key.data
                    data = os.read(key.fd, _LONGEST_LINE)
                    output.add(data or b"\n")
                    if not data:
                        selector.unregister(pipe)
                        pipe.close()
                for output in outputs:
                    output.flush_if_due()

    def _log_line(self, level: int, line: bytes) -> None:
        if text := _TERMINAL_CODES.sub(b"", line).decode(errors="backslashreplace").rstrip():
            self._logger.log(level, "%s", text)
            if level == logging.WARNING:
                self.last_words.append(text.strip()[:300])


class _Output:
    """Cuts what a child prints into lines. Text that waits long for its line feed is one too."""

    def __init__(self, log: Callable[[bytes], None]) -> None:
        self.unfinished = b""
        self._log = log
        self._since = 0.0

    def add(self, data: bytes) -> None:
        whole, feed, rest = (self.unfinished + data).rpartition(b"\n")
        if feed or not self.unfinished:
            self._since = time.monotonic()
        self.unfinished = rest
        for line in whole.splitlines():
            self._log(line)

    def flush_if_due(self) -> None:
        is_old = time.monotonic() - self._since >= _UNFINISHED_LINE_SECS
        if self.unfinished and (is_old or len(self.unfinished) >= _LONGEST_LINE):
            # Of a progress bar that redraws itself, only the latest state.
            self._log(self.unfinished.rstrip().rpartition(b"\r")[2])
            self.unfinished = b""


def _start_thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def _one_way(sender: ExitStack, receiver: ExitStack) -> tuple[socket.socket, socket.socket]:
    writer, reader = socket.socketpair()
    sender.enter_context(writer)
    receiver.enter_context(reader)
    writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    return writer, reader


def _kill_group_on_close(pipe: int, group: int) -> None:
    """Has Linux kill the group when the pipe's other end closes, as it does if the server dies.

    Unlike the parent-death signal this reaches the child's own children, and does not depend on
    which thread started the child. Elsewhere a thread in the child watches the pipe.
    """
    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def _describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"was killed by {signal.Signals(-status).name} (signal {-status})"
    except ValueError:
        return f"was killed by signal {-status}"
