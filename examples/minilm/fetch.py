"""Downloads MiniLM (90 MB) and its vocabulary into the model repository beside this file."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

SOURCE = "Xenova/all-MiniLM-L6-v2"
MODELS = Path(__file__).parent / "models"
FILES = {
    "minilm/1/model.onnx": "onnx/model.onnx",
    "tokenizer/1/tokenizer.json": "tokenizer.json",
    "embed_bls/1/tokenizer.json": "tokenizer.json",
}


def fetch(repository: Path) -> None:
    for target, source in FILES.items():
        (repository / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(hf_hub_download(SOURCE, source), repository / target)


if __name__ == "__main__":
    fetch(MODELS)
    print(f"{MODELS} is ready to serve")
