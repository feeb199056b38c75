"""Which steps of an ensemble a request needs, and how to call one."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError
from tritoncore.messages import InferRequest, OnResponse, Window
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.lookup import Model
from tritoncore.scheduling.parts import CallInParts
from tritoncore.scheduling.runtime import Runtime
from tritoncore.scheduling.waiting import WaitingCall
from tritoncore.tensors import Tensor


@dataclass(eq=False, slots=True)
class Step:
    """`inputs` and `outputs` map the model's tensor names to the ensemble's."""

    runtime: Runtime
    number: int
    model: str
    version: str
    namespace: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    reads: frozenset[str]
    shared: frozenset[str]
    """Those of `reads` that something else reads too."""
    gives_result: bool
    followers: list["Step"] = field(default_factory=list)
    """The steps that read its outputs."""
    later_steps_ns: int = 0
    """How long the latest request took after this step had ended."""

    def find(self, sequence_id: int | str = 0) -> Model:
        """By name each time, so that a reloaded model takes over at once."""
        open_in = self._continuing(sequence_id) if sequence_id else None
        return open_in or self.runtime.models.find(self.model, self.version, self.namespace)

    def _choose(self, job: Job) -> Model:
        sequence_id = job.sequence_id
        if sequence_id and not job.sequence_start and (open_in := self._continuing(sequence_id)):
            return open_in
        return self.runtime.models.choose(self.model, self.version, self.namespace, sequence_id)

    def _continuing(self, sequence_id: int | str) -> Model | None:
        models = self.runtime.models
        # The ensemble may have pinned another version when the sequence began.
        for version in dict.fromkeys([self.version, ""]):
            if model := models.find_sequence(self.model, version, self.namespace, sequence_id):
                return model
        return None

    def call(
        self,
        job: Job,
        values: Mapping[str, Tensor | None],
        on_response: OnResponse,
        window: Window | None,
    ) -> Job | WaitingCall | None:
        """A value is None where an optional input, or a step's output, was left out.

        A call that is made in parts has no one job.
        """
        inputs: dict[str, Tensor] = {}
        for name, source in self.inputs.items():
            tensor = values[source]
            if tensor is None:
                continue
            if source in self.shared and isinstance(tensor, np.ndarray):
                tensor = tensor.view()
                tensor.flags.writeable = False
            inputs[name] = tensor
        request = InferRequest(
            self.model,
            inputs,
            self.version,
            job.id,
            tuple(self.outputs),
            job.parameters,
            job.priority,
            job.timeout_us,
            job.sequence_id,
            job.sequence_start,
            job.sequence_end,
            trace_parent=job.trace_parent,
            trace_state=job.trace_state,
            deadline_ns=job.deadline_ns,
        )
        try:
            try:
                model = self._choose(job)
            except ServingError:

                def proceed(since: int) -> Job | None:
                    return self._submit(self._choose(job), job, window, request, on_response, since)

                waiting, models = self.runtime.waiting, self.runtime.models
                if call := waiting.wait(models, request, proceed, on_response, (job,)):
                    return call
                raise
            return self._submit(model, job, window, request, on_response)
        except ServingError as error:
            raise self.blame(job, error) from None

    def _submit(
        self,
        model: Model,
        job: Job,
        window: Window | None,
        request: InferRequest,
        on_response: OnResponse,
        waiting_since: int = 0,
    ) -> Job | None:
        if model.uses_gpu:
            request.device_outputs = self._is_read_on_gpu(job)
        rows = model.signature.excess_rows(request.inputs)
        if rows and not (model.decoupled or any(part.is_stateful for part in model.parts())):
            submit = partial(self._submit, model, job, window)
            CallInParts(model.signature, request, rows, submit, on_response).start()
            return None
        try:
            step = model.accept(request, on_response, window, (job,), waiting_since)
        except ServingError as error:
            sources = ", ".join(
                f"'{name}' from '{source}'" + (" (absent)" if name not in request.inputs else "")
                for name, source in self.inputs.items()
            )
            raise ServingError(f"{error.message}; the step takes {sources}", error.code) from None
        step.later_steps_ns = self.later_steps_ns + job.later_steps_ns
        return step

    def _is_read_on_gpu(self, job: Job) -> bool:
        """If not, the step downloads a batch's outputs at once, which is far quicker."""
        if self.gives_result:
            return job.device_outputs
        with suppress(ServingError):
            return any(step.find().reads_device_tensors for step in self.followers)
        return False

    def blame(self, job: Job, error: ServingError) -> ServingError:
        where = f"in ensemble '{job.owner.name}', step {self.number} (model '{self.model}')"
        return ServingError(f"{where}: {error.message}", error.code)


class Plan:
    """The steps that lead to some of an ensemble's outputs.

    A step that makes nothing which is ever read, such as an audit log, is there for its effects.
    Every plan has it.
    """

    def __init__(
        self, runtime: Runtime, namespace: str, config: ModelConfig, wanted: Collection[str]
    ) -> None:
        configured = list(config.ensemble_scheduling.step)
        needed = set(wanted)
        read = {each.name for each in config.output}
        read.update(name for step in configured for name in step.input_map.values())
        for step in configured:
            if read.isdisjoint(step.output_map.values()):
                needed.update(step.output_map.values())
        chosen: set[int] = set()
        while more := [
            index
            for index, step in enumerate(configured)
            if index not in chosen and not needed.isdisjoint(step.output_map.values())
        ]:
            chosen.update(more)
            needed.update(name for index in more for name in configured[index].input_map.values())

        uses = [*wanted, *(name for i in chosen for name in configured[i].input_map.values())]
        self.inputs = [each.name for each in config.input]
        self.steps: list[Step] = []
        for index in sorted(chosen):
            step = configured[index]
            reads = frozenset(step.input_map.values())
            outputs = {name: target for name, target in step.output_map.items() if target in needed}
            self.steps.append(
                Step(
                    runtime=runtime,
                    number=index + 1,
                    model=step.model_name,
                    version=str(step.model_version) if step.model_version >= 0 else "",
                    namespace=step.model_namespace or namespace,
                    inputs=dict(step.input_map),
                    outputs=outputs,
                    reads=reads,
                    shared=frozenset(name for name in reads if uses.count(name) > 1),
                    gives_result=not set(wanted).isdisjoint(outputs.values()),
                )
            )
        self.first = [step for step in self.steps if step.reads.issubset(self.inputs)]
        for each in self.steps:
            made = each.outputs.values()
            each.followers = [other for other in self.steps if not other.reads.isdisjoint(made)]
