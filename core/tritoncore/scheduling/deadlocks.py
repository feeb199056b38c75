"""The refusal of a nested request that could only wait for its own callers."""

from collections import Counter
from collections.abc import Sequence

from tritoncore.errors import ServingError
from tritoncore.policies.rate_limiter import RateLimiter, Resource
from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.nesting import ancestors


def refuse_deadlock(
    model: str, instances: Sequence[InstanceRunner], parents: Sequence[Job], limiter: RateLimiter
) -> None:
    holders = [each for each in ancestors(parents) if each.batch is not None]
    if not holders or not instances:
        return
    occupied = [each.instance for each in holders]
    lacking = "every instance of it"
    for instance in instances:
        if instance.is_dead or occupied.count(instance) >= instance.concurrency:
            continue
        if not (instance.claim and instance.claim.needs):
            return
        held: Counter[Resource] = Counter()
        for holder in holders:
            held.update(holder.claim.needs if holder.claim else ())
        if limiter.fits(instance.claim, held):
            return
        names = sorted({key[0] for key in instance.claim.needs if held[key]})
        lacking = f"the rate limiter resource that it needs ({', '.join(names)})"
    if all(instance.is_dead for instance in instances):
        return

    chain = [model]
    while parents:
        chain.append(parents[0].owner.name)
        parents = parents[0].parents
    raise ServingError(
        f"the call to model '{model}' would deadlock, because its own callers hold {lacking}: "
        + " -> ".join(reversed(chain))
    )
