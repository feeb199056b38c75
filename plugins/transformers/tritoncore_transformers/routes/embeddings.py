"""OpenAI's `/v1/embeddings` and TEI's `/embed`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from tritoncore_transformers.routes.catalog import find, public_name
from tritoncore_transformers.routes.rows import TextsBody, each_row, plain_texts
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.values import invalid

# msgspec writes bytes in base64.
_FORMS: dict[str, Callable[[Any], object]] = {
    "float": np.ndarray.tolist,
    "base64": np.ndarray.tobytes,
}


class _Body(TextsBody, kw_only=True):
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    prompt_name: str | None = None
    normalize: bool | None = None


class EmbeddingsBody(_Body, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"


class TeiEmbedBody(_Body, kw_only=True):
    inputs: Any
    normalize: bool = True


async def embeddings(visit: Visit) -> object:
    body = await visit.read(EmbeddingsBody)
    texts = plain_texts(body.input, "input")
    name, vectors, tokens = await _embed(visit, body, texts, body.encoding_format)
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)
        ],
        "model": name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def tei_embed(visit: Visit) -> object:
    body = await visit.read(TeiEmbedBody)
    return (await _embed(visit, body, plain_texts(body.inputs, "inputs"), "float"))[1]


async def _embed(
    visit: Visit, body: _Body, texts: list[str], form: str
) -> tuple[str, list[msgspec.Raw], int]:
    """Each vector is encoded as it comes, so that a large answer never holds the loop."""
    model = await find(visit.server, body.model, "embed")
    parameters = body.truncation | {"prompt_name": body.prompt_name, "normalize": body.normalize}
    vectors, tokens = [msgspec.Raw()] * len(texts), 0
    async for index, row in each_row(visit, model, {"text": texts}, **parameters):
        vector = _shortened(row["embedding"], body) if body.dimensions else row["embedding"]
        vectors[index] = msgspec.Raw(msgspec.json.encode(_FORMS[form](vector)))
        tokens += int(row["token_count"][0])
    return public_name(model), vectors, tokens


def _shortened(vector: Any, body: _Body) -> Any:
    if (body.dimensions or 0) > len(vector):
        raise invalid(f"'dimensions' is {body.dimensions}, but the model has {len(vector)}")
    vector = vector[: body.dimensions]
    return vector if body.normalize is False else vector / max(np.linalg.norm(vector), 1e-12)
