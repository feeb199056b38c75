"""One loaded copy of one version of a model: the door that its requests come through."""

import logging
from collections.abc import Callable, Mapping, Sequence
from time import monotonic_ns
from typing import Any

from tritoncore.backend.hooks import Allocator, BatchMeasure, BatchRule
from tritoncore.backend.layout import BatchLayout
from tritoncore.backend.request import Request
from tritoncore.config.options import ModelOptions, is_tuned
from tritoncore.config.schema import ModelConfig
from tritoncore.errors import Code, ServingError, as_serving_error
from tritoncore.messages import InferRequest, InferResponse, OnResponse, Window
from tritoncore.metrics import FailureReason
from tritoncore.policies.batcher import Batching, DynamicBatcher
from tritoncore.policies.policy import NEVER, Drop, Policy
from tritoncore.policies.sequences import SequenceBatcher
from tritoncore.policies.tuner import Tuner
from tritoncore.scheduling.budget import REQUEST_OVERHEAD, held_size
from tritoncore.scheduling.deadlocks import refuse_deadlock
from tritoncore.scheduling.dispatcher import Dispatcher
from tritoncore.scheduling.ensembles.scheduler import Ensemble
from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.ledger import Ledger
from tritoncore.scheduling.lookup import Model
from tritoncore.scheduling.nesting import Nesting, is_ensemble_step, join_parents
from tritoncore.scheduling.ordering import ResponseOrder, is_fixed_on_arrival
from tritoncore.scheduling.padding import Padding
from tritoncore.scheduling.runtime import Runtime
from tritoncore.scheduling.sequence_inputs import SequenceInputs
from tritoncore.scheduling.signature import Signature
from tritoncore.scheduling.splitting import run_in_parts
from tritoncore.tensors import Array

logger = logging.getLogger(__name__)


def guarded(rule: BatchRule, model: str) -> BatchRule:
    """A rule that raises must not stop the queue."""
    reported = False

    def safe_rule(batch: Sequence[Request], request: Request) -> bool:
        nonlocal reported
        try:
            return bool(rule(batch, request))
        except Exception:
            if not reported:
                reported = True
                logger.exception("The batch rule of model '%s' failed", model)
            return False

    return safe_rule


def _apply_measure(measure: BatchMeasure, job: Job) -> None:
    try:
        key, length = measure(job)
        hash(key)
        job.batching_key, job.length = (job.batching_key, key), max(int(length), 1)
    except Exception as error:
        cause = as_serving_error(error)
        message = f"model '{job.owner.name}' could not measure the request: {cause.message}"
        raise ServingError(message, cause.code) from None


