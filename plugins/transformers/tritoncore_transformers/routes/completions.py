"""OpenAI's `/v1/completions`."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from tritoncore_transformers.routes.catalog import find
from tritoncore_transformers.routes.generating import Generation, GenerationBody, Piece
from tritoncore_transformers.routes.rows import plain_texts
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.values import invalid


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Any
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int = 1
    suffix: str = ""


async def completions(visit: Visit) -> object:
    body = await visit.read(CompletionBody)
    body.refuse("suffix")
    if body.best_of > body.n or (body.echo and body.logprobs is not None):
        raise invalid("'best_of', and 'echo' with 'logprobs', are not supported")
    prompts = plain_texts(body.prompt, "prompt")
    model = await find(visit.server, body.model, "generate")
    generation = Generation(visit, model, body, body.sampling(), "cmpl")
    choices = _choices(generation.pieces(prompts), prompts, body)
    if body.stream:
        return generation.events("text_completion", choices)
    whole = sorted([choice async for choice in choices], key=lambda choice: choice["index"])
    return generation.head | {
        "object": "text_completion",
        "choices": whole,
        "usage": generation.usage,
    }


async def _choices(
    pieces: AsyncGenerator[Piece, None], prompts: list[str], body: CompletionBody
) -> AsyncGenerator[dict[str, Any], None]:
    """Without `stream`, each choice comes once, whole."""
    unsent: defaultdict[int, list[Piece]] = defaultdict(list)
    offsets: dict[int, int] = {}
    async with aclosing(pieces):
        async for piece in pieces:
            index, prompt = piece.choice, prompts[piece.choice // body.n]
            unsent[index].append(piece)
            if not (body.stream or piece.finish_reason):
                continue
            parts = unsent.pop(index)
            text = prompt * (body.echo and index not in offsets) + "".join(p.text for p in parts)
            tokens = [token for part in parts for token in part.logprobs]
            sizes = (len(token[0][0]) for token in tokens)
            *starts, offsets[index] = accumulate(sizes, initial=offsets.get(index, len(prompt)))
            logprobs = {
                "tokens": [token[0][0] for token in tokens],
                "token_logprobs": [token[0][1] for token in tokens],
                "top_logprobs": [dict(token[1:]) for token in tokens],
                "text_offset": starts,
            }
            yield {
                "index": index,
                "text": text,
                "logprobs": None if body.logprobs is None else logprobs,
                "finish_reason": piece.finish_reason,
            }
