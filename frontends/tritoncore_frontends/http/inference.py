"""The infer route. An ordinary request runs from `infer` to `_Reply.deliver` without a task.

What would hold up the loop takes the same steps in a task, with the slow ones sent elsewhere.
"""

from contextlib import suppress
from typing import Any

from tritoncore.api import Span
from tritoncore.errors import ServingError
from tritoncore.messages import InferRequest, InferResponse
from tritoncore.tensors import on_host, to_raw
from tritoncore_frontends.common.classification import class_count
from tritoncore_frontends.common.delivery import place_of
from tritoncore_frontends.http.context import (
    LARGE_COPY_BYTES,
    LARGE_JSON_BYTES,
    LARGE_JSON_VALUES,
    Context,
    json_weight,
)
from tritoncore_frontends.http.decoding import (
    Decoded,
    Layout,
    attach_binary,
    decode_json,
    decode_raw,
    json_length_of,
)
from tritoncore_frontends.http.encoding import (
    OutputForm,
    binary_opening,
    encode,
    json_entry,
    place_outputs,
)
from tritoncore_frontends.http.exchange import Exchange
from tritoncore_frontends.http.routine import Routine, is_routine
from tritoncore_frontends.http.upload import JSON_LENGTH

# So few numbers are quick to encode in any form, even in as many outputs as a request may list.
_FEW_VALUES = 64
# A larger request seldom arrives in one read.
_ROUTINE_BYTES = 32 << 10


def infer(context: Context, exchange: Exchange) -> None:
    body, headers = exchange.body, exchange.headers
    size = len(body)
    try:
        json_size = 0
        if b"content-encoding" not in headers:
            json_size = json_length_of(headers.get(JSON_LENGTH), size)
        if not 0 < json_size <= LARGE_JSON_BYTES:
            exchange.connection.site.spawn(exchange, _infer_slowly(context, exchange, None))
            return
        text = bytes(body[:json_size])
        request, layout = decoded = decode_json(
            text, context.max_json_depth, context.limits, context.layouts
        )
        may_be_slow = size > LARGE_JSON_BYTES or layout.shared_inputs
        if may_be_slow and _is_slow_to_fill(context, layout, size):
            exchange.connection.site.spawn(exchange, _infer_slowly(context, exchange, decoded))
            return
        request.nbytes = size
        attach_binary(request, layout, body[json_size:])
        for name, datatype, shape, parameters in layout.shared_inputs:
            span = _input_span(context, name, parameters)
            request.inputs[name] = span.read(name, datatype, shape)
            request.nbytes += span.byte_size
        reply = _Reply(context, exchange, request, layout)
    except ServingError:
        context.count_refusal(exchange)
        raise
    if exchange.repeated_head and size <= _ROUTINE_BYTES and is_routine(request, layout):
        exchange.connection.routine = Routine(exchange, text, layout, reply.deliver)
    exchange.on_disconnect = context.engine.submit(request, reply.deliver).cancel


async def _infer_slowly(context: Context, exchange: Exchange, decoded: Decoded | None) -> None:
    """For a request that is compressed, raw or large. Its JSON may have been decoded already."""
    try:
        body = memoryview(await context.plain_body(exchange))
        json_size = json_length_of(exchange.headers.get(JSON_LENGTH), len(body))
        if json_size == 0 and JSON_LENGTH in exchange.headers:
            model = await context.model(exchange)
            batched = model.config.max_batch_size > 0
            request, layout = decode_raw(body, model.metadata()["inputs"], batched)
        else:
            text = body[:json_size]
            request, layout = decoded or await context.parse(decode_json, text, context.limits, {})
            await context.offload.in_thread(attach_binary, request, layout, body[json_size:])
        request.nbytes = len(body)
        for name, datatype, shape, parameters in layout.shared_inputs:
            span = _input_span(context, name, parameters)
            exchange.hold(span.byte_size)
            request.nbytes += span.byte_size
            request.inputs[name] = await context.offload.in_thread(span.read, name, datatype, shape)
        reply = _Reply(context, exchange, request, layout)
    except ServingError:
        context.count_refusal(exchange)
        raise
    exchange.on_disconnect = context.engine.submit(request, reply.deliver).cancel


def _is_slow_to_fill(context: Context, layout: Layout, body_size: int) -> bool:
    """Strings are unpacked one at a time, and tensors that are not aligned are copied."""
    if body_size > LARGE_JSON_BYTES:
        if body_size > LARGE_COPY_BYTES:
            return True
        if any(each.datatype == "BYTES" for each in layout.binary_inputs):
            return True
    for name, datatype, _, parameters in layout.shared_inputs:
        span = _input_span(context, name, parameters)
        limit = LARGE_JSON_BYTES if datatype == "BYTES" else LARGE_COPY_BYTES
        if span.on_device or span.byte_size > limit:
            return True
    return False


