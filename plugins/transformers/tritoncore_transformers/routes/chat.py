"""OpenAI's `/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal

import msgspec

from tritoncore_transformers.generation.prompts import Chat
from tritoncore_transformers.routes.catalog import find
from tritoncore_transformers.routes.generating import Generation, GenerationBody, Piece
from tritoncore_transformers.routes.tools import CallReader, Tool, Toolbox, ToolChoice
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.values import invalid

_MAX_MESSAGES, _MAX_TOOLS = 10_000, 512


class Part(msgspec.Struct):
    type: str
    text: str = ""


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str


class ToolCall(msgspec.Struct):
    id: str
    function: CalledFunction


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1, max_length=_MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    response_format: ResponseFormat | None = None
    tools: Annotated[list[Tool], msgspec.Meta(max_length=_MAX_TOOLS)] = msgspec.field(
        default_factory=list
    )
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    audio: Any = None
    functions: Any = None
    web_search_options: Any = None


async def chat(visit: Visit) -> object:
    body = await visit.read(ChatBody)
    body.refuse("audio", "functions", "web_search_options")
    if body.top_logprobs and not body.logprobs:
        raise invalid("'top_logprobs' needs 'logprobs' to be true")
    toolbox = Toolbox(body.tools, body.tool_choice, body.parallel_tool_calls)
    schema = toolbox.schema() or _schema(body.response_format)
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    sampling = body.sampling(
        max_tokens=most,
        logprobs=body.top_logprobs if body.logprobs else None,
        structured_outputs=None if schema is None else {"json": schema},
    )
    messages = list(map(_for_template, body.messages))
    asked = Chat(messages, msgspec.to_builtins(toolbox.offered), body.chat_template_kwargs)
    model = await find(visit.server, body.model, "generate")
    generation = Generation(visit, model, body, sampling, "chatcmpl")
    deltas = _deltas(generation.pieces([asked]), toolbox, body.logprobs)
    if body.stream:
        return generation.events("chat.completion.chunk", deltas)
    by_choice = defaultdict(list)
    async for delta in deltas:
        by_choice[delta["index"]].append(delta)
    choices = [_joined(by_choice[index], body.logprobs) for index in range(body.n)]
    return generation.head | {
        "object": "chat.completion",
        "choices": choices,
        "usage": generation.usage,
    }


def _schema(form: ResponseFormat | None) -> dict[str, Any] | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return {"type": "object"}
    if form.json_schema is None:
        raise invalid("a 'response_format' of the type json_schema needs 'json_schema'")
    return form.json_schema.schema


def _for_template(message: Message) -> dict[str, Any]:
    content = message.content or ""
    if isinstance(content, list):
        if other := next((part.type for part in content if part.type != "text"), None):
            raise invalid(f"a message has a part of the type {other!r:.80}; only text is supported")
        content = "\n".join(part.text for part in content)
    role = "system" if message.role == "developer" else message.role
    calls = [
        {"id": call.id, "type": "function", "function": _with_parsed_arguments(call.function)}
        for call in message.tool_calls or ()
    ]
    extras = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": role, "content": content} | {k: v for k, v in extras.items() if v}


def _with_parsed_arguments(function: CalledFunction) -> dict[str, Any]:
    arguments = function.arguments
    with suppress(msgspec.DecodeError, RecursionError):
        arguments = msgspec.json.decode(arguments)
    return {"name": function.name, "arguments": arguments}


async def _deltas(
    pieces: AsyncGenerator[Piece, None], toolbox: Toolbox, with_logprobs: bool
) -> AsyncGenerator[dict[str, Any], None]:
    readers: dict[int, CallReader] = {}
    async with aclosing(pieces):
        async for piece in pieces:
            plain = {"index": piece.choice, "logprobs": None, "finish_reason": None}
            if piece.choice not in readers:
                readers[piece.choice] = CallReader(toolbox)
                yield plain | {"delta": {"role": "assistant", "content": ""}}
            content = readers[piece.choice].feed(piece.text)
            if content or piece.logprobs:
                logprobs = {"content": list(map(_token, piece.logprobs))} if with_logprobs else None
                yield plain | {"delta": {"content": content}, "logprobs": logprobs}
            if reason := piece.finish_reason:
                content, calls = readers[piece.choice].finish()
                if content:
                    yield plain | {"delta": {"content": content}}
                for number, call in enumerate(calls):
                    yield plain | {"delta": {"tool_calls": [{"index": number, **call}]}}
                reason = "tool_calls" if calls and reason == "stop" else reason
                yield plain | {"delta": {}, "finish_reason": reason}


def _token(candidates: list[tuple[str, float]]) -> dict[str, Any]:
    own, *best = ({"token": t, "logprob": p, "bytes": list(t.encode())} for t, p in candidates)
    return own | {"top_logprobs": best}


def _joined(deltas: list[dict[str, Any]], with_logprobs: bool) -> dict[str, Any]:
    content = "".join(each["delta"].get("content", "") for each in deltas)
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if calls := [call for each in deltas for call in each["delta"].get("tool_calls", ())]:
        for call in calls:
            del call["index"]
        message |= {"content": content or None, "tool_calls": calls}
    tokens = [token for each in deltas if each["logprobs"] for token in each["logprobs"]["content"]]
    return {
        "index": deltas[0]["index"],
        "message": message,
        "logprobs": {"content": tokens} if with_logprobs else None,
        "finish_reason": deltas[-1]["finish_reason"],
    }
