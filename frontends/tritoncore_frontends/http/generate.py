"""The generate routes: a flat JSON object in, and one out or a stream of server-sent events."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import orjson

from tritoncore.errors import ServingError, invalid
from tritoncore.messages import InferRequest, InferResponse
from tritoncore.tensors import on_host
from tritoncore_frontends.common.parameters import apply_parameters
from tritoncore_frontends.http.context import Context, is_large_as_json
from tritoncore_frontends.http.decoding import member
from tritoncore_frontends.http.exchange import JSON_TYPE, Exchange, error_body
from tritoncore_frontends.http.json_tensors import flatten, read_tensor, write_values
from tritoncore_frontends.http.json_text import read_object

_EVENT_HEADERS = (
    b"Content-Type: text/event-stream; charset=utf-8\r\n"
    b"Cache-Control: no-cache\r\n"
    # nginx would hold the events back otherwise.
    b"X-Accel-Buffering: no\r\n"
)


def generate(context: Context, exchange: Exchange) -> None:
    exchange.connection.site.spawn(exchange, _answer_once(context, exchange))


def generate_stream(context: Context, exchange: Exchange) -> None:
    exchange.connection.site.spawn(exchange, _answer_with_events(context, exchange))


async def _answer_once(context: Context, exchange: Exchange) -> None:
    """A decoupled model may answer too, as language models do when told not to stream."""
    answers: list[bytes] = []
    async with aclosing(_answers(context, exchange)) as arriving:
        async for answer in arriving:
            answers.append(answer)
            if len(answers) > 1:
                break
    if len(answers) != 1:
        raise invalid(
            f"model '{exchange.target.model_name}' sent {'several' if answers else 'no'} "
            "responses, and generate returns exactly one; use generate_stream"
        )
    context.respond(exchange, JSON_TYPE, [answers[0]])


async def _answer_with_events(context: Context, exchange: Exchange) -> None:
    """The status waits for the first response, so that an early failure gets its own."""
    try:
        async with aclosing(_answers(context, exchange)) as arriving:
            async for answer in arriving:
                if not exchange.started:
                    exchange.begin(_EVENT_HEADERS)
                await exchange.send(b"data: %b\n\n" % answer)
    except ServingError as error:
        if not exchange.started:
            raise
        await exchange.send(b"data: %b\n\n" % error_body(error))
    if not exchange.started:
        exchange.begin(_EVENT_HEADERS)
    exchange.end()


async def _answers(context: Context, exchange: Exchange) -> AsyncGenerator[bytes, None]:
    """Each response's JSON. Asking for the next frees its room; stopping cancels the request."""
    engine = context.engine
    request = await _read_request(context, exchange)
    # The window bounds the queue.
    responses: asyncio.Queue[InferResponse] = asyncio.Queue()
    call = engine.submit(request, responses.put_nowait, window=engine.stream_window)
    del request
    ended = False
    try:
        while not ended:
            response = await responses.get()
            ended = response.final
            if response.error is not None:
                raise response.error
            if is_large_as_json(response):
                yield await context.offload.in_process(encode, response)
            elif response.outputs or not ended:
                yield encode(response)
            if not ended:
                call.mark_read()
    finally:
        if not ended:
            call.cancel()


async def _read_request(context: Context, exchange: Exchange) -> InferRequest:
    try:
        model = await context.model(exchange)
        body = await context.plain_body(exchange)
        request = await context.parse(decode, body, model.metadata()["inputs"])
    except ServingError:
        context.count_refusal(exchange)
        raise
    request.nbytes = len(body)
    context.address(request, exchange)
    exchange.drop_body()
    return request


def decode(text: bytes, max_depth: int, inputs: list[dict[str, Any]]) -> InferRequest:
    """Fields that are named after one of the model's `inputs` are inputs; the rest, parameters."""
    fields = read_object(text, max_depth)
    specs = {spec["name"]: spec for spec in inputs}
    request = InferRequest("", {})
    if "id" in fields and "id" not in specs:
        request.id = member(fields, "id", str, "the request")
        del fields["id"]
    if "parameters" in fields and "parameters" not in specs:
        nested = member(fields, "parameters", dict, "the request")
        del fields["parameters"]
        if twice := nested.keys() & fields.keys():
            raise invalid(f"{min(twice)!r:.80} is given twice, in 'parameters' and beside it")
        fields |= nested
    for name, spec in specs.items():
        if name in fields:
            value = fields.pop(name)
            values = flatten([value])
            shape = _shape(name, spec["shape"], value, len(values))
            request.inputs[name] = read_tensor(name, spec["datatype"], shape, values)
    apply_parameters(request, fields)
    return request


def _shape(name: str, declared: list[int], value: Any, count: int) -> list[int]:
    """That of the value's nesting, or else the declared one with the last free axis stretched."""
    nesting = []
    while type(value) is list:
        nesting.append(len(value))
        value = value[0] if value else None
    if len(nesting) == len(declared) > 1 and math.prod(nesting) == count:
        return nesting

    shape = [abs(size) for size in declared]
    fixed = math.prod(shape)
    free_axes = [axis for axis, size in enumerate(declared) if size == -1]
    if free_axes and fixed:
        shape[free_axes[-1]] = count // fixed
    if math.prod(shape) != count:
        raise invalid(f"input '{name}' has {count} values, which do not fill the shape {declared}")
    return shape


def encode(response: InferResponse) -> bytes:
    """An output of one element is a bare value, and any other a flat array."""
    document: dict[str, Any] = dict(response.parameters or ())
    if response.id:
        document["id"] = response.id
    document["model_name"] = response.model_name
    document["model_version"] = response.model_version
    for name, tensor in response.outputs.items():
        array = on_host(tensor)
        values = write_values(name, array)
        document[name] = orjson.Fragment(values[1:-1] if array.size == 1 else values)
    return orjson.dumps(document)
