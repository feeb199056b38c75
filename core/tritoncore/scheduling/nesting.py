"""Refuses a nested request that could only wait for its own callers."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tritoncore.errors import ServingError
from tritoncore.scheduling.instance import Execution, InstanceRunner
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.rate_limiter import RateLimiter, Resource


def _ancestors(parents: Sequence[Job]) -> set[Execution]:
    """The executions, still running, on whose behalf a request with these parents is made."""
    found: set[Execution | None] = set()
    generation = set(parents)
    while generation:
        found.update([job.execution for job in generation])
        generation = {parent for job in generation for parent in job.parents}
    return {execution for execution in found if execution and execution.batch is not None}


def descendants(executions: Iterable[Execution]) -> set[Job]:
    """The open requests that are made on their behalf. Any thread may ask."""
    found: set[Job] = set()
    heads: set[Execution | Job] = set(executions)
    while heads:
        children = [child for head in heads for child in tuple(head.children or ())]
        generation = {child for child in children if isinstance(child, Job)} - found
        found |= generation
        heads = {job.execution or job for job in generation}
    return found


def refuse_deadlock(
    model: str, instances: Sequence[InstanceRunner], parents: Sequence[Job], limiter: RateLimiter
) -> None:
    holders = [execution.instance for execution in _ancestors(parents)]
    if not holders or not instances:
        return
    lacking = "every instance of it"
    for instance in instances:
        if instance.is_dead or holders.count(instance) >= instance.concurrency:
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
        chain.append(parents[0].model.name)
        parents = parents[0].parents
    raise ServingError(
        f"the call to model '{model}' would deadlock, because its own callers hold {lacking}: "
        + " -> ".join(reversed(chain))
    )