def _input_span(context: Context, name: str, parameters: dict[str, Any]) -> Span:
    place = place_of(name, parameters)
    assert place is not None
    return context.shared_memory.span(name, *place)


class _Reply:
    """Knows how the client wants its outputs, and waits for them."""

    __slots__ = (
        "_context",
        "_exchange",
        "_forms",
        "_is_plain",
        "_layout",
        "_unlabelled",
        "_uses_gpu",
    )

    def __init__(
        self, context: Context, exchange: Exchange, request: InferRequest, layout: Layout
    ) -> None:
        """Also readies the request, which from here on holds the body."""
        self._context = context
        self._exchange = exchange
        self._layout = layout
        self._forms = layout.forms
        self._unlabelled = self._uses_gpu = False
        self._is_plain = layout.wants_binary and not (
            request.id or b"accept-encoding" in exchange.headers
        )
        context.address(request, exchange)
        if layout.special_outputs:
            self._add_special_forms(request)
        exchange.drop_body()

    def _add_special_forms(self, request: InferRequest) -> None:
        self._forms = dict(self._forms)
        for name, parameters in self._layout.special_outputs.items():
            classes = class_count(name, parameters)
            place = place_of(name, parameters)
            span = place and self._context.shared_memory.span(name, *place)
            self._forms[name] = OutputForm(self._forms[name].binary, span, classes)
            self._unlabelled |= classes > 0
            self._uses_gpu |= span is not None and span.on_device
        request.device_outputs = self._uses_gpu
        if self._unlabelled:
            # Now, since the model may be unloading by the time it answers. If it is not there,
            # the engine either refuses the request or loads the model for it.
            with suppress(ServingError):
                self._find_labels(request.model_name, request.model_version)

    def deliver(self, response: InferResponse) -> None:
        exchange = self._exchange
        if exchange.connection.current is not exchange:
            return
        try:
            if response.error is not None:
                exchange.refuse(response.error)
                return
            if self._is_plain and exchange.keep_alive and not response.parameters:
                form: list[Any] = [response.model_name, response.model_version]
                outputs: dict[str, Any] = response.outputs
                for name, array in outputs.items():
                    form += name, array.dtype, array.shape
                opening = binary_opening(*form)
                if opening is not None and opening[1] <= LARGE_COPY_BYTES:
                    exchange.respond_with([opening[0], *map(to_raw, outputs.values())], opening[1])
                    return
            self._deliver_in_any_form(response)
        except Exception as error:
            exchange.refuse(error)

    def _deliver_in_any_form(self, response: InferResponse) -> None:
        exchange, layout = self._exchange, self._layout
        if self._unlabelled:
            self._find_labels(response.model_name, response.model_version)
        outputs: dict[str, Any] = response.outputs
        for array in outputs.values():
            if self._uses_gpu or array.size > _FEW_VALUES or array.dtype.hasobject:
                if self._is_slow_to_encode(outputs):
                    exchange.connection.site.spawn(exchange, self._deliver_slowly(response))
                    return
                break
        placed = place_outputs(response, self._forms) if layout.special_outputs else None
        headers, parts = encode(response, self._forms, layout.default_form, placed)
        self._context.respond(exchange, headers, parts)

    async def _deliver_slowly(self, response: InferResponse) -> None:
        offload, forms, default = self._context.offload, self._forms, self._layout.default_form
        ready = await offload.in_thread(place_outputs, response, forms)
        as_json = {
            name: on_host(array)
            for name, array in response.outputs.items()
            if name not in ready and not forms.get(name, default).binary
        }
        if sum(map(json_weight, as_json.values())) > LARGE_JSON_VALUES:
            for name, array in as_json.items():
                ready[name] = await offload.in_process(json_entry, name, array)
        headers, parts = await offload.in_thread(encode, response, forms, default, ready)
        self._context.respond(self._exchange, headers, parts)

    def _is_slow_to_encode(self, outputs: dict[str, Any]) -> bool:
        if self._uses_gpu:
            return True
        values = 0
        for name, array in outputs.items():
            form = self._forms.get(name, self._layout.default_form)
            if array.dtype.hasobject:
                values += json_weight(array)
            elif form.classes or not (form.binary or form.span):
                values += array.size
            elif array.nbytes > LARGE_COPY_BYTES and (form.span or not array.flags.c_contiguous):
                return True
        return values > LARGE_JSON_VALUES

    def _find_labels(self, model_name: str, model_version: str) -> None:
        model = self._context.engine.model(model_name, model_version)
        for name, form in self._forms.items():
            if form.classes:
                form.labels = model.labels.get(name, ())
                form.batched = model.config.max_batch_size > 0
        self._unlabelled = False
