"""The family tree of nested requests, and the refusal of one that could only wait for it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tritoncore.errors import ServingError
from tritoncore.scheduling.instance import Execution, InstanceRunner
from tritoncore.scheduling.job import Child, Job
from tritoncore.scheduling.rate_limiter import RateLimiter, Resource


def _whole_batch(parents: Sequence[Job]) -> Execution | None:
    """The execution whose batch this very list is. A BLS call usually has that for its parents."""
    execution = parents[0].execution if parents else None
    return execution if execution is not None and execution.batch is parents else None


def join(child: Child) -> list[set[Child]]:
    """Returns the sets that it must leave when it ends. A whole batch shares one."""
    execution = _whole_batch(child.parents)
    families = []
    for head in [execution] if execution else {p.execution or p for p in child.parents}:
        if head.children is None:
            head.children = set()
        head.children.add(child)
        families.append(head.children)
    return families


def _ancestors(parents: Sequence[Job]) -> set[Execution]:
    """The executions on whose behalf a request with these parents is made."""
    execution = _whole_batch(parents)
    if execution and execution.ancestors:
        return execution.ancestors
    found = set()
    generation = set(parents)
    while generation:
        job = generation.pop()
        generation.update(job.parents)
        if job.execution:
            found.add(job.execution)
    if execution:
        execution.ancestors = found
    return found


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
    holders = [each.instance for each in _ancestors(parents) if each.batch is not None]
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
