"""A worker as the operating system sees it: its start, its output and its end."""

import fcntl
import json
import logging
import os
import selectors
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import tritoncore_worker
from tritoncore.backend import ServingError
from tritoncore_worker import arena

_BOOT = Path(tritoncore_worker.__file__).with_name("boot.py")
_SOCKET_BUFFER = 1 << 20
_LONGEST_LINE = 64 << 10


@dataclass(frozen=True)
class Launch:
    """All that decides how a worker starts. Workers with equal launches are interchangeable."""

    interpreter: list[str]
    variables: dict[str, str]
    settings: dict[str, str | int]


class WorkerProcess:
    """Starting one blocks for a moment. The caller takes over its sockets and `inbound`.

    The worker leads a process group, so that a terminal's Ctrl-C does not reach it, and so that
    the processes which it starts end with it.
    """

    def __init__(self, launch: Launch, input_memory: int, logger: logging.Logger) -> None:
        self._logger = logger
        self._lock = threading.Lock()
        self.last_words: deque[str] = deque(maxlen=3)
        """The latest lines on its standard error."""
        with ExitStack() as theirs, ExitStack() as ours:
            # A socket for each direction. On a shared one, Linux wakes a worker that is blocked in
            # `recv` whenever the server reads, which doubles its context switches.
            self.writer, far_reader = _one_way(ours, theirs)
            far_writer, self.reader = _one_way(theirs, ours)
            lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, self._lifeline)
            self.inbound = arena.create_file()
            ours.callback(os.close, self.inbound)

            descriptors = [far_reader.fileno(), far_writer.fileno()]
            descriptors += input_memory, self.inbound, lifeline
            settings = json.dumps({**launch.settings, "descriptors": descriptors})
            try:
                self._process = subprocess.Popen(
                    [*launch.interpreter, "-u", _BOOT, settings],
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
        self._relay = threading.Thread(target=self._relay_output, name="model output", daemon=True)
        self._relay.start()

    def on_exit(self, callback: Callable[[str], None]) -> None:
        """Calls back, on another thread, with words such as "exited with code 3"."""
        threading.Thread(target=self._wait, args=[callback], name="model exit", daemon=True).start()

    def signal(self, number: int) -> None:
        with self._lock, suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.kill(self.pid, number)

    def _wait(self, callback: Callable[[str], None]) -> None:
        with suppress(AttributeError, ChildProcessError):
            # Until the worker is reaped, its id cannot pass to another process or group.
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            with self._lock:
                self._process.wait()
        status = self._process.wait()
        os.close(self._lifeline)
        self._relay.join(1)  # Its last lines explain its end, so they come first.
        callback(_describe_status(status))

    def _relay_output(self) -> None:
        with selectors.DefaultSelector() as selector:
            pipes = (self._process.stdout, logging.INFO), (self._process.stderr, logging.WARNING)
            for pipe, level in pipes:
                assert pipe is not None
                selector.register(pipe, selectors.EVENT_READ, (pipe, level, bytearray()))
            while selector.get_map():
                for key, _ in selector.select():
                    pipe, level, unfinished = key.data
                    data = os.read(key.fd, _LONGEST_LINE)
                    unfinished += data
                    whole = not data or len(unfinished) >= _LONGEST_LINE
                    end = len(unfinished) if whole else unfinished.rfind(b"\n") + 1
                    self._log_lines(level, bytes(unfinished[:end]))
                    del unfinished[:end]
                    if not data:
                        selector.unregister(pipe)
                        pipe.close()

    def _log_lines(self, level: int, data: bytes) -> None:
        for line in data.splitlines():
            if text := line.decode(errors="backslashreplace").rstrip():
                self._logger.log(level, "%s", text)
                if level == logging.WARNING:
                    self.last_words.append(text.strip()[:300])


def _one_way(sender: ExitStack, receiver: ExitStack) -> tuple[socket.socket, socket.socket]:
    writer, reader = socket.socketpair()
    sender.enter_context(writer)
    receiver.enter_context(reader)
    writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
    return writer, reader


def _kill_group_on_close(pipe: int, group: int) -> None:
    """Has Linux kill the group when the pipe's other end closes, as it does if the server dies.

    Unlike the parent-death signal this reaches the worker's own children, and does not depend on
    which thread started the worker. Elsewhere a thread in the worker watches the pipe.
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
