"""Giving the C heap's free pages back to the system."""

import ctypes


def release_free_memory() -> None:
    """Call it after a model has gone, and off the loop: it can take tens of milliseconds.

    By itself glibc shrinks a heap only from its end, so freed weights stay while anything that
    was allocated after them lives. Other C libraries need no telling.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
