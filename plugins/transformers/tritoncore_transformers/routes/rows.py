"""Sends any number of texts to a model a few at a time, so that others' requests get in between."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from tritoncore.api import ModelView, Tensor
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.values import invalid, strings

MAX_TEXTS = 2048
_CHUNK_ROWS = 32
# The second keeps the model busy while the first is answered.
_CHUNKS_IN_FLIGHT = 2


class TextsBody(msgspec.Struct, kw_only=True):
    model: str = ""
    truncate: bool = True
    truncation_direction: str = "right"

    @property
    def truncation(self) -> dict[str, Any]:
        return {
            "truncate": self.truncate,
            "truncation_direction": self.truncation_direction.lower(),
        }


async def each_row(
    visit: Visit, model: ModelView, columns: dict[str, list[str]], **parameters: Any
) -> AsyncIterator[tuple[int, dict[str, Any]]]:
    """Each row's index and outputs, shortest first: texts of one length need no padding."""
    lengths = [sum(map(len, row)) for row in zip(*columns.values(), strict=True)]
    if not 0 < len(lengths) <= MAX_TEXTS:
        raise invalid(f"the request has {len(lengths)} texts, and must have 1 to {MAX_TEXTS}")
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    size = min(_CHUNK_ROWS, model.config.max_batch_size)

    async def run(rows: list[int]) -> list[tuple[int, dict[str, Any]]]:
        inputs: dict[str, Tensor] = {
            name: strings(texts[row] for row in rows)[:, None] for name, texts in columns.items()
        }
        outputs = await visit.infer(visit.asking(model.name, inputs, **parameters))
        return [(row, {k: v[at] for k, v in outputs.items()}) for at, row in enumerate(rows)]

    chunks = deque(order[start : start + size] for start in range(0, len(order), size))
    running: deque[asyncio.Task[list[tuple[int, dict[str, Any]]]]] = deque()
    try:
        while chunks or running:
            while chunks and len(running) < _CHUNKS_IN_FLIGHT:
                running.append(asyncio.create_task(run(chunks.popleft())))
            for result in await running.popleft():
                yield result
    finally:
        for task in running:
            if not task.cancel():
                task.exception()  # The first failure has been reported.


async def all_rows(
    visit: Visit, model: ModelView, columns: dict[str, list[str]], **parameters: Any
) -> list[dict[str, Any]]:
    rows = {index: row async for index, row in each_row(visit, model, columns, **parameters)}
    return [rows[index] for index in range(len(rows))]


def plain_texts(given: object, field: str) -> list[str]:
    texts: list[Any] = given if isinstance(given, list) else [given]
    if all(isinstance(text, str) for text in texts):
        return texts
    first = texts[0][0] if texts[0] and isinstance(texts[0], list) else texts[0]
    if isinstance(first, int):
        raise invalid(
            f"'{field}' holds token ids, whose vocabulary this server cannot know; send text. "
            "With LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        )
    raise invalid(f"'{field}' must be a string or an array of strings")
