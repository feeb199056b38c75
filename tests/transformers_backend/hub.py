"""The real models that these tests download, and clients for them."""

import subprocess
import sys
from pathlib import Path

import openai
from huggingface_hub import snapshot_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
QUESTIONS = ["What is the capital of France?", "Count to five.", "Name a colour. " * 80]
# Spoken by eSpeak NG.
SPEECH = Path(__file__).with_name("speech.ogg")


def folder_of(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def reference(folder):
    """generate(text) gives transformers' greedy answer, and the tokens of prompt and answer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def generate(text, is_chat=True, **options):
        messages = [{"role": "user", "content": text}]
        if is_chat:
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        prompt = tokenizer(text, return_tensors="pt")
        given = prompt["input_ids"].shape[1]
        made = model.generate(**prompt, do_sample=False, max_new_tokens=10, **options)[0, given:]
        return tokenizer.decode(made, skip_special_tokens=True), given, len(made)

    return generate


def summary(answer):
    usage = answer.usage
    return answer.choices[0].message.content, usage.prompt_tokens, usage.completion_tokens


def run_rag_example(server, question, model=SMOLLM):
    script = (Path(__file__).parents[2] / "examples/rag.py").read_text()
    script = script.replace("127.0.0.1:8000", server.http).replace(SMOLLM, model)
    return subprocess.check_output([sys.executable, "-c", script, question], text=True)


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