class ServedModel:
    """For the loop only. It is its jobs' `JobOwner`."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        version: int,
        config: ModelConfig,
        *,
        labels: Mapping[str, list[str]] | None = None,
        namespace: str = "",
        batch_rule: BatchRule | None = None,
        batch_measure: BatchMeasure | None = None,
        allocator: Allocator | None = None,
        initial_state: Mapping[str, Array] | None = None,
    ) -> None:
        self.runtime = runtime
        self.mailbox = runtime.mailbox
        self.name = name
        self.version = str(version)
        self.config = self._first_config = config
        self.options = ModelOptions.read(config, runtime.settings)
        self.namespace = namespace
        self.decoupled = config.model_transaction_policy.decoupled
        self.is_iterative = config.sequence_batching.iterative_sequence
        self.is_stateful = config.HasField("sequence_batching")
        # An ensemble may have any steps. Any other model learns these from its instances.
        self.uses_gpu = self.reads_device_tensors = config.HasField("ensemble_scheduling")
        self.signature = Signature(name, config, self.options)
        self.pad: Callable[[Sequence[Job]], None] | None = None
        self.tuner: Tuner | None = None
        self._measure = batch_measure if config.HasField("dynamic_batching") else None
        self.layout = BatchLayout(config)
        self._most_rows = max(config.max_batch_size, 1)
        self.allocator = allocator
        self._labels = dict(labels or {})
        self._cached = self._uses_cache()
        self.stats = runtime.metrics.acquire(name, self.version, config, namespace)
        self.stats.idle_sources.append(self._idle_times)
        self._ledger = Ledger(runtime, self.stats)
        self.jobs, self._account = self._ledger.jobs, self._ledger.account
        self.deliver: Callable[[Job, InferResponse], None] = self._ledger.deliver
        self._dispatcher: Dispatcher | None = None
        self.ensemble: Ensemble | None = None
        self._scheduler: Dispatcher | Ensemble
        if config.HasField("ensemble_scheduling"):
            self._scheduler = self.ensemble = Ensemble(runtime, namespace, config, self._account)
            self._ledger.on_end = self.ensemble.backpressure.leave
        else:
            rule = batch_rule and guarded(batch_rule, name)
            self._scheduler = self._dispatcher = self._make_dispatcher(rule, initial_state or {})
        self.withdraw: Callable[[Job], None] = self._scheduler.withdraw
        self.hold_back: Callable[[Job, bool], None] = self._scheduler.hold_back

    def _make_dispatcher(self, rule: BatchRule | None, state: Mapping[str, Array]) -> Dispatcher:
        config, max_unfinished = self.config, self.options.max_unfinished_requests
        order = None
        if (
            config.dynamic_batching.preserve_ordering
            or config.sequence_batching.oldest.preserve_ordering
        ):
            on_arrival = is_fixed_on_arrival(config, max_unfinished)
            order = ResponseOrder(self.deliver, on_arrival, self._account)
            self.deliver = order.offer

        def make_policy(drop: Drop[Job]) -> Policy[Job]:
            if self.is_stateful:
                return SequenceBatcher(config, drop, SequenceInputs(config, state), rule)
            by_shape = order is None or order.on_arrival or bool(self.options.pad)
            return DynamicBatcher(config, drop, self._batching(rule, by_shape))

        retries = self.options.retry_singly and not (self.decoupled or self.is_stateful)
        if self.options.retry_singly and not retries:
            logger.warning(
                "tritoncore.retry_singly has no effect on model '%s': a stream or a sequence "
                "cannot run a request twice",
                self.name,
            )
        dispatcher = Dispatcher(
            self.runtime, self.stats, make_policy, order, max_unfinished, retries
        )
        if order:
            order.on_room = dispatcher.match
        if max_unfinished:
            self._ledger.on_end = dispatcher.note_end
        return dispatcher

    def _batching(self, rule: BatchRule | None, by_shape: bool) -> Batching[Job]:
        options = self.options
        if options.pad:
            self.pad = Padding(self.config, options).apply
        if is_tuned(self.config, options):
            self.tuner = Tuner(int(options.latency_target_ms * 1e6) or NEVER)
        return Batching(
            depth=options.staged_batches,
            rule=rule,
            by_shape=by_shape,
            has_lengths=bool(self.signature.measured_inputs or self._measure),
            is_padded=bool(options.pad),
            tuner=self.tuner,
            counts=self.stats.batching,
        )

    def accept(
        self,
        request: InferRequest,
        on_response: OnResponse,
        window: Window | None = None,
        parents: Sequence[Job] = (),
        waiting_since: int = 0,
    ) -> Job:
        """Validates and schedules a request, or counts its refusal and raises."""
        runtime = self.runtime
        reason: FailureReason = "OTHER"
        try:
            rows, outputs = self._validate(request, window, parents)
            reason = "REJECTED"
            if parents:
                self._check_nested(parents)
                # A step's inputs are its ensemble's to count.
                nbytes = REQUEST_OVERHEAD if is_ensemble_step(parents) else held_size(request)
                self._account.add(nbytes)
            else:
                self._account.admit(nbytes := held_size(request), request.nbytes)
        except ServingError:
            self.stats.record_failure(reason, 0)
            raise
        window = runtime.budget.grant_window(window) if window and self.decoupled else None
        job = Job(self, request, outputs, rows, on_response, window)
        job.nbytes = nbytes
        if waiting_since:
            job.accepted_ns = waiting_since
        if self.signature.varying_inputs:
            job.batching_key = self.signature.batching_key(job.inputs)
            job.length = self.signature.length_of(job.inputs)
        if parents:
            job.nesting = Nesting(parents)
        if parents or runtime.tracer.active:
            self._trace(job, request, parents)
        enqueue = self._enqueue_parts if rows > self._most_rows else self._scheduler.enqueue
        try:
            if self._measure:
                _apply_measure(self._measure, job)
            # An ensemble cannot be known to be stateless, as its steps may change.
            if self._cached and (self._dispatcher or not job.sequence_id):
                runtime.cache.serve(self, job, enqueue)
            else:
                enqueue(job)
        except ServingError as error:
            self._ledger.release(job)
            self.stats.record_failure(reason if error.code is Code.UNAVAILABLE else "OTHER", 0)
            if job.trace:
                job.ended_ns = monotonic_ns()
                job.trace.end(job, error)
            raise
        if job.nesting:
            job.nesting.sibling_sets = join_parents(job)
        self.jobs.add(job)
        self.stats.open += 1
        return job

    def _enqueue_parts(self, job: Job) -> None:
        run_in_parts(job, self._scheduler.enqueue, len(self.instances) + 1)

    def _validate(
        self, request: InferRequest, window: Window | None, parents: Sequence[Job]
    ) -> tuple[int, Sequence[str]]:
        """Returns the rows, and the outputs to give."""
        if self.decoupled and window is None:
            raise ServingError(
                f"model '{self.name}' is decoupled, so it must be called as a stream: "
                f"ModelStreamInfer over gRPC, /v2/models/{self.name}/generate_stream over HTTP, "
                "or exec(decoupled=True) from a Python model",
                Code.UNSUPPORTED,
            )
        signature = self.signature
        rows = signature.check_inputs(request.inputs, bool(parents) and is_ensemble_step(parents))
        wanted, outputs = request.outputs, signature.output_names
        if wanted and wanted != outputs:
            outputs = signature.check_outputs(wanted)
        return rows, outputs

    def _trace(self, job: Job, request: InferRequest, parents: Sequence[Job]) -> None:
        tracer = self.runtime.tracer
        above = parents[0].trace if parents else None
        if above or not parents:
            job.trace = tracer.start(self.name, self.version, request, above)
        job.trace_parent, job.trace_state = tracer.headers(request, job.trace)

    def _check_nested(self, parents: Sequence[Job]) -> None:
        if parents[0].cancelled and all(parent.cancelled for parent in parents):
            raise ServingError("the request that made this call was cancelled", Code.CANCELLED)
        refuse_deadlock(self.name, self.instances, parents, self.runtime.limiter)

    @property
    def instances(self) -> list[InstanceRunner]:
        return self._dispatcher.instances if self._dispatcher else []

    @property
    def unready_reason(self) -> str:
        return self._scheduler.unready_reason()

    @property
    def ready(self) -> bool:
        return not self.unready_reason

    @property
    def is_busy(self) -> bool:
        """Whether it has requests, or sequences that may bring more."""
        return bool(self.jobs or (self._dispatcher and self._dispatcher.policy.has_sequences()))

    @property
    def idle_secs(self) -> float:
        return 0 if self.is_busy else (monotonic_ns() - self._ledger.last_end_ns) / 1e9

    @property
    def labels(self) -> dict[str, list[str]]:
        """By output. An ensemble's outputs inherit those of the steps that make them."""
        return self.ensemble.inherited_labels() | self._labels if self.ensemble else self._labels

    def parts(self) -> tuple[Model, ...]:
        """The copies on which its answers depend: itself, and for an ensemble its steps."""
        return (self, *self.ensemble.parts()) if self.ensemble else (self,)

    def metadata(self) -> dict[str, Any]:
        platform = self.config.platform or self.config.backend
        return {"name": self.name, "platform": platform, **self.signature.describe()}

    def continues(self, sequence_id: int | str) -> bool:
        """Whether the sequence is open here, or for an ensemble at one of its steps."""
        return self._scheduler.continues(sequence_id)

    def add_instance(self, instance: InstanceRunner) -> None:
        assert self._dispatcher
        self.uses_gpu |= instance.uses_gpu
        self.reads_device_tensors |= instance.reads_device_tensors
        self._dispatcher.add_instance(instance)
        self.stats.tuning = self.tuner.summary if self.tuner else None
        self._ledger.last_end_ns = monotonic_ns()  # Loading is not being idle.
        if timeout := self.options.execute_timeout_secs:
            instance.watch(timeout)

    def close(self) -> None:
        """Fails what is still queued, and gives up its cache entries and its metrics."""
        if self._dispatcher:
            self._dispatcher.close()
        self.runtime.cache.forget(self)
        self.stats.idle_sources.remove(self._idle_times)
        self.runtime.metrics.release(self.stats, self._first_config)

    def _uses_cache(self) -> bool:
        if not self.config.response_cache.enable:
            return False
        if not self.runtime.cache.limit:
            problem = "the server has no cache (--cache-config=local,size=BYTES)"
        elif self.decoupled or self.is_stateful:
            problem = "decoupled and stateful models cannot be cached"
        else:
            return True
        logger.warning("response_cache has no effect on model '%s': %s", self.name, problem)
        return False

    def _idle_times(self) -> dict[str, tuple[int, int]]:
        return {instance.name: instance.idle_times() for instance in tuple(self.instances)}
