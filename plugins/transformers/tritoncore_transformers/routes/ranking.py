"""Jina's and Cohere's rerank, and TEI's `/rerank` and `/predict`."""

import uuid
from typing import Annotated, Any

import msgspec

from tritoncore_transformers.routes.catalog import find, public_name
from tritoncore_transformers.routes.rows import MAX_TEXTS, TextsBody, all_rows
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.values import invalid

# It is sent to the model again with each document.
_Query = Annotated[str, msgspec.Meta(max_length=1 << 17)]
_Pair = Annotated[list[str], msgspec.Meta(min_length=1, max_length=2)]


class Document(msgspec.Struct):
    text: str


class RerankBody(TextsBody, kw_only=True):
    query: _Query
    documents: Annotated[list[str | Document], msgspec.Meta(max_length=MAX_TEXTS)]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = False
    raw_scores: bool = False


class TeiRerankBody(TextsBody, kw_only=True):
    query: _Query
    texts: list[str]
    return_text: bool = False
    raw_scores: bool = False


class TeiPredictBody(TextsBody, kw_only=True):
    inputs: str | list[str | _Pair]
    """A text, a pair, or a batch: an array of arrays, each of which holds a text or a pair."""
    raw_scores: bool = False


async def rerank(visit: Visit) -> object:
    body = await visit.read(RerankBody)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    name, ranking, tokens = await _rank(visit, body, texts)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in ranking[: body.top_n]
    ]
    usage = {"total_tokens": tokens}
    return {"id": uuid.uuid4().hex, "model": name, "results": results, "usage": usage}


async def tei_rerank(visit: Visit) -> object:
    body = await visit.read(TeiRerankBody)
    _, ranking, _ = await _rank(visit, body, body.texts)
    return [
        {"index": index, "score": score} | ({"text": body.texts[index]} if body.return_text else {})
        for index, score in ranking
    ]


async def _rank(
    visit: Visit, body: RerankBody | TeiRerankBody, texts: list[str]
) -> tuple[str, list[tuple[int, float]], int]:
    model = await find(visit.server, body.model, "rerank")
    columns = {"query": [body.query] * len(texts), "document": texts}
    rows = await all_rows(visit, model, columns, **body.truncation)
    # Scores near 1 can be equal where logits are not.
    order = sorted(range(len(rows)), key=lambda index: -rows[index]["logit"][0])
    key = "logit" if body.raw_scores else "score"
    ranking = [(index, float(rows[index][key][0])) for index in order]
    return public_name(model), ranking, sum(int(row["token_count"][0]) for row in rows)


async def tei_predict(visit: Visit) -> object:
    body = await visit.read(TeiPredictBody)
    given: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = all(isinstance(each, list) for each in given)
    sizes = set(map(len, given)) if is_batch else {len(given)}
    if sizes not in ({1}, {2}) or not (is_batch or all(isinstance(each, str) for each in given)):
        raise invalid(
            "'inputs' must be a text, a pair of texts, or a batch of either kind: "
            '[["one text"], ["another"]]'
        )
    sides = map(list, zip(*(given if is_batch else [given]), strict=True))
    columns = dict(zip(("text", "text_pair"), sides, strict=False))
    model = await find(visit.server, body.model, "classify")
    rows = await all_rows(visit, model, columns, **body.truncation)
    predictions = [_classes(row, body.raw_scores) for row in rows]
    return predictions if is_batch else predictions[0]


def _classes(row: dict[str, Any], raw: bool) -> list[dict[str, object]]:
    scores = sorted(row["logits"].tolist(), reverse=True) if raw else row["score"].tolist()
    return [{"label": n.decode(), "score": s} for n, s in zip(row["label"], scores, strict=True)]
