"""MiniLM, as downloaded, must give what bare ONNX Runtime gives, through every client."""

import asyncio
import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from tokenizers import Tokenizer

from examples.minilm.fetch import MODELS, SOURCE, fetch
from tritoncore_onnx.library import ort

TEXTS = ["A short one.", "Ünïcödé, 漢字 and a rather longer sentence " * 4, "", "Fourth"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm") / "models"
    shutil.copytree(MODELS, folder, ignore=shutil.ignore_patterns("minilm"))
    try:
        fetch(folder)
    except LocalEntryNotFoundError:
        pytest.skip(f"{SOURCE} is not cached and cannot be downloaded")
    return folder


@pytest.fixture(scope="module")
def server(launch_for_module, models):
    return launch_for_module(models)


@pytest.fixture(scope="module")
def bare(models):
    """bare(texts) gives MiniLM's inputs and its output, without the server."""
    tokenizer = Tokenizer.from_file(str(models / "tokenizer/1/tokenizer.json"))
    tokenizer.enable_padding()
    session = ort.InferenceSession(models / "minilm/1/model.onnx", None, ["CPUExecutionProvider"])

    def bare(texts):
        rows = tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
        inputs = {name: np.array([getattr(r, f) for r in rows]) for name, f in fields.items()}
        inputs["token_type_ids"] = np.zeros_like(inputs["input_ids"])
        return inputs, session.run(None, inputs)[0]

    return bare


def infer(server, client_name, model, arrays, output):
    triton = import_module(f"tritonclient.{client_name}")
    url = server.http if client_name.startswith("http") else server.grpc
    inputs = [
        triton.InferInput(
            name, list(array.shape), "BYTES" if array.dtype == object else "INT64"
        ).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]

    async def infer_async():
        async with triton.InferenceServerClient(url) as client:
            return await client.infer(model, inputs)

    if client_name.endswith("aio"):
        return asyncio.run(infer_async()).as_numpy(output)
    with triton.InferenceServerClient(url) as client:
        return client.infer(model, inputs).as_numpy(output)


def test_the_config_is_completed_from_the_graph(server):
    config = server.request("GET", "/v2/models/minilm/config").json()
    assert (config["max_batch_size"], "dynamic_batching" in config) == (4, True)
    assert [tensor["dims"] for tensor in config["output"]] == [[-1, 384]]


@pytest.mark.parametrize("client", ["http", "http.aio", "grpc", "grpc.aio"])
def test_tritonclient(server, bare, client):
    inputs, expected = bare(TEXTS)
    served = infer(server, client, "minilm", inputs, "last_hidden_state")
    assert (served.dtype, served.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(served, expected, atol=1e-5)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(server, bare):
    inputs, expected = bare(TEXTS[:1])
    tensors = [
        {"name": name, "datatype": "INT64", "shape": array.shape, "data": array.tolist()}
        for name, array in inputs.items()
    ]
    url = f"http://{server.http}/v2/models/minilm/infer"
    command = ["curl", "-sf", "--noproxy", "*", url, "-d", json.dumps({"inputs": tensors})]
    [output] = json.loads(subprocess.check_output(command))["outputs"]
    np.testing.assert_allclose(np.reshape(output["data"], output["shape"]), expected, atol=1e-5)


@pytest.mark.parametrize(("model", "texts"), [("embed", TEXTS), ("embed_bls", TEXTS * 2 + ["9"])])
def test_text_to_embeddings(server, bare, model, texts):
    # Each text alone needs no padding, so its embedding is a plain mean.
    means = np.array([bare([text])[1][0].mean(axis=0) for text in texts])
    arrays = {"text": np.array(texts, object).reshape(-1, 1)}
    served = infer(server, "grpc", model, arrays, "embedding")
    np.testing.assert_allclose(served, means / np.linalg.norm(means, axis=1)[:, None], atol=1e-5)


def test_the_client_finds_the_paraphrase(server):
    command = [sys.executable, Path(MODELS.parent, "client.py"), "--url", server.http]
    ranking = subprocess.check_output(command, text=True).splitlines()
    assert ranking[1].endswith("Responses come back very quickly.")
