"""torch has no pool for memory on the CPU, so each batch's activations come from the C library."""

import ctypes
import os
from contextlib import suppress

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3


def keep_activations_mapped() -> None:
    """glibc would unmap a thread's spare heaps after each batch, for the next to fault in again."""
    if not any(
        name.startswith(("MALLOC_TOP", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ
    ):
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_TOP_PAD, 64 << 20)  # The size of one such heap.
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
