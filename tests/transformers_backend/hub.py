"""The real models that these tests download, and clients for them."""

from pathlib import Path

import openai
from huggingface_hub import snapshot_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
# Spoken by eSpeak NG.
SPEECH = Path(__file__).with_name("speech.ogg")


def folder_of(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def client_of(server, key="unused"):
    return openai.OpenAI(base_url=f"http://{server.http}/v1", api_key=key, max_retries=0)


def post(server, path, status=200, **fields):
    response = server.request("POST", path, json=fields)
    assert response.status_code == status, response.text
    return response.json()


def infer(server, model, status=200, parameters=None, **texts):
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [len(rows), 1], "data": rows}
        for name, rows in texts.items()
    ]
    path = f"/v2/models/{model.replace('/', '--')}/infer"
    answer = post(server, path, status, inputs=inputs, parameters=parameters)
    return answer.get("error") or {each["name"]: each["data"] for each in answer["outputs"]}
