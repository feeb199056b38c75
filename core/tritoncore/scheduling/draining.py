"""Taking a copy of a model, or one of its instances, out of service without losing requests."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from time import monotonic

from tritoncore.errors import Code, ServingError
from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.model import ServedModel

logger = logging.getLogger(__name__)

# Responses go out just before `execute` returns.
_EXECUTE_RETURN_SECS = 1


async def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """Polls, so that requests pay nothing for the rare times when someone waits on them."""
    deadline = monotonic() + timeout
    while not condition():
        if monotonic() >= deadline:
            return False
        await asyncio.sleep(0.005)
    return True


def abandon(jobs: Iterable[Job], why: str) -> None:
    if unfinished := [job for job in jobs if not job.finished_ns]:
        logger.warning("%d requests did not finish before %s", len(unfinished), why)
    for job in unfinished:
        job.abandon(ServingError(f"{why} before the request finished", Code.UNAVAILABLE))


def drain(model: ServedModel, timeout: float) -> asyncio.Task[None]:
    """Waits for a copy's requests and sequences, and closes it.

    What is left at the deadline, or when the task is cancelled, fails.
    """

    async def wait() -> None:
        await wait_until(lambda: not model.is_busy, timeout)
        await wait_until(
            lambda: model.jobs or not any(each.executions for each in model.instances),
            _EXECUTE_RETURN_SECS,
        )

    def close(_: asyncio.Task[None]) -> None:
        model.close()
        abandon(model.jobs, f"model '{model.name}' was unloaded")

    task = asyncio.create_task(wait())
    task.add_done_callback(close)
    return task


async def remove_instance(model: ServedModel, instance: InstanceRunner, timeout: float) -> None:
    """Gives it no new work, and waits for its requests and sequences."""
    dispatcher = instance.dispatcher
    if dispatcher is None:
        return
    instance.retiring = True

    def held() -> list[Job]:
        return [job for job in model.jobs if job.execution and job.execution.instance is instance]

    await wait_until(
        lambda: not (instance.executions or dispatcher.policy.has_sequences(instance) or held()),
        timeout,
    )
    if instance in dispatcher.instances:
        dispatcher.remove_instance(instance)
    abandon(held(), f"instance '{instance.name}' was removed")
