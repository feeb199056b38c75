"""Embedding and reranking, beside sentence-transformers, through real clients."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import openai
import pytest
import tritonclient.grpc as grpcclient

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import wait_until
from tests.transformers_backend.hub import MINILM, RERANKER, client_of, folder_of, infer, post

WORDS = [
    "the",
    "cat",
    "sat",
    "on",
    "München",
    "東京",
    "slept",
    "🙂",
    "and",
    "nobody",
    "knew",
    "why",
]
TEXTS = ["", "Hello", "word " * 900, *(" ".join(WORDS[n:] * n) for n in range(1, 12))]
QUERY = "Where is the Eiffel Tower?"
DOCUMENTS = ["Cats sleep a lot.", "The Eiffel Tower is in Paris.", "Towers are tall. " * 300]
KEY = "Bearer sesame"
ENSEMBLE = """
platform: "ensemble" max_batch_size: 8
ensemble_scheduling { step {
  model_name: "prompted" model_version: -1
  input_map { key: "text" value: "IN" } output_map { key: "embedding" value: "OUT" } } }
"""
PROMPTED = """
backend: "transformers"
parameters { key: "tritoncore.prompts" value { string_value: '{"query": "query: ", "no": ""}' } }
parameters { key: "tritoncore.default_prompt" value { string_value: "query" } }
"""


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    # As Notepad saves it.
    pointer = "\ufeff" + json.dumps({"model": MINILM}) + "\r\n"
    write_model(repository, "prompted", PROMPTED, files={"model.json": pointer})
    write_model(
        repository, "chain", ENSEMBLE, takes("IN", "BYTES", [1]), gives("OUT", "FP32", [-1])
    )
    return serve(f"hf:{MINILM}@main", "--allow-grpc=true", f"hf:{RERANKER}", beside=repository)


@pytest.fixture(scope="module")
def library():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder_of(MINILM)), device="cpu")


def vectors(response):
    return np.array([each.embedding for each in response.data])


def assert_same(ours, theirs):
    ours, theirs = np.array(ours), np.array(theirs)
    norms = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    assert ((ours * theirs).sum(1) / norms[0] / norms[1]).min() >= 0.9999
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
def test_embeddings_are_the_librarys(server, library, form):
    response = client_of(server).embeddings.create(model=MINILM, input=TEXTS, **form)
    assert_same(vectors(response), library.encode(TEXTS))
    assert [each.index for each in response.data] == list(range(len(TEXTS)))
    tokens = library.preprocess(TEXTS)["attention_mask"].sum()
    assert (response.model, response.usage.prompt_tokens) == (MINILM, tokens)


def test_callers_that_share_batches_get_their_own_vectors_and_errors(server, library):
    rng, client = random.Random(0), client_of(server)
    asked = [
        [" ".join(rng.choices(WORDS, k=rng.randint(1, 40))) for _ in range(n)]
        for n in (70, *[1, 3] * 8)
    ]

    def ask(texts):
        assert "256 tokens" in infer(server, MINILM, 400, {"truncate": False}, text=["a " * 300])
        return vectors(client.embeddings.create(model=MINILM, input=texts))

    with ThreadPoolExecutor(8) as pool:
        for texts, got in zip(asked, pool.map(ask, asked), strict=True):
            assert_same(got, library.encode(texts))


def test_dimensions_cut_a_vector_and_normalise_it_again(server, library):
    got = client_of(server).embeddings.create(model=MINILM, input="Hello", dimensions=16)
    cut = library.encode(["Hello"])[:, :16]
    assert_same(vectors(got), cut / np.linalg.norm(cut))


def test_langchain_is_told_how_to_send_text(server, library):
    from langchain_openai import OpenAIEmbeddings

    options = {"base_url": f"http://{server.http}/v1", "api_key": "unused", "model": MINILM}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).client.create(model=MINILM, input=[[9906, 1917]])
    embedder = OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
    assert_same(embedder.embed_documents(TEXTS[1:]), library.encode(TEXTS[1:]))


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "text-embedding-3-small"}, 404, MINILM),
        ({"model": "../x"}, 404, "unknown model"),
        ({"model": RERANKER}, 400, "its task is rerank"),
        ({"model": "chain"}, 400, "/v2/models"),
        ({"model": None}, 400, "several models"),
        ({"input": [1, 2]}, 400, "token ids"),
        ({"input": []}, 400, "0 texts"),
        ({"input": ["a"] * 2049}, 400, "2048"),
        ({"input": ["a", None]}, 400, "array of strings"),
        ({"input": "\ud800"}, 400, "JSON"),
        ({"input": "a" * (17 << 20)}, 413, "bytes at most"),
        ({"input": "a" * (1 << 20), "truncate": False}, 400, "256 tokens"),
        ({"dimensions": 385}, 400, "384"),
        ({"encoding_format": "int8"}, 400, "encoding_format"),
        ({"prompt_name": "poem"}, 400, "no prompt 'poem'"),
    ],
)
def test_refusals_have_openais_shape_and_name_the_cause(server, fields, status, words):
    error = post(server, "/v1/embeddings", status, **{"model": MINILM, "input": "a"} | fields)
    assert words in error["error"]["message"]
    assert error["error"]["code"] == ("model_not_found" if status == 404 else None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_be_a_file_as_editors_save_it(server, encoding):
    text = json.dumps({"model": MINILM, "input": "München"}, ensure_ascii=False)
    answers = [
        server.request("POST", "/v1/embeddings", data=text.encode(each)).json()
        for each in ("utf-8", encoding)
    ]
    assert answers[0]["data"] == answers[1]["data"]


def test_an_unknown_field_is_logged_once(server):
    for _ in range(2):
        post(server, "/v1/embeddings", model=MINILM, input="a", flavour="sour")
    wait_until(lambda: "'flavour' has no effect" in server.log())
    assert server.log().count("'flavour'") == 1


def test_models_are_listed_by_the_hubs_names(server):
    client = client_of(server)
    assert {each.id for each in client.models.list()} == {MINILM, RERANKER, "prompted"}
    assert client.models.retrieve(MINILM).id == MINILM
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("chain")


def test_teis_embed(server, library):
    long = "start " * 300 + "end " * 300
    embed = partial(post, server, "/embed", model=MINILM)
    assert_same(embed(inputs=long, truncation_direction="Left"), library.encode(["end " * 300]))
    assert np.linalg.norm(embed(inputs="Hello", normalize=False)) > 2
    assert embed(status=422, inputs=long, truncate=False)["error_type"] == "Validation"


def test_an_operator_adds_prompts(server, library):
    for name, prompt in ((None, "query: "), ("no", "")):
        got = post(server, "/embed", model="prompted", inputs=TEXTS[:5], prompt_name=name)
        assert_same(got, library.encode(TEXTS[:5], prompt=prompt))


def test_it_is_an_ordinary_model_too(server, library):
    assert_same([infer(server, "chain", IN=["Hello"])["OUT"]], library.encode(["query: Hello"]))
    name, text = MINILM.replace("/", "--"), grpcclient.InferInput("text", [1, 1], "BYTES")
    with grpcclient.InferenceServerClient(server.grpc) as client:
        result = client.infer(name, [text.set_data_from_numpy(np.array([[b"Hello"]], object))])
        assert_same(result.as_numpy("embedding"), library.encode(["Hello"]))
        with pytest.raises(grpcclient.InferenceServerException, match="not UTF-8"):
            client.infer(name, [text.set_data_from_numpy(np.array([[b"\xff"]], object))])
    assert server.metric("nv_inference_request_success", model=name) > 0


def test_reranking_gives_the_librarys_scores(server):
    import cohere
    from sentence_transformers import CrossEncoder

    logits = CrossEncoder(str(folder_of(RERANKER))).predict([(QUERY, each) for each in DOCUMENTS])
    order, scores = list(np.argsort(-logits)), 1 / (1 + np.exp(-np.sort(logits)[::-1]))
    client = cohere.ClientV2("unused", base_url=f"http://{server.http}")
    results = client.rerank(model=RERANKER, query=QUERY, documents=DOCUMENTS, top_n=2).results
    assert [each.index for each in results] == order[:2]
    assert [each.relevance_score for each in results] == pytest.approx(scores[:2], rel=1e-3)

    documents = [{"text": each} for each in DOCUMENTS]
    jina = post(server, "/v1/rerank", query=QUERY, documents=documents, return_documents=True)
    assert [each["document"] for each in jina["results"]] == [documents[n] for n in order]

    tei = post(server, "/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=True, return_text=True)
    assert [each["score"] for each in tei] == pytest.approx(logits[order], abs=1e-3)
    assert tei[0]["text"] == DOCUMENTS[1]


def test_the_routes_are_under_the_servers_keys_and_limits(launch, tmp_path):
    rule = f"--http-restricted-api=inference:authorization={KEY}"
    server = launch(tmp_path, rule, "--http-max-input-size=1000")
    with pytest.raises(openai.AuthenticationError) as refusal:
        client_of(server, "wrong").models.list()
    assert refusal.value.code == "invalid_api_key"
    assert list(client_of(server, "sesame").models.list()) == []
    with pytest.raises(openai.APIStatusError) as refusal:
        client_of(server, "sesame").embeddings.create(model="a", input="a" * 1000)
    assert (refusal.value.status_code, refusal.value.type) == (413, "invalid_request_error")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_other_families(serve, name):
    from sentence_transformers import SentenceTransformer

    response = client_of(serve(f"hf:{name}")).embeddings.create(model=name, input=TEXTS)
    assert_same(vectors(response), SentenceTransformer(str(folder_of(name))).encode(TEXTS))
