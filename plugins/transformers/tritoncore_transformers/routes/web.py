"""What the routes share: reading a body, sending an answer or events, and the shape of errors."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeAlias, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tritoncore.api import Code, InferRequest, ServerApi, ServingError, Tensor
from tritoncore_transformers.values import convert, invalid

logger = logging.getLogger("tritoncore.http")

Body = TypeVar("Body", bound=msgspec.Struct)
Handler: TypeAlias = Callable[["Visit"], Awaitable[object]]
"""Returns a `Response`, a generator of events, or a document to send as JSON."""

MAX_JSON_BYTES = 16 << 20
_MAX_WARNINGS = 256
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # nginx would hold the events back otherwise.
    (b"x-accel-buffering", b"no"),
]
_OPENAI_CODES = {
    404: ("Request for unknown model", "model_not_found"),
    400: ("This model's maximum context length", "context_length_exceeded"),
}
_TEI_KINDS = {400: (422, "Validation"), 500: (424, "Backend"), 503: (429, "Overloaded")}
_warned: set[tuple[str, str]] = set()


class Visit:
    """One request to a route."""

    def __init__(self, server: ServerApi, request: Request) -> None:
        self.server = server
        self.request = request

    async def read(self, kind: type[Body]) -> Body:
        raw = await self.request.body()
        if len(raw) > MAX_JSON_BYTES:
            raise ServingError(f"this route takes {MAX_JSON_BYTES} bytes at most", Code.TOO_LARGE)
        if self.request.headers.get("content-encoding", "identity") != "identity":
            raise invalid("this route takes no Content-Encoding; send the body uncompressed")
        try:
            fields = msgspec.json.decode(raw.decode(json.detect_encoding(raw)), type=dict[str, Any])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise invalid(f"the request is not a JSON object: {error!s:.300}") from None
        return self.checked(fields, kind)

    def checked(self, fields: dict[str, Any], kind: type[Body]) -> Body:
        """Clients send fields from many servers' APIs, so an unknown one is only logged, once."""
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in fields.keys() - kind.__struct_encode_fields__:
            path = self.request.scope["path"]
            if (path, name[:80]) not in _warned and len(_warned) < _MAX_WARNINGS:
                _warned.add((path, name[:80]))
                logger.warning("The field %r has no effect on %s", name[:80], path)
        return convert(fields, kind, "the request has the wrong form")

    def asking(self, model: str, inputs: dict[str, Tensor], **parameters: Any) -> InferRequest:
        headers = self.request.headers
        texts: list[Any] = [array for array in inputs.values() if array.dtype.hasobject]
        return InferRequest(
            model,
            inputs,
            parameters={name: value for name, value in parameters.items() if value is not None},
            nbytes=sum(len(item) for array in texts for item in array.flat),
            trace_parent=headers.get("traceparent", ""),
            trace_state=headers.get("tracestate", ""),
        )

    async def infer(self, request: InferRequest) -> dict[str, Any]:
        async with aclosing(self.server.stream(request)) as responses:
            async for response in responses:
                return response.outputs
        raise ServingError(f"model '{request.model_name}' gave no outputs")


async def serve(server: ServerApi, handler: Handler, scope: Any, receive: Any, send: Any) -> None:
    """An ASGI app, once it has its first two arguments. A client's leaving cancels its handler."""
    request = Request(scope, receive)
    await request.body()
    answering = asyncio.create_task(_answer(Visit(server, request), handler, send))
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if answering.done():
            answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


async def _answer(visit: Visit, handler: Handler, send: Any) -> None:
    result = await handler(visit)
    if isinstance(result, AsyncGenerator):
        async with aclosing(result):
            await _send_events(result, send)
        return
    if not isinstance(result, Response):
        result = Response(msgspec.json.encode(result), media_type="application/json")
    await result(visit.request.scope, visit.request.receive, send)


async def _send_events(events: AsyncGenerator[object, None], send: Any) -> None:
    async def emit(data: bytes, more: bool = True) -> None:
        await send(
            {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more}
        )

    # The status waits for the first event, so that an early failure gets its own.
    first = await anext(events)
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    await emit(msgspec.json.encode(first))
    try:
        async for event in events:
            await emit(msgspec.json.encode(event))
    except ServingError as error:
        status = 400 if error.code is Code.INVALID_ARGUMENT else 500
        await emit(json.dumps(openai_error(status, error.message)[1]).encode())
    await emit(b"[DONE]", more=False)


def openai_error(status: int, message: str) -> tuple[int, object]:
    """OpenAI's clients try again after any status from 500 on, and take 401 for a bad key."""
    if status == 401 or message.startswith("This API is restricted"):
        status, code = 401, "invalid_api_key"
    else:
        opening, code = _OPENAI_CODES.get(status, ("", ""))
        code = code if message.startswith(opening) else ""
        status = 400 if status == 501 else status
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {
        "error": {"message": message, "type": kind, "param": None, "code": code or None}
    }


def tei_error(status: int, message: str) -> tuple[int, object]:
    status, kind = _TEI_KINDS.get(status, (status, "Validation"))
    return status, {"error": message, "error_type": kind}
