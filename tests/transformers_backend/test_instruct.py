"""The README's chat model, whose answers make sense."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.transformers_backend.hub import (
    MINILM,
    QUESTIONS,
    RERANKER,
    SMOLLM,
    client_of,
    folder_of,
    reference,
    run_rag_example,
    summary,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(serve):
    return serve(*(f"hf:{name}" for name in (SMOLLM, MINILM, RERANKER)), "--cpu-budget=1")


def test_greedy_output_is_generates_alone_and_beside_others(server):
    def ask(question):
        messages = [{"role": "user", "content": question}]
        create = client_of(server).chat.completions.create
        return summary(create(model=SMOLLM, messages=messages, temperature=0, max_tokens=10))

    expected = list(map(reference(folder_of(SMOLLM)), QUESTIONS))
    assert ask(QUESTIONS[0]) == expected[0]
    assert "Paris" in expected[0][0]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, QUESTIONS)) == expected


def test_the_rag_example(server):
    assert "7" in run_rag_example(server, "When does the bakery open?")
