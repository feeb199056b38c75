import random

import pytest

from tritoncore.policies.ranking import Ranking


@pytest.mark.parametrize("seed", range(5))
def test_it_is_a_dict_sorted_by_value(seed):
    chance = random.Random(seed)
    ranking, ranks = Ranking(), {}
    for _ in range(1000):
        item = chance.randrange(40)
        ranks.pop(item, None)
        if chance.random() < 0.6:
            ranks[item] = chance.randrange(30)
            ranking.put(item, ranks[item])
        else:
            ranking.discard(item)
        expected = sorted(ranks, key=ranks.get)
        assert (list(ranking), ranking.first) == (expected, next(iter(expected), None))
