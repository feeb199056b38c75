"""Chooses which requests to trace, by settings that hold for the server or for one model."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tritoncore.errors import Code, ServingError, invalid
from tritoncore.messages import InferRequest
from tritoncore.metrics.tracing.files import FileSink
from tritoncore.metrics.tracing.options import Sampling, TraceOptions, parse_options, parse_setting
from tritoncore.metrics.tracing.trace import SpanContext, Trace, new_context, parse_context
from tritoncore.metrics.tracing.writer import Writer
from tritoncore.settings import Settings


@dataclass(slots=True)
class _Scope:
    """The server, or a model that has settings of its own."""

    sampling: Sampling
    overrides: dict[str, Any] = field(default_factory=dict)
    seen: int = 0
    remaining: int = -1
    """What is left of its trace count; -1 for no limit."""
    open: int = 0


class Tracer:
    """For the loop only."""

    def __init__(self, settings: Settings) -> None:
        self._options = options = parse_options(settings.trace_config)
        options.check(options.sampling)
        self._propagates = options.mode == "opentelemetry"
        self._writer = _open_writer(options)
        self._server = _Scope(options.sampling, remaining=options.sampling.trace_count)
        self._models: dict[str, _Scope] = {}
        self._ids = itertools.count(1)
        self.active = self._propagates or bool(options.sampling.trace_level)
        """False while the request path can skip `start` and `headers`."""

    def start(
        self, model_name: str, model_version: str, request: InferRequest, parent: Trace | None
    ) -> Trace | None:
        """A request made for a traced one is always traced, and under the same settings."""
        if parent:
            sampling, above = parent.sampling, parent.context
            on_end = partial(self._write, last=False)
        else:
            scope = self._models.get(model_name, self._server)
            sampling = scope.sampling
            if not sampling.trace_level:
                return None
            above = self._callers_context(request)
            # A caller that is part of a distributed trace has already made the choice.
            if not (above.sampled if above else self._take_sample(scope)):
                return None
            budget = self._budget(scope)
            budget.open += 1
            on_end = partial(self._end_request, budget)
        trace = Trace(next(self._ids), model_name, model_version, request.id, sampling, on_end)
        trace.parent_id = parent.id if parent else 0
        if self._propagates:
            trace.context, trace.parent_context = new_context(above), above
        trace.record_inputs(request.inputs)
        return trace

    def headers(self, request: InferRequest, trace: Trace | None) -> tuple[str, str]:
        """The `traceparent` and `tracestate` for work on a request's behalf, sampled or not."""
        context = (trace and trace.context) or self._callers_context(request)
        return (context.traceparent, context.state) if context else ("", "")

    def get_settings(self, model_name: str = "") -> dict[str, Any]:
        scope = self._models.get(model_name, self._server)
        settings = {
            "trace_level": list(scope.sampling.trace_level or ["OFF"]),
            "trace_rate": str(scope.sampling.trace_rate),
            "trace_count": str(self._budget(scope).remaining),
            "trace_mode": self._options.mode,
        }
        if not self._propagates:
            settings["log_frequency"] = str(scope.sampling.log_frequency)
            settings["trace_file"] = self._options.file
        return settings

    def update_settings(self, changes: Mapping[str, Any], model_name: str = "") -> dict[str, Any]:
        """All or nothing. None clears a setting: a model's to the server's, that to its flag's."""
        values = self._parse_changes(changes)
        scope = self._models.get(model_name, _Scope(Sampling())) if model_name else self._server
        merged = scope.overrides | values
        overrides = {name: value for name, value in merged.items() if value is not None}

        server = self._server.sampling
        by_model = {name: model.overrides for name, model in self._models.items()}
        if model_name:
            by_model[model_name] = overrides
        else:
            server = replace(self._options.sampling, **overrides)
        samplings = {name: replace(server, **own) for name, own in by_model.items() if own}
        for sampling in (server, *samplings.values()):
            self._options.check(sampling)

        scope.overrides = overrides
        self._server.sampling = server
        self._models = {name: self._models.get(name, scope) for name in samplings}
        for name, model in self._models.items():
            model.sampling = samplings[name]
        if "trace_count" in values:
            scope.remaining = scope.sampling.trace_count
        levels = (sampling.trace_level for sampling in (server, *samplings.values()))
        self.active = self._propagates or any(levels)
        return self.get_settings(model_name)

    def close(self) -> None:
        """Writes out what is left, waiting a few seconds at most."""
        writer, self._writer, self.active = self._writer, None, False
        if writer:
            writer.close()

    def _callers_context(self, request: InferRequest) -> SpanContext | None:
        if self._propagates:
            return parse_context(request.trace_parent, request.trace_state)
        return None

    def _parse_changes(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        fixed = {"trace_file": self._options.file, "trace_mode": self._options.mode}
        for name, value in fixed.items():
            if changes.get(name) not in (None, value):
                raise invalid(f"{name} cannot be set over the network; use --trace-config")
        return {
            name: parse_setting(name, value) for name, value in changes.items() if name not in fixed
        }

    def _budget(self, scope: _Scope) -> _Scope:
        """The scope whose trace count this one's traces use up."""
        return scope if "trace_count" in scope.overrides else self._server

    def _take_sample(self, scope: _Scope) -> bool:
        scope.seen += 1
        rate = scope.sampling.trace_rate
        if not rate or scope.seen % rate or not (budget := self._budget(scope)).remaining:
            return False
        budget.remaining -= budget.remaining > 0
        return True

    def _end_request(self, budget: _Scope, trace: Trace) -> None:
        budget.open -= 1
        self._write(trace, last=not budget.remaining and not budget.open)

    def _write(self, trace: Trace, last: bool) -> None:
        if self._writer:
            self._writer.put(trace, last)


def _open_writer(options: TraceOptions) -> Writer | None:
    if options.mode == "triton":
        return Writer(FileSink(options.file)) if options.file else None
    try:
        from tritoncore.metrics.tracing.otlp import OtlpSink
    except ImportError as error:
        raise ServingError(
            f"--trace-config mode=opentelemetry needs OpenTelemetry ({error}): "
            "pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http",
            Code.UNSUPPORTED,
        ) from None
    return Writer(OtlpSink(options.opentelemetry))
