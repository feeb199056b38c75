"""Divides the CPU budget among the instances of this process that are at work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Changing a thread count costs oneDNN its cached kernels, so a crowd is remembered for a while.
_MEMORY_SECS = 1.0


class Crowd:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._running: set[object] = set()
        self._size, self._seen = 1, 0.0

    @contextmanager
    def turn(self, instance: object, most: int) -> Iterator[None]:
        """On the instance's thread. `most` is how many threads it may have when it is alone."""
        self._running.add(instance)
        count, now = len(self._running), time.monotonic()
        if count >= self._size or now > self._seen + _MEMORY_SECS:
            self._size, self._seen = count, now
        try:
            use_threads(max(1, min(most, self._budget // self._size)))
            yield
        finally:
            self._running.discard(instance)


def use_threads(count: int) -> None:
    """For this thread. Asking comes first, since a thread's first use of torch resets its count."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
