"""Decides which of the instances that have work may take the resources that they need.

Instances take turns in inverse proportion to their priority. One that fits passes one that is
blocked, but only `MAX_PASSES` times; after that the blocked one's resources are kept for it.
Nested requests may take even those, since their callers may hold what it is waiting for.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from tritoncore.config.schema import ModelRateLimiter
from tritoncore.errors import invalid
from tritoncore.settings import ResourceLimit

MAX_PASSES = 8

Resource = tuple[str, int | None]
"""A name and a device; None for a global resource."""


@dataclass(eq=False, slots=True)
class Claim:
    """What one instance needs for each execution."""

    needs: dict[Resource, int]
    priority: int = 1
    turn: int = 0
    passes: int = 0

    @classmethod
    def of(cls, config: ModelRateLimiter, device: int) -> "Claim":
        needs: dict[Resource, int] = {
            (each.name, None if getattr(each, "global") else device): each.count
            for each in config.resources
        }
        return cls(needs, max(config.priority, 1))


class RateLimiter:
    def __init__(self, given: Iterable[ResourceLimit]) -> None:
        self._given = {(limit.name, limit.device): limit.count for limit in given}
        self._claims: set[Claim] = set()
        self._limits: dict[Resource, int] = {}
        self._in_use: Counter[Resource] = Counter()
        self._clock = 0

    def register(self, claim: Claim, instance: str) -> None:
        for (name, device), need in claim.needs.items():
            if any(n == name and (d is None) != (device is None) for n, d in self._limits):
                raise invalid(
                    f"instance '{instance}' and another disagree on whether the rate limiter "
                    f"resource '{name}' is global"
                )
            limit = self._given_limit((name, device))
            if limit is not None and limit < need:
                raise invalid(
                    f"instance '{instance}' needs {need} of the resource '{name}', "
                    f"but --rate-limit-resource gives only {limit}"
                )
        claim.turn = self._clock
        self._claims.add(claim)
        self._derive_limits()

    def unregister(self, claim: Claim) -> None:
        self._claims.discard(claim)
        self._derive_limits()

    def grant(self, waiting: Collection[Claim], is_nested: Callable[[Claim], bool]) -> Claim | None:
        """Takes the resources of the claim whose turn it is, if any can run."""
        blocked: list[Claim] = []
        kept: set[Resource] = set()
        for claim in sorted(waiting, key=lambda each: (each.passes < MAX_PASSES, each.turn)):
            if self.fits(claim, self._in_use) and (
                kept.isdisjoint(claim.needs) or is_nested(claim)
            ):
                for passed in blocked:
                    passed.passes += not passed.needs.keys().isdisjoint(claim.needs)
                self._in_use.update(claim.needs)
                self._clock = max(self._clock, claim.turn)
                claim.turn, claim.passes = self._clock + claim.priority, 0
                return claim
            blocked.append(claim)
            if claim.passes >= MAX_PASSES:
                kept.update(claim.needs)
        return None

    def release(self, claim: Claim) -> None:
        self._in_use.subtract(claim.needs)

    def fits(self, claim: Claim, beside: Counter[Resource]) -> bool:
        return all(beside[key] + need <= self._limits[key] for key, need in claim.needs.items())

    def _given_limit(self, resource: Resource) -> int | None:
        return self._given.get(resource, self._given.get((resource[0], None)))

    def _derive_limits(self) -> None:
        """Without a flag, there is as much of a resource as its hungriest instance needs."""
        self._limits = {}
        for claim in self._claims:
            for key, need in claim.needs.items():
                self._limits[key] = self._given_limit(key) or max(need, self._limits.get(key, 0))
