"""Runs small jobs side by side. On a CPU that beats spreading each over all the cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Job = TypeVar("Job")

# A job holds the GIL for about a tenth of its time.
_MOST_LANES = 4


class Lanes:
    def __init__(self, threads: int) -> None:
        self.count = max(n for n in range(1, _MOST_LANES + 1) if threads % n == 0)
        self._pool = ThreadPoolExecutor(self.count, "lane", _set_up, (threads // self.count,))

    def run(self, work: Callable[[Job], None], jobs: Sequence[Job]) -> None:
        """Too few jobs to fill the lanes run here in turn, each with all the threads."""
        if self.count == 1 or len(jobs) < self.count:
            for job in jobs:
                work(job)
        else:
            list(self._pool.map(work, jobs))

    def close(self) -> None:
        self._pool.shutdown()


def _set_up(threads: int) -> None:
    """Both settings belong to the calling thread, once torch has seen it."""
    torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
