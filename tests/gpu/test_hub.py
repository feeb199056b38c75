"""Hugging Face models on the card, through OpenAI's routes, beside the libraries themselves."""

import numpy as np
import pytest

from tests.support.waiting import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

DEVICE, KIND = "cuda", "KIND_GPU"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIBRARIES = "torch", "transformers", "sentence_transformers", "llguidance", "av"


@pytest.fixture
def serve(needs, launch, tmp_path):
    """serve(name) gives the model's folder, and a function that posts to a route of its server."""
    needs(LIBRARIES[0], "tritoncore_pytorch", *LIBRARIES[1:], "tritoncore_transformers")
    from huggingface_hub import snapshot_download

    def start(name):
        try:
            folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        except OSError as error:
            pytest.skip(f"{name} is not in the cache, and cannot be fetched: {error!r:.100}")
        server = launch(tmp_path, f"hf:{name}", until="live")
        wait_until(
            lambda: server.process.poll() is not None or "Started HTTPService" in server.log(),
            timeout=600,
        )
        config = server.request("GET", f"/v2/models/{name.replace('/', '--')}/config").json()
        assert config["instance_group"][0]["kind"] == KIND

        def post(route, **fields):
            response = server.request("POST", f"/v1/{route}", json={"model": name, **fields})
            assert response.ok, response.text
            return response.json()

        return folder, post

    return start


def test_embeddings_are_those_of_sentence_transformers(serve):
    folder, post = serve(MINILM)
    from sentence_transformers import SentenceTransformer

    texts = [f"Sentence {number}. " + "It goes on. " * number for number in range(40)]
    served = [each["embedding"] for each in post("embeddings", input=texts)["data"]]
    expected = SentenceTransformer(folder, device=DEVICE).encode(texts)
    np.testing.assert_allclose(served, expected, atol=2e-3)


def test_greedy_chat_is_that_of_generate(serve):
    """The answers are ones that the model is sure of, so that rounding changes no token."""
    folder, post = serve(SMOLLM)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    network = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    for country in ("France", "Japan"):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).to(DEVICE)
        tokens = network.generate(**prompt, do_sample=False, max_new_tokens=6)[0]
        expected = tokenizer.decode(
            tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True
        )
        answer = post("chat/completions", messages=messages, temperature=0, max_tokens=6)
        assert answer["choices"][0]["message"]["content"] == expected
