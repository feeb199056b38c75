"""Traces as OpenTelemetry spans, sent over OTLP/HTTP. Needs the `opentelemetry` extra.

The spans have Triton's names: `InferRequest` holds one named after the model, which holds
`compute` and the spans of its ensemble steps or nested calls.
"""

import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace as api
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from tritoncore.errors import invalid
from tritoncore.metrics.tracing.trace import SpanContext, Trace, new_context

_SCOPE = InstrumentationScope("tritoncore")
_BATCH_SETTINGS = {
    "bsp_max_queue_size": "max_queue_size",
    "bsp_schedule_delay": "schedule_delay_millis",
    "bsp_max_export_batch_size": "max_export_batch_size",
}


class OtlpSink:
    """What `--trace-config` leaves unset comes from OpenTelemetry's own `OTEL_*` variables."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._resource = _resource(settings)
        url = settings.get("url")
        exporter = OTLPSpanExporter(url if not url or "://" in url else f"http://{url}")
        try:
            sizes: dict[str, Any] = {
                theirs: int(settings[ours])
                for ours, theirs in _BATCH_SETTINGS.items()
                if ours in settings
            }
            if "max_queue_size" in sizes:
                sizes.setdefault("max_export_batch_size", min(512, sizes["max_queue_size"]))
            self._processor = BatchSpanProcessor(exporter, **sizes)
        except ValueError as error:
            raise invalid(f"--trace-config has a bad opentelemetry,bsp_* value: {error}") from None

    def write(self, trace: Trace, last: bool) -> None:
        assert trace.context
        offset = time.time_ns() - time.monotonic_ns()
        times = {name: ns + offset for name, ns in trace.timestamps.items()}
        compute = {name: times.pop(name) for name in list(times) if name.startswith("COMPUTE_")}
        if compute:
            self._send("compute", trace, new_context(trace.context), trace.context, compute)
        parent = trace.parent_context
        if not trace.parent_id:
            request = new_context(trace.context)
            self._send("InferRequest", trace, request, parent, times, api.SpanKind.SERVER)
            parent = request
        self._send(trace.model_name, trace, trace.context, parent, times)

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]

    def _send(
        self,
        name: str,
        trace: Trace,
        context: SpanContext,
        parent: SpanContext | None,
        times: Mapping[str, int],
        kind: api.SpanKind = api.SpanKind.INTERNAL,
    ) -> None:
        error = trace.error
        span = ReadableSpan(
            name=name,
            context=_convert(context, remote=False),
            parent=parent and _convert(parent, remote=kind is api.SpanKind.SERVER),
            resource=self._resource,
            attributes={
                "triton.model_name": trace.model_name,
                "triton.model_version": int(trace.model_version),
                "triton.request_id": trace.request_id,
                "triton.trace_id": trace.id,
                "triton.trace_parent_id": trace.parent_id,
            },
            events=[Event(event, timestamp=ns) for event, ns in times.items()],
            kind=kind,
            status=api.Status(api.StatusCode.ERROR, error.message) if error else api.Status(),
            start_time=min(times.values()),
            end_time=max(times.values()),
            instrumentation_scope=_SCOPE,
        )
        self._processor.on_end(span)


def _resource(settings: Mapping[str, str]) -> Resource:
    resource = Resource.create(
        {
            name.removeprefix("resource."): value
            for name, value in settings.items()
            if name.startswith("resource.")
        }
    )
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        return resource.merge(Resource({"service.name": "triton-inference-server"}))
    return resource


def _convert(context: SpanContext, remote: bool) -> api.SpanContext:
    sampled = api.TraceFlags(api.TraceFlags.SAMPLED)
    state = api.TraceState.from_header([context.state])
    return api.SpanContext(context.trace_id, context.span_id, remote, sampled, state)
