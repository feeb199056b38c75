"""The ensemble scheduler. It has no queue: requests wait at the steps' own models."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic_ns

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError
from tritoncore.messages import InferResponse, Parameters, Window
from tritoncore.metrics.record import StepTimes
from tritoncore.scheduling.budget import Account
from tritoncore.scheduling.ensembles.backpressure import Backpressure, Share
from tritoncore.scheduling.ensembles.plan import Plan, Step
from tritoncore.scheduling.ensembles.streaming import StreamingRun
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.lookup import Model
from tritoncore.scheduling.nesting import fail_with_steps, nesting_of
from tritoncore.scheduling.runtime import Runtime
from tritoncore.tensors import Tensor


class Ensemble:
    def __init__(
        self, runtime: Runtime, namespace: str, config: ModelConfig, account: Account
    ) -> None:
        self.backpressure = Backpressure(account)
        self._plan = lru_cache(maxsize=64)(partial(Plan, runtime, namespace, config))
        self._steps = self._plan(frozenset(each.name for each in config.output)).steps
        window = runtime.settings.stream_window
        in_flight = config.ensemble_scheduling.max_inflight_requests
        self._window = Window(in_flight or window.count, window.nbytes)

    def enqueue(self, job: Job) -> None:
        job.started_ns = job.accepted_ns
        nesting_of(job).step_times = StepTimes()
        share = self.backpressure.share_of(job)
        plan = self._plan(frozenset(job.wanted))
        if job.stream:
            StreamingRun(job, plan, self._window, share).start()
        else:
            _Run(job, plan, share).start(plan.first)

    def hold_back(self, job: Job, held: bool) -> None:
        """Its requests are never pending."""

    def withdraw(self, job: Job) -> None:
        """A cancelled request cancels its steps, and ends when they do."""

    def continues(self, sequence_id: int | str) -> bool:
        return any(model.continues(sequence_id) for _, model in self._loaded_steps(sequence_id))

    def is_stateful(self) -> bool:
        return any(part.is_stateful for part in self.parts())

    def parts(self) -> list[Model]:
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
                reason = step.find().unready_reason
            except ServingError as error:
                reason = error.message
            if reason:
                return f"its step '{step.model}' is not ready: {reason}"
        return ""

    def _loaded_steps(self, sequence_id: int | str = 0) -> Iterator[tuple[Step, Model]]:
        for step in self._steps:
            with suppress(ServingError):
                yield step, step.find(sequence_id)


class _Run:
    """One request through an ensemble that has no decoupled step, so each step runs once."""

    __slots__ = ("_ended_at", "_job", "_parameters", "_plan", "_running", "_share", "_values")

    def __init__(self, job: Job, plan: Plan, share: Share) -> None:
        self._share = share
        self._ended_at: dict[Step, int] = {}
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
                    fail_with_steps(job, error)
                    return
                self._running += 1
        if self._running:
            self._share.apply()
        else:
            now = monotonic_ns()
            for step, ended in self._ended_at.items():
                step.later_steps_ns = now - ended
            outputs = {name: t for name in job.wanted if (t := values.get(name)) is not None}
            job.respond(job.owner.signature.mend_outputs(outputs), self._parameters)

    def _step_ended(self, step: Step, response: InferResponse) -> None:
        job = self._job
        self._running -= 1
        if job.finished_ns:
            return
        for name, target in step.outputs.items():
            self._values[target] = response.outputs.get(name)
        if response.error:
            fail_with_steps(job, step.blame(job, response.error))
        elif job.cancelled:
            job.respond()
        else:
            if response.parameters and step.gives_result:
                self._parameters = {**(self._parameters or {}), **response.parameters}
            self._ended_at[step] = monotonic_ns()
            self._share.charge(response.outputs.values())
            self.start(step.followers)
