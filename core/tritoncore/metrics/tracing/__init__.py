"""Traces of sampled requests, written to a file in Triton's format or sent by OpenTelemetry."""

from tritoncore.metrics.tracing.trace import Trace
from tritoncore.metrics.tracing.tracer import Tracer

__all__ = ["Trace", "Tracer"]
