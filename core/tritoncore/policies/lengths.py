"""Chooses a batch among requests whose inputs can be padded to one length."""

from collections.abc import Iterable
from itertools import islice

from tritoncore.policies.policy import T

# So many of the oldest requests are looked at.
_WINDOW = 256
# Cost over work: the most for a batch, and what is let pass for a request that joins it.
_MOST_PADDED, _HARDLY_PADDED = 1.25, 1.05


def nearest_in_length(line: Iterable[T], max_rows: int, limit: int, fixed_cost: float) -> list[T]:
    """The oldest request, and those nearest to it in length, within a limit on their cost.

    One joins only if the padding that it adds costs less than a batch of its own would.
    """
    head, *others = islice(line, _WINDOW)
    length = longest = head.length
    others.sort(key=lambda other: max(other.length / length, length / other.length))
    batch, rows = [head], head.rows or 1
    work = cost = rows * length
    for other in others:
        size = other.rows or 1
        own, padded = size * other.length, (rows + size) * max(longest, other.length)
        if (
            rows + size <= max_rows
            and padded <= min(limit, _MOST_PADDED * (work + own))
            and padded - cost <= max(own + fixed_cost, _HARDLY_PADDED * own)
        ):
            batch.append(other)
            rows, work, cost = rows + size, work + own, padded
            longest = max(longest, other.length)
            if rows == max_rows:
                break
    return batch
