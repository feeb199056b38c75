"""A priority queue whose items can be moved and removed, which `heapq` alone does not offer."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from typing import Any, Generic, TypeVar

from tritoncore.policies.policy import NEVER

Item = TypeVar("Item")


class Ranking(Generic[Item]):
    """An item that leaves is blanked in the heap, so that nothing keeps it alive."""

    __slots__ = ("_heap", "_tiebreak", "entries", "first", "first_rank")

    def __init__(self) -> None:
        self.first: Item | None = None
        """The item of the least rank."""
        self.first_rank = NEVER
        self._heap: list[list[Any]] = []
        self.entries: dict[Item, list[Any]] = {}
        self._tiebreak = count()

    def __iter__(self) -> Iterator[Item]:
        """By rank, at a cost that depends only on how many are taken."""
        heap = self._heap
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            (_, _, item), index = heappop(frontier)
            if item is not None:
                yield item
            for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
                heappush(frontier, (heap[child], child))

    def put(self, item: Item, rank: int) -> None:
        if item in self.entries:
            self.discard(item)
        entry = self.entries[item] = [rank, next(self._tiebreak), item]
        heappush(self._heap, entry)
        self.first_rank, _, self.first = self._heap[0]

    def discard(self, item: Item) -> None:
        entry = self.entries.pop(item, None)
        if entry is None:
            return
        entry[2] = None
        heap = self._heap
        while heap and heap[0][2] is None:
            heappop(heap)
        if len(heap) > 2 * len(self.entries) + 64:
            heap[:] = sorted(self.entries.values())
        self.first_rank, _, self.first = heap[0] if heap else (NEVER, 0, None)
