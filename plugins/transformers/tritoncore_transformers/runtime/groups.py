"""Cuts texts, sorted by rising length, into the groups that a model runs at once."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby

# A run costs about 30 tokens, however few it has.
_LEAST_WORTH_A_LANE = 96


def padded_groups(lengths: Sequence[int], budget: int, run_cost: int) -> list[slice]:
    """A group ends where it would pass the budget, or pad more tokens than another run costs."""
    groups, start = [], 0
    for end, length in enumerate(lengths):
        rows = end - start
        if rows and ((rows + 1) * length > budget or rows * (length - lengths[end - 1]) > run_cost):
            groups.append(slice(start, end))
            start = end
    return [*groups, slice(start, len(lengths))]


def packed_groups(lengths: Sequence[int], budget: int, lanes: int) -> list[slice]:
    """Of about equal size, near the budget at most, and as many for each lane."""
    total = sum(lengths)
    count = math.ceil(total / budget / lanes) * lanes if total >= _LEAST_WORTH_A_LANE * lanes else 1
    middles = [end - length / 2 for end, length in zip(accumulate(lengths), lengths, strict=True)]
    groups = groupby(range(len(lengths)), lambda row: middles[row] * count // total)
    return [slice(rows[0], rows[-1] + 1) for rows in (list(rows) for _, rows in groups)]
