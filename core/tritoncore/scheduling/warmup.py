"""Runs warm-up requests on an instance or an ensemble that is not serving yet."""

import asyncio
import random
from time import monotonic_ns

from tritoncore.errors import ServingError
from tritoncore.messages import InferRequest, InferResponse
from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.model import ServedModel


async def warm_up(
    model: ServedModel, instance: InstanceRunner | None, requests: list[InferRequest]
) -> None:
    """One execution, which no metric sees. The inputs are as the model takes them.

    An ensemble has no instance. To its steps' models these are requests like any other.
    """
    errors: list[ServingError] = []
    ended = asyncio.Semaphore(0)

    def make_job(request: InferRequest) -> Job:
        def on_response(response: InferResponse) -> None:
            errors.extend(filter(None, [response.error]))
            if response.final:
                ended.release()
            else:
                job.mark_read()

        shapes = [tensor.shape for tensor in request.inputs.values()]
        rows = shapes[0][0] if model.config.max_batch_size and shapes else 1
        window = model.runtime.settings.stream_window if model.decoupled else None
        job = Job(model, request, model.signature.output_names, rows, on_response, window)
        return job

    jobs = [make_job(request) for request in requests]
    if instance:
        with model.runtime.lock:
            instance.run(jobs, 0, monotonic_ns())
        while instance.executions:
            await asyncio.sleep(0.001)
    for job in jobs:
        if model.ensemble:
            if model.ensemble.is_stateful():
                job.sequence_id = random.randrange(1 << 30, 1 << 31)
                job.sequence_start = job.sequence_end = True
            model.ensemble.enqueue(job)
        elif job.rescheduled:  # One pass is warm-up enough.
            job.respond()
    try:
        for _ in jobs:
            await ended.acquire()
    finally:
        if model.ensemble:
            for job in jobs:
                job.cancel()
    if errors:
        raise errors[0]
