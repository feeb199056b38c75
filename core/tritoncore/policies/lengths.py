"""Chooses a batch among requests whose inputs can be padded to one length."""

from collections.abc import Iterable
from itertools import islice

from tritoncore.policies.policy import T

# So many of the oldest requests are looked at.
_WINDOW = 256
_LIKELY_COMPANY = 4
# Cost over work: the most for a batch, and what is let pass for a request that joins it.
_MOST_PADDED, _HARDLY_PADDED = 1.25, 1.05


def nearest_in_length(line: Iterable[T], max_rows: int, limit: int, fixed_cost: float) -> list[T]:
    """The oldest request, and those nearest to it in length, within a limit on their cost.

    One joins only if the padding that it adds costs less than its part of another batch would.
    """
    head, *others = islice(line, _WINDOW)
    length = longest = head.length
    others.sort(key=lambda other: max(other.length / length, length / other.length))
    batch, rows = [head], head.rows or 1
    work = cost = rows * length
    # Left out, it would seldom run alone, but share a fixed cost with others of its length.
    spare = fixed_cost / _LIKELY_COMPANY
    for other in others:
        size = other.rows or 1
        own, padded = size * other.length, (rows + size) * max(longest, other.length)
        if (
            rows + size <= max_rows
            and padded <= min(limit, _MOST_PADDED * (work + own))
            and padded - cost <= max(own + spare, _HARDLY_PADDED * own)
        ):
            batch.append(other)
            rows, work, cost = rows + size, work + own, padded
            longest = max(longest, other.length)
            if rows == max_rows:
                break
    return batch
