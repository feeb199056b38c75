"""The infer route. An ordinary request runs from `infer` to `_Reply.deliver` without a task.

What would hold up the loop takes the same steps in a task, with the slow ones sent elsewhere.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from tritoncore.errors import ServingError
from tritoncore.messages import InferResponse
from tritoncore_frontends.classification import class_count
from tritoncore_frontends.http.context import (
    LARGE_COPY_BYTES,
    LARGE_JSON_BYTES,
    LARGE_JSON_VALUES,
    Context,
    json_weight,
)
from tritoncore_frontends.http.decoding import (
    Decoded,
    attach_binary,
    decode_json,
    decode_raw,
    json_length_of,
)
from tritoncore_frontends.http.encoding import (
    AS_BINARY,
    AS_JSON,
    OutputForm,
    arrange,
    content_headers,
    render,
)
from tritoncore_frontends.http.exchange import Buffer, Exchange
from tritoncore_frontends.http.upload import JSON_LENGTH
from tritoncore_frontends.parameters import switch
from tritoncore_frontends.shared_memory import Span

_PLAIN_PARAMETERS = frozenset({"binary_data"})


def infer(context: Context, exchange: Exchange) -> None:
    body, headers = exchange.body, exchange.headers
    try:
        decoded = None
        if b"content-encoding" not in headers:
            json_size = _json_size(exchange)
            if 0 < json_size <= LARGE_JSON_BYTES:
                decoded = context.layouts.decode(bytes(body[:json_size]))
        if decoded is None or _is_slow_to_fill(context, decoded, len(body)):
            exchange.connection.site.spawn(exchange, _infer_slowly(context, exchange, decoded))
            return
        decoded.request.nbytes = len(body)
        attach_binary(decoded, body[json_size:])
        for name, datatype, shape, parameters in decoded.shared_inputs:
            span = _input_span(context, name, parameters)
            tensor = context.shared_memory.read(decoded.request, span, name, datatype, shape)
            decoded.request.inputs[name] = tensor
        reply = _Reply(context, exchange, decoded)
    except ServingError:
        context.count_refusal(exchange)
        raise
    reply.submit(decoded)


async def _infer_slowly(context: Context, exchange: Exchange, decoded: Decoded | None) -> None:
    """For a request that is compressed, raw or large. Its JSON may have been decoded already."""
    try:
        body = memoryview(await context.plain_body(exchange))
        json_size = _json_size(exchange)
        if json_size == 0 and JSON_LENGTH in exchange.headers:
            model = await context.model(exchange)
            decoded = decode_raw(body, model.metadata()["inputs"], model.config.max_batch_size > 0)
        else:
            decoded = decoded or await context.parse(decode_json, body[:json_size], context.limits)
            await context.offload.in_thread(attach_binary, decoded, body[json_size:])
        request = decoded.request
        request.nbytes = len(body)
        for name, datatype, shape, parameters in decoded.shared_inputs:
            span = _input_span(context, name, parameters)
            exchange.hold(span.byte_size)
            request.nbytes += span.byte_size
            request.inputs[name] = await context.offload.in_thread(span.read, name, datatype, shape)
        reply = _Reply(context, exchange, decoded)
    except ServingError:
        context.count_refusal(exchange)
        raise
    reply.submit(decoded)


def _json_size(exchange: Exchange) -> int:
    header = exchange.headers.get(JSON_LENGTH)
    return len(exchange.body) if header is None else json_length_of(header, len(exchange.body))


def _is_slow_to_fill(context: Context, decoded: Decoded, body_size: int) -> bool:
    """Strings are unpacked one at a time, and tensors that are not aligned are copied."""
    if body_size > LARGE_JSON_BYTES:
        if body_size > LARGE_COPY_BYTES:
            return True
        if any(datatype == "BYTES" for _, datatype, _, _ in decoded.binary_inputs):
            return True
    total = 0
    for name, datatype, _, parameters in decoded.shared_inputs:
        span = _input_span(context, name, parameters)
        total += span.byte_size
        limit = LARGE_JSON_BYTES if datatype == "BYTES" else LARGE_COPY_BYTES
        if span.on_device or total > limit:
            return True
    return False


def _input_span(context: Context, name: str, parameters: dict[str, Any]) -> Span:
    span = context.shared_memory.span(name, parameters)
    assert span is not None
    return span


class _Reply:
    """Knows how the client wants its outputs, and waits for them."""

    __slots__ = ("_context", "_default", "_exchange", "_forms", "_unlabelled", "_uses_gpu")

    def __init__(self, context: Context, exchange: Exchange, decoded: Decoded) -> None:
        self._context = context
        self._exchange = exchange
        self._default = AS_BINARY if decoded.binary_output else AS_JSON
        self._forms: dict[str, OutputForm] = {}
        self._unlabelled = self._uses_gpu = False
        for name, parameters in decoded.output_parameters.items():
            binary = switch("binary_data", parameters.get("binary_data", decoded.binary_output))
            if _PLAIN_PARAMETERS.issuperset(parameters):
                self._forms[name] = AS_BINARY if binary else AS_JSON
                continue
            classes = class_count(name, parameters)
            span = context.shared_memory.span(name, parameters)
            self._forms[name] = OutputForm(binary, span, classes)
            self._unlabelled |= classes > 0
            self._uses_gpu |= span is not None and span.on_device

    def submit(self, decoded: Decoded) -> None:
        request, exchange = decoded.request, self._exchange
        request.device_outputs = self._uses_gpu
        self._context.address(request, exchange)
        if self._unlabelled:
            # Now, since the model may be unloading by the time it answers. If it is not there,
            # the engine either refuses the request or loads the model for it.
            with suppress(ServingError):
                self._find_labels(request.model_name, request.model_version)
        exchange.drop_body()
        exchange.on_disconnect = self._context.engine.submit(request, self.deliver).cancel

    def deliver(self, response: InferResponse) -> None:
        exchange = self._exchange
        if exchange.connection.current is not exchange:
            return
        try:
            if response.error is not None:
                exchange.refuse(response.error)
                return
            if self._unlabelled:
                self._find_labels(response.model_name, response.model_version)
            if self._is_slow_to_encode(response):
                exchange.connection.site.spawn(exchange, self._deliver_slowly(response))
                return
            document, blobs = arrange(response, self._forms, self._default)
            self._send(render(document), blobs)
        except Exception as error:
            exchange.refuse(error)

    async def _deliver_slowly(self, response: InferResponse) -> None:
        offload = self._context.offload
        document, blobs = await offload.in_thread(arrange, response, self._forms, self._default)
        arrays = [entry["data"] for entry in document["outputs"] if "data" in entry]
        is_large = sum(map(json_weight, arrays)) > LARGE_JSON_VALUES
        text = await offload.in_process(render, document) if is_large else render(document)
        self._send(text, blobs)

    def _send(self, text: bytes, blobs: list[Buffer]) -> None:
        self._context.respond(self._exchange, content_headers(text, blobs), [text, *blobs])

    def _is_slow_to_encode(self, response: InferResponse) -> bool:
        if self._uses_gpu:
            return True
        values = 0
        for name, array in response.outputs.items():
            assert isinstance(array, np.ndarray)
            form = self._forms.get(name, self._default)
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
