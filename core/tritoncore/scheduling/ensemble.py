"""The ensemble scheduler. It has no queue: requests wait at the steps' own models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError
from tritoncore.messages import InferResponse, Parameters, Window
from tritoncore.scheduling.ensemble_plan import Plan, Step
from tritoncore.scheduling.ensemble_stream import StreamingRun
from tritoncore.scheduling.job import Job
from tritoncore.tensors import Tensor


class Ensemble:
    def __init__(self, config: ModelConfig, window: Window) -> None:
        self._plan = lru_cache(maxsize=64)(partial(Plan, config))
        in_flight = config.ensemble_scheduling.max_inflight_requests
        self._window = Window(in_flight or window.count, window.nbytes)

    def enqueue(self, job: Job) -> None:
        job.started_ns = job.accepted_ns
        plan = self._plan(job.wanted)
        if job.flow:
            StreamingRun(job, plan, self._window).start()
        else:
            _Run(job, plan).start(plan.first)

    def withdraw(self, job: Job) -> None:
        """A cancelled request cancels its steps, and ends when they do."""


class _Run:
    """One request through an ensemble that has no decoupled step, so each step runs once."""

    __slots__ = ("_job", "_parameters", "_plan", "_running", "_values")

    def __init__(self, job: Job, plan: Plan) -> None:
        self._job = job
        self._plan = plan
        self._values: dict[str, Tensor | None] = {n: job.inputs.get(n) for n in plan.inputs}
        self._parameters: Parameters | None = None
        self._running = 0

    def start(self, steps: Sequence[Step]) -> None:
        """Calls those of the steps whose inputs are all there."""
        job, values = self._job, self._values
        for step in steps:
            if values.keys() >= step.reads:
                try:
                    step.call(job, values, partial(self._step_ended, step), None)
                except ServingError as error:
                    job.fail_with_children(error)
                    return
                self._running += 1
        if not self._running:
            outputs = {name: t for name in job.wanted if (t := values.get(name)) is not None}
            job.respond(job.model.signature.mend_outputs(outputs), self._parameters)

    def _step_ended(self, step: Step, response: InferResponse) -> None:
        job = self._job
        self._running -= 1
        if job.finished_ns:
            return
        error = response.error
        for name, target in step.outputs.items():
            self._values[target] = tensor = response.outputs.get(name)
            if tensor is None and error is None and target in job.wanted:
                error = ServingError(f"it did not give '{name}', for the output '{target}'")
        if error:
            job.fail_with_children(step.blame(job, error))
        elif job.cancelled:
            job.respond()
        else:
            if response.parameters and step.gives_result:
                self._parameters = {**(self._parameters or {}), **response.parameters}
            self.start(self._plan.followers[step])
