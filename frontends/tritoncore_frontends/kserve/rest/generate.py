"""The generate routes: a flat JSON object in, and one out or a stream of server-sent events."""

import json
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from tritoncore.api import InferRequest, InferResponse, ServingError
from tritoncore.errors import invalid
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.common.parameters import (
    apply_parameters,
    brief,
    check_parameter_count,
    scalar,
)
from tritoncore_frontends.http.content_coding import respond_compressed
from tritoncore_frontends.http.exchange import JSON_TYPE, Exchange, error_body, status_of
from tritoncore_frontends.kserve.rest.context import Context, model_of
from tritoncore_frontends.kserve.rest.json_tensors import (
    flatten,
    json_cost,
    read_tensor,
    write_values,
)
from tritoncore_frontends.kserve.rest.json_text import read_as

# The model sees these too. To a language model's client, "timeout" does not mean microseconds.
_SCHEDULING = ("sequence_id", "sequence_start", "sequence_end", "priority")
_EVENT_HEADERS = (
    b"Content-Type: text/event-stream; charset=utf-8\r\n"
    b"Cache-Control: no-cache\r\n"
    # nginx would hold the events back otherwise.
    b"X-Accel-Buffering: no\r\n"
)


def generate(context: Context, exchange: Exchange) -> None:
    exchange.run(_answer_once(context, exchange))


def generate_stream(context: Context, exchange: Exchange) -> None:
    exchange.run(_answer_with_events(context, exchange))


async def _answer_once(context: Context, exchange: Exchange) -> None:
    """A decoupled model may answer too, as language models do when told not to stream."""
    async with aclosing(await _submit(context, exchange)) as responses:
        first, second = await anext(responses, None), await anext(responses, None)
    if first is None or second is not None:
        raise invalid(
            f"model '{model_of(exchange)[0]}' sent {'several' if first else 'no'} "
            "responses, and generate returns exactly one; use generate_stream"
        )
    context.hold_answer(exchange, sum(tensor.nbytes for tensor in first.outputs.values()))
    document = await _to_json(context, first)
    context.hold_answer(exchange, len(document))
    await respond_compressed(exchange, context.offload, JSON_TYPE, [document])


async def _answer_with_events(context: Context, exchange: Exchange) -> None:
    """The status waits for the first response, so that an early failure gets its own."""

    async def send(status: int, document: bytes) -> None:
        if not exchange.started:
            exchange.begin(status, _EVENT_HEADERS)
        await exchange.send(document and b"data: %b\n\n" % document)

    async with aclosing(await _submit(context, exchange)) as responses:
        try:
            async for response in responses:
                await send(200, await _to_json(context, response))
        except ServingError as error:
            await send(status_of(error), error_body(error))
    await send(200, b"")
    exchange.end()


async def _submit(context: Context, exchange: Exchange) -> AsyncGenerator[InferResponse, None]:
    try:
        model = await context.server.require_model(*model_of(exchange))
        request = await context.parse(decode, exchange, model.metadata()["inputs"])
    except ServingError:
        context.count_refusal(exchange)
        raise
    context.address(request, exchange)
    exchange.drop_body()
    return context.server.stream(request)


async def _to_json(context: Context, response: InferResponse) -> bytes:
    cost = sum(map(json_cost, response.outputs.values()))  # type: ignore[arg-type]
    return await context.offload.convert(cost, encode, response)


def decode(body: Buffer, max_depth: int, inputs: list[dict[str, Any]]) -> InferRequest:
    """Fields that are named after one of the model's `inputs` are inputs; the rest, parameters."""
    fields = read_as(dict[str, Any], body, max_depth, _without_conflicts)
    specs = {spec["name"]: spec for spec in inputs}
    request = InferRequest("", {})
    if "parameters" not in specs and (nested := fields.pop("parameters", None)) is not None:
        if type(nested) is not dict:
            raise invalid(f"'parameters' must be an object, not {brief(nested)}")
        fields = _without_conflicts([*fields.items(), *nested.items()])
    check_parameter_count(fields.keys() - specs)
    for name, value in fields.items():
        if value is None:
            continue
        if spec := specs.get(name):
            values = flatten([value])
            shape = _shape(name, spec["shape"], value, len(values))
            request.inputs[name] = read_tensor(name, spec["datatype"], shape, values)
            continue
        if type(value) in (list, dict):
            value = json.dumps(value, ensure_ascii=False)
        request.parameters[name] = scalar(name, value)
        if name == "id":
            request.id = value if type(value) is str else json.dumps(value)
        elif name in _SCHEDULING:
            with suppress(ServingError):
                apply_parameters(request, {name: value})
    return request


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if (first := fields.setdefault(name, value)) is not value and first != value:
            raise invalid(f"{name!r:.80} is given twice, with different values")
    return fields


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
    outputs: dict[str, Any] = response.outputs
    for name, array in outputs.items():
        values = write_values(name, array)
        document[name] = msgspec.Raw(values[1:-1] if array.size == 1 else values)
    return msgspec.json.encode(document)
