"""The ensemble scheduler. It has no queue: requests wait at the steps' own models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from tritoncore.errors import ServingError
from tritoncore.messages import InferResponse, Parameters, Window
from tritoncore.metrics.record import RequestRecord
from tritoncore.scheduling.ensemble_plan import Plan, Step
from tritoncore.scheduling.ensemble_stream import StreamingRun
from tritoncore.scheduling.job import Job
from tritoncore.tensors import Tensor

if TYPE_CHECKING:
    from tritoncore.scheduling.model import ServedModel


class _Record(NamedTuple):
    id: str
    rows: int
    accepted_ns: int
    started_ns: int
    compute_start_ns: int
    compute_end_ns: int
    finished_ns: int
    ended_ns: int
    gpu_uuid: str = ""
    cache_hit: bool = False


class StepTimes:
    """As in Triton, an ensemble's compute times are the sums of its steps', without their waits."""

    __slots__ = ("compute_ns",)

    def __init__(self) -> None:
        self.compute_ns = 0, 0, 0

    def add(self, step: RequestRecord) -> None:
        input_ns, infer_ns, output_ns = self.compute_ns
        self.compute_ns = (
            input_ns + step.compute_start_ns - step.started_ns,
            infer_ns + step.compute_end_ns - step.compute_start_ns,
            output_ns + step.finished_ns - step.compute_end_ns,
        )

    def record(self, job: Job) -> RequestRecord:
        started, start, end, finished = accumulate(self.compute_ns, initial=job.started_ns)
        return _Record(
            job.id, job.rows, job.accepted_ns, started, start, end, finished, job.ended_ns
        )


class Ensemble:
    def __init__(self, model: ServedModel) -> None:
        config, window = model.config, model.runtime.settings.stream_window
        self._model = model
        self._plan = lru_cache(maxsize=64)(partial(Plan, config))
        self._steps = self._plan(model.signature.output_names).steps
        in_flight = config.ensemble_scheduling.max_inflight_requests
        self._window = Window(in_flight or window.count, window.nbytes)

    def enqueue(self, job: Job) -> None:
        job.started_ns = job.accepted_ns
        job.steps = StepTimes()
        plan = self._plan(job.wanted)
        if job.flow:
            StreamingRun(job, plan, self._window).start()
        else:
            _Run(job, plan).start(plan.first)

    def withdraw(self, job: Job) -> None:
        """A cancelled request cancels its steps, and ends when they do."""

    def continues(self, sequence_id: int | str) -> bool:
        return any(model.continues(sequence_id) for _, model in self._loaded_steps(sequence_id))

    def parts(self) -> list[ServedModel]:
        return [part for _, model in self._loaded_steps() for part in model.parts()]

    def inherited_labels(self) -> dict[str, list[str]]:
        return {
            step.outputs[name]: labels
            for step, model in self._loaded_steps()
            for name, labels in model.labels.items()
            if name in step.outputs
        }

    def unready_reason(self) -> str:
        for step in self._steps:
            try:
                reason = step.find(self._model).unready_reason
            except ServingError as error:
                reason = error.message
            if reason:
                return f"its step '{step.model}' is not ready: {reason}"
        return ""

    def _loaded_steps(self, sequence_id: int | str = 0) -> Iterator[tuple[Step, ServedModel]]:
        for step in self._steps:
            with suppress(ServingError):
                yield step, step.find(self._model, sequence_id)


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
