"""One traced request. The loop fills it in; once it has ended, the writer's thread owns it."""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tritoncore.errors import ServingError
from tritoncore.metrics.record import RequestRecord
from tritoncore.metrics.tracing.options import Sampling
from tritoncore.tensors import Tensor, size_in_memory

MAX_TENSOR_BYTES = 64 << 20
_TENSOR_OVERHEAD_BYTES = 256
_TRACEPARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)
# The most that W3C's 32 entries can take, in the characters that they may have.
_TRACESTATE = re.compile(r"[\t -~]{0,16447}")
# Our own generator: a program that embeds the server may seed the shared one.
_random = random.Random()


class SpanContext(NamedTuple):
    """A place in a distributed trace, as the W3C headers give it."""

    trace_id: int
    span_id: int
    sampled: bool = True
    state: str = ""

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.sampled:02x}"


def parse_context(traceparent: str, tracestate: str = "") -> SpanContext | None:
    """A `tracestate` means nothing without a valid `traceparent`."""
    if match := _TRACEPARENT.fullmatch(traceparent.strip()):
        state = tracestate.strip() if _TRACESTATE.fullmatch(tracestate) else ""
        return SpanContext(int(match[1], 16), int(match[2], 16), bool(int(match[3], 16) & 1), state)
    return None


def new_context(parent: SpanContext | None) -> SpanContext:
    trace_id = parent.trace_id if parent else _random.randrange(1, 1 << 128)
    return SpanContext(
        trace_id, _random.randrange(1, 1 << 64), True, parent.state if parent else ""
    )


@dataclass(slots=True, eq=False)
class Trace:
    id: int
    model_name: str
    model_version: str
    request_id: str
    sampling: Sampling
    on_end: Callable[["Trace"], None]
    parent_id: int = 0
    """The trace of the ensemble or model that made this request; 0 for a client's."""
    context: SpanContext | None = None
    """The model's span, under OpenTelemetry."""
    parent_context: SpanContext | None = None

    timestamps: dict[str, int] = field(default_factory=dict)
    tensors: list[tuple[str, str, Tensor]] = field(default_factory=list)
    """Triton's name for the activity, the tensor's name and its values."""
    nbytes: int = 0
    error: ServingError | None = None

    def record_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        self._keep("TENSOR_QUEUE_INPUT", inputs)

    def record_outputs(self, outputs: Mapping[str, Tensor]) -> None:
        self._keep("TENSOR_BACKEND_OUTPUT", outputs)

    def end(self, record: RequestRecord, error: ServingError | None) -> None:
        times = {"REQUEST_START": record.accepted_ns, "QUEUE_START": record.accepted_ns}
        if not record.cache_hit:
            times["COMPUTE_START"] = record.started_ns
            times["COMPUTE_INPUT_END"] = record.compute_start_ns
            times["COMPUTE_OUTPUT_START"] = record.compute_end_ns
            times["COMPUTE_END"] = record.finished_ns
        times["INFER_RESPONSE_COMPLETE"] = times["REQUEST_END"] = record.ended_ns
        self.timestamps = {name: ns for name, ns in times.items() if ns >= record.accepted_ns}
        # A copy, because the original's traceback would keep the request's buffers alive.
        self.error = error and ServingError(error.message, error.code)
        self.on_end(self)

    def _keep(self, activity: str, tensors: Mapping[str, Tensor]) -> None:
        if self.context or "TENSORS" not in self.sampling.trace_level:
            return
        for name, tensor in tensors.items():
            size = size_in_memory(tensor) + _TENSOR_OVERHEAD_BYTES
            if self.nbytes + size <= MAX_TENSOR_BYTES:
                self.nbytes += size
                # The model or the client may write to a host array before the trace is written.
                kept = tensor.copy() if isinstance(tensor, np.ndarray) else tensor
                self.tensors.append((activity, name, kept))
