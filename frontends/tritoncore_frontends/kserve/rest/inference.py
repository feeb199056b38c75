"""The infer route. Its coroutines wait only for large work, so most requests never get a task."""

from functools import partial

import numpy as np

from tritoncore.api import InferResponse, ServerApi, ServingError
from tritoncore.errors import invalid
from tritoncore_frontends.common.offload import copy_cost
from tritoncore_frontends.common.parameters import brief
from tritoncore_frontends.http.content_coding import decompress_body, respond_compressed
from tritoncore_frontends.http.exchange import Exchange
from tritoncore_frontends.kserve.rest import files
from tritoncore_frontends.kserve.rest.context import Context, model_of
from tritoncore_frontends.kserve.rest.decoding import Decoded, attach_binary, decode, decode_raw
from tritoncore_frontends.kserve.rest.encoding import Forms, encode, encoding_costs, take_placed

_JSON_LENGTH = b"inference-header-content-length"
_BRACE = ord("{")
_ALIGNMENT = 64
_IN_PLACE_FROM = 32 << 10
# The kernel takes a smaller answer at once, whether or not its client reads.
_COUNTED_FROM = 16 << 10


def infer(context: Context, exchange: Exchange) -> None:
    exchange.run(_submit(context, exchange))


async def _submit(context: Context, exchange: Exchange) -> None:
    server, offload = context.server, context.offload
    try:
        if b"content-encoding" in exchange.headers:
            await decompress_body(exchange, offload, context.max_body_size)
        body = exchange.body
        json_size = _json_size(exchange.headers.get(_JSON_LENGTH), len(body))
        if body and body[0] != _BRACE and (file := await _as_file(context, exchange)):
            decoded = file
        elif json_size or _JSON_LENGTH not in exchange.headers:
            decoded = await offload.convert(
                json_size, decode, body[:json_size], context.max_json_depth, context.limits
            )
        else:
            model = await server.require_model(*model_of(exchange))
            batched = model.config.max_batch_size > 0
            decoded = await offload.run(
                copy_cost(len(body)), decode_raw, body, model.metadata(), batched
            )
            json_size = len(body)
        request, forms, binary_inputs, cost = decoded
        if binary_inputs or json_size < len(body):
            await offload.run(cost, attach_binary, request, binary_inputs, body[json_size:])
        context.address(request, exchange)
        exchange.drop_body()
        if delivery := forms.delivery:
            await offload.run(delivery.bind(server, request), delivery.read_inputs, request)
    except ServingError:
        context.count_refusal(exchange)
        raise
    call = server.submit(request, partial(_deliver, context, exchange, forms))
    exchange.on_disconnect = call.cancel


async def _as_file(context: Context, exchange: Exchange) -> Decoded | None:
    body, kind = exchange.body, exchange.headers.get(b"content-type", b"")
    if _JSON_LENGTH in exchange.headers or not files.is_file(kind, body):
        return None
    target = files.input_for_file(await context.server.require_model(*model_of(exchange)), kind)
    if target is None:
        return None
    return await context.offload.run(len(body), files.decode_file, body, kind, *target)


def _deliver(context: Context, exchange: Exchange, forms: Forms, response: InferResponse) -> None:
    if response.error is not None:
        exchange.refuse(response.error)
    elif exchange.is_open:
        exchange.run(_answer(context, exchange, forms, response))


async def _answer(
    context: Context, exchange: Exchange, forms: Forms, response: InferResponse
) -> None:
    offload, placed = context.offload, {}
    if delivery := forms.delivery:
        cost = delivery.prepare(context.server, response)
        placed = take_placed(response, await offload.run(cost, delivery.apply, response))
    json_cost, raw_cost, size = encoding_costs(response, forms)
    if size > _COUNTED_FROM:
        context.hold_answer(exchange, size)
    run = offload.convert if json_cost > raw_cost else offload.run
    headers, parts = await run(
        json_cost + raw_cost, encode, response, forms.binary, forms.all_binary, placed
    )
    if size > _COUNTED_FROM:
        context.hold_answer(exchange, sum(map(len, parts)))
    await respond_compressed(exchange, offload, headers, parts)


def _json_size(header: bytes | None, body_size: int) -> int:
    if header is None:
        return body_size
    digits = header.strip()
    if not digits.isdigit() or len(digits) > 19 or (size := int(digits)) > body_size:
        raise invalid(
            f"Inference-Header-Content-Length must be a whole number up to the body's {body_size} "
            f"bytes, not {brief(digits.decode('latin-1'))}"
        )
    return size


def allocate_body(server: ServerApi, exchange: Exchange, size: int) -> memoryview:
    """Placed so that the tensor behind the JSON needs no copy to be aligned, or to be used."""
    json_length = exchange.headers.get(_JSON_LENGTH, b"").strip()
    has_tensors = json_length.isdigit() and len(json_length) < 20
    padding = -int(json_length) % _ALIGNMENT if has_tensors else 0
    if has_tensors and size > _IN_PLACE_FROM and b"content-encoding" not in exchange.headers:
        return server.request_memory(*model_of(exchange), padding + size)[padding:]
    return np.empty(padding + size, np.uint8).data[padding:]
