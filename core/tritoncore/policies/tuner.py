"""Learns, from how long batches take, the size beyond which a larger one is slower.

A batch's *work* is its rows times their lengths, and its *cost* is that with its padding. Batches
are filed by cost, in powers of two. There is no cap until the larger ones are worse beyond doubt.

Load alone may never produce the sizes that would show that, so now and then one batch is a trial
of another size. The more time a trial loses, the later it is repeated.
"""

import math
from dataclasses import dataclass

from tritoncore.policies.policy import NEVER
from tritoncore.policies.returns import Returns

# So many batches run as they would in Triton.
_FIRST_BATCHES = 12
_MEMORY, _ENOUGH, _PLENTY = 16, 3, 8
# In time for each unit of work: what counts as equal, and what is near enough to look beyond.
_EQUAL, _NEAR = 1.03, 1.15
# Between two trials of a size: so many times what the last one lost, and what it took.
_REST_FOR_LOSS, _REST_FOR_DURATION = 200, 30
_OUTLIER = 3
_REVIEW_NS = 10_000_000
# A quicker batch is mostly the trip to its instance, which a smaller one cannot shorten.
_WORTH_A_TRIAL_NS = 2_000_000


@dataclass(slots=True)
class Size:
    """Moving means for the batches whose cost is up to one power of two, and over half of it."""

    count: int = 0
    cost: float = 0
    ns: float = 0
    ns_per_work: float = 0
    _variance: float = 0
    trial_due: float = 0

    def add(self, cost: int, work: int, ns: float) -> None:
        if self.count == 1 and ns / work < self.ns_per_work / _OUTLIER:
            self.count = 0  # The first run of a size may have compiled something.
        elif self.count:
            ns = min(ns, _OUTLIER * self.ns_per_work * work)
        self.count += 1
        weight = 1 / min(self.count, _MEMORY)
        change = ns / work - self.ns_per_work
        self.cost += weight * (cost - self.cost)
        self.ns += weight * (ns - self.ns)
        self.ns_per_work += weight * change
        self._variance = (1 - weight) * (self._variance + weight * change * change)

    @property
    def doubt(self) -> float:
        """The standard error of `ns_per_work`."""
        return math.sqrt(self._variance / (min(self.count, 2 * _MEMORY) - 1))


class Tuner:
    def __init__(self, target_ns: int = NEVER) -> None:
        self.sizes: dict[int, Size] = {}
        """By the exponent of their largest cost."""
        self.cap = NEVER
        self.limit = NEVER
        """On the next batch's cost: the cap, or the size on trial."""
        self.fixed_cost = math.inf
        """The cost that takes as long as what a batch takes however small."""
        self.longest_wait_ns = 0
        self.returns = Returns()
        self._target_ns = target_ns
        self._batches = 0
        self._busy_ns = self._review_due = 0
        self._trial: int | None = None

    def summary(self) -> dict[str, int]:
        return {"cap": self.cap % NEVER, "wait_ns": self.returns.wait_ns}

    def note_run(self, requests: int, cost: int, work: int, ns: int) -> None:
        power = (cost - 1).bit_length()
        size = self.sizes.get(power) or self.sizes.setdefault(power, Size())
        size.add(cost, work, ns)
        self._busy_ns += ns
        self._batches += 1
        was_trial = power == self._trial
        has_lost = was_trial and self._judge(size, work, ns)
        self.limit, self._trial = self.cap, None
        if was_trial or self._busy_ns >= self._review_due:
            self._review_due = self._busy_ns + _REVIEW_NS
            if self._batches < _FIRST_BATCHES:
                return
            self._review()
            is_slow = size.ns > min(_WORTH_A_TRIAL_NS, self._target_ns / 2)
            if requests > 1 and is_slow and not has_lost:
                self._trial = self._choose_trial(power)
            self.limit = self.cap if self._trial is None else 1 << self._trial

    def _review(self) -> None:
        sizes = self.sizes
        # A request may have to wait for one batch before its own. If no size is quick enough
        # for that, the smallest would only lose throughput for next to nothing.
        longest = max(self._target_ns / 2, 1.25 * min(size.ns for size in sizes.values()))
        known = sorted(power for power in sizes if sizes[power].count >= _ENOUGH)
        too_slow = next((power for power in known if sizes[power].ns > longest), None)
        allowed = [power for power in known if too_slow is None or power < too_slow]
        self.cap = NEVER if too_slow is None else 1 << max(too_slow - 1, 0)
        if allowed:
            best = _EQUAL * min(sizes[p].ns_per_work + sizes[p].doubt for p in allowed)
            good = max(p for p in allowed if sizes[p].ns_per_work - sizes[p].doubt <= best)
            if good != allowed[-1]:
                self.cap = 1 << good

        used = [power for power in sizes if 1 << power <= self.cap] or list(sizes)
        small, large = sizes[min(used)], sizes[max(used)]
        if large.cost < 1.5 * small.cost or large.ns <= small.ns:
            # One size cannot tell, and to suppose a fixed cost is what brings about another.
            fixed_ns, self.fixed_cost = small.ns / (1 + (small is large)), math.inf
        else:
            slope = (large.ns - small.ns) / (large.cost - small.cost)
            fixed_ns = max(small.ns - slope * small.cost, 0)
            self.fixed_cost = fixed_ns / slope
        self.longest_wait_ns = int(min(0.75 * fixed_ns, self._target_ns / 10))

    def _choose_trial(self, power: int) -> int | None:
        sizes = self.sizes
        above = sizes.get(power + 1)
        if 1 << power == self.cap and (above is None or above.trial_due <= self._busy_ns):
            return power + 1
        for lower in reversed(range(power)):
            size = sizes.get(lower)
            if size is None or size.trial_due <= self._busy_ns:
                return lower
            if size.count < _ENOUGH and sizes[lower + 1].ns > self._target_ns / 2:
                return lower
            if size.ns_per_work > _NEAR * sizes[power].ns_per_work:
                break
        return None

    def _judge(self, size: Size, work: int, ns: int) -> bool:
        """Sets the size's next trial, and returns whether this one lost time."""
        usual = [each for power, each in self.sizes.items() if 1 << power <= self.cap]
        best = min((each.ns_per_work for each in usual if each is not size), default=math.inf)
        loss = min(ns, size.ns_per_work * work) - best * work
        if size.ns > self._target_ns / 2:
            loss = ns
        margin = (_EQUAL - 1) * ns
        if loss > (-margin if size.count >= _PLENTY else margin):
            rest = _REST_FOR_DURATION * ns + _REST_FOR_LOSS * max(loss, 0)
            size.trial_due = self._busy_ns + rest * min(size.count / _PLENTY, 1) ** 2
        return loss > 0
