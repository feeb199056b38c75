"""The C library's heap. Only glibc has these controls."""

import ctypes
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_buffers() -> None:
    """Stops glibc from returning each request's buffers to the kernel, to fault them in again."""
    tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ)
    if sys.platform == "linux" and not tuned and "GLIBC_TUNABLES" not in os.environ:
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 16 << 20)
            mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def release_free_memory() -> None:
    """Gives back the holes that an unloaded model has left. Call it off the loop: it takes a while.

    By itself glibc shrinks a heap only from its end, so freed weights stay while anything that
    was allocated after them lives.
    """
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
