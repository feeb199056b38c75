"""`breakpoint()` in a model. A worker has no terminal, unless `tritoncore dev` lends it one."""

from __future__ import annotations

import fcntl
import os
import sys
from functools import cache
from typing import Any


def install() -> None:
    """PYTHONBREAKPOINT keeps its meaning."""
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _stop_here


def _stop_here(*_: Any, **__: Any) -> None:
    terminal = os.environ.get("TRITONCORE_TERMINAL")
    if not terminal:
        raise RuntimeError("breakpoint() needs a terminal; run the model with `tritoncore dev`")
    _debugger_class(terminal)().set_trace(sys._getframe(1))


@cache
def _debugger_class(terminal: str) -> Any:
    import pdb

    # As the leader of a session, the worker could otherwise make the terminal its own.
    descriptor = os.open(terminal, os.O_RDWR | os.O_NOCTTY)
    reader, writer = os.fdopen(descriptor), os.fdopen(os.dup(descriptor), "w", buffering=1)

    class Debugger(pdb.Pdb):
        def __init__(self) -> None:
            super().__init__(stdin=reader, stdout=writer, nosigint=True)
            self.use_rawinput = False

        def interaction(self, *arguments: Any) -> None:
            """One worker at a time has the prompt."""
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                super().interaction(*arguments)
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    return Debugger
