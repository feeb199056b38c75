"""OpenAI's, Cohere's and TEI's routes. Each is a client of ordinary models, through `ServerApi`."""

from functools import partial

from tritoncore.api import Route, ServerApi
from tritoncore_transformers.routes import audio, catalog, chat, completions, embeddings, ranking
from tritoncore_transformers.routes.web import openai_error, serve, tei_error

_OPENAI = (
    ("GET", "/v1/models", catalog.list_models),
    ("GET", "/v1/models/{name:path}", catalog.describe_model),
    ("POST", "/v1/embeddings", embeddings.embeddings),
    ("POST", "/v1/rerank", ranking.rerank),
    ("POST", "/v2/rerank", ranking.rerank),
    ("POST", "/v1/chat/completions", chat.chat),
    ("POST", "/v1/completions", completions.completions),
    ("POST", "/v1/audio/transcriptions", audio.transcriptions),
)
_TEI = (
    ("POST", "/embed", embeddings.tei_embed),
    ("POST", "/rerank", ranking.tei_rerank),
    ("POST", "/predict", ranking.tei_predict),
)


def routes(server: ServerApi) -> list[Route]:
    return [
        Route(path, partial(serve, server, handler), [method], describe_error=describe_error)
        for table, describe_error in ((_OPENAI, openai_error), (_TEI, tei_error))
        for method, path, handler in table
    ]
