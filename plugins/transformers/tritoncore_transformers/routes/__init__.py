"""OpenAI's, Cohere's and TEI's routes. Each is a client of ordinary models, through `ServerApi`."""

from functools import partial

from tritoncore.api import Route, ServerApi
from tritoncore_transformers.routes import audio, catalog, chat, completions, embeddings, ranking
from tritoncore_transformers.routes.web import openai_error, serve, tei_error

_FORM = "multipart/form-data"
_OPENAI = (
    ("/v1/models", catalog.list_models, None, "List the models"),
    ("/v1/models/{name:path}", catalog.describe_model, None, "Describe a model"),
    ("/v1/embeddings", embeddings.embeddings, embeddings.EmbeddingsBody, "Embed texts"),
    ("/v1/rerank", ranking.rerank, ranking.RerankBody, "Rank documents"),
    ("/v2/rerank", ranking.rerank, ranking.RerankBody, "Rank documents"),
    ("/v1/chat/completions", chat.chat, chat.ChatBody, "Answer a conversation"),
    ("/v1/completions", completions.completions, completions.CompletionBody, "Continue a text"),
    ("/v1/audio/transcriptions", audio.transcriptions, audio.TranscriptionForm, "Transcribe"),
)
_TEI = (
    ("/embed", embeddings.tei_embed, embeddings.TeiEmbedBody, "Embed texts, as TEI does"),
    ("/rerank", ranking.tei_rerank, ranking.TeiRerankBody, "Rank texts, as TEI does"),
    ("/predict", ranking.tei_predict, ranking.TeiPredictBody, "Classify texts, as TEI does"),
)


def routes(server: ServerApi) -> list[Route]:
    return [
        Route(
            path,
            partial(serve, server, handler),
            ["POST" if body else "GET"],
            describe_error=describe_error,
            summary=summary,
            body=body,
            body_media_type=_FORM if body is audio.TranscriptionForm else "application/json",
        )
        for table, describe_error in ((_OPENAI, openai_error), (_TEI, tei_error))
        for path, handler, body, summary in table
    ]
