"""How a child starts and ends."""

from __future__ import annotations

import atexit
import faulthandler
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

from . import wire
from .channel import Channel


def connect(*, is_host: bool = False) -> tuple[Channel, dict[str, Any]]:
    """The channel to the server, and the settings of the launch. For the main thread."""
    settings: dict[str, Any] = json.loads(sys.argv.pop(1))
    reader, writer, inbound, outbound, lifeline = settings["descriptors"]
    for descriptor in settings["descriptors"]:
        os.set_inheritable(descriptor, False)
    # Of a host's many threads, only the one that crashed is of interest.
    faulthandler.enable(all_threads=not is_host)
    faulthandler.register(signal.SIGUSR2)
    # systemd sends SIGTERM to every process at once, and the server still has requests to finish.
    # A handler, unlike SIG_IGN, is not passed on to the programs that a model runs.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=_end_with_server, args=[lifeline], daemon=True).start()
    # All the hosts of a backend share their input memory, so none of them may write to it.
    channel = Channel(reader, writer, inbound, outbound, writable_inputs=not is_host)
    channel.send((wire.STARTED,))
    return channel, settings


def _end_with_server(lifeline: int) -> None:
    """The portable way. On Linux the kernel does it first, even if a thread hogs the GIL."""
    with suppress(OSError):
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)


def exit_now(status: int) -> NoReturn:
    """Without waiting for the model's threads, which nothing would ever stop."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
