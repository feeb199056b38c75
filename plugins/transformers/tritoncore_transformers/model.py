"""One version of a model: where its files are, and what task they say that it does."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritoncore.backend import BackendContext, ModelContext, read_options
from tritoncore_transformers import hub, signatures
from tritoncore_transformers.options import Options
from tritoncore_transformers.values import invalid

TRUST_FLAG = "--backend-config=transformers,trust-remote-code=true"
_TASKS_BY_SUFFIX = {
    "ForSequenceClassification": "classify",
    "ForImageClassification": "classify_image",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "WhisperForConditionalGeneration": "transcribe",
    "ForCTC": "transcribe",
    "ForMaskedLM": "embed",
    "Model": "embed",
}
_TEXT_ONLY = "image_size", "vision_config", "audio_config", "num_mel_bins", "is_encoder_decoder"


def trusts_remote_code(backend: BackendContext) -> bool:
    """It is a flag, and no model parameter, because a client may be able to send a config."""
    text = backend.config.get("trust-remote-code", "false").lower()
    if text not in ("true", "false"):
        raise invalid(f"--backend-config trust-remote-code must be true or false, not '{text}'")
    return text == "true"


@dataclass(frozen=True)
class HubModel:
    folder: Path
    task: str
    options: Options
    trusts_remote_code: bool

    @classmethod
    def open(cls, model: ModelContext) -> "HubModel":
        options, trusts = read_options(Options, model.config), model.backend.state
        name, revision = _read_pointer(model.directory)
        patterns = [*hub.DESCRIPTIONS, *(["*.py"] if trusts else [])]
        # The weights come last, so that a model that cannot be served is refused at once.
        folder = hub.download(name, revision, patterns, model.logger) if name else model.directory
        task = options.task or _task_of(folder)
        signatures.complete(model, task, name)
        if name and not model.is_check:
            folder = hub.download(name, revision, ["*.safetensors"], model.logger)
            if not any(folder.rglob("*.safetensors")):
                folder = hub.download(name, revision, ["*pytorch_model*.bin"], model.logger)
        return cls(folder, task, options, trusts)


def _read_pointer(directory: Path) -> tuple[str, str]:
    """The hub's name and revision; empty if the folder holds the model itself."""
    if not (path := directory / hub.POINTER_FILE).exists():
        return "", ""
    pointer = _read_object(path)
    name, revision = pointer.pop("model", None), pointer.pop("revision", "main")
    if not (isinstance(name, str) and hub.is_hub_name(name) and isinstance(revision, str)):
        raise invalid(f'{path.name} must name a model on the hub: {{"model": "OWNER/NAME"}}')
    if pointer:
        raise invalid(f"{path.name} takes 'model' and 'revision', but not {', '.join(pointer)}")
    return name, revision


def _task_of(folder: Path) -> str:
    has_modules = (folder / "modules.json").exists()
    if not (has_modules or (folder / "config.json").exists()):
        raise invalid(
            "it has no config.json, so it is no transformers model; a version's folder holds "
            f"either such a model's files or a {hub.POINTER_FILE} that names one"
        )
    config = _read_object(folder / "config.json")
    architecture = str((config.get("architectures") or ["unknown"])[0])
    task = next((t for end, t in _TASKS_BY_SUFFIX.items() if architecture.endswith(end)), "")
    if task == "classify":
        return "rerank" if len(config.get("id2label", "01")) == 1 else task
    kind = _read_object(folder / "config_sentence_transformers.json").get("model_type")
    if has_modules and kind in (None, "SentenceTransformer"):
        return "embed"
    if has_modules or not task or (task == "embed" and any(map(config.get, _TEXT_ONLY))):
        raise invalid(
            f"the architecture {kind or architecture} is not supported: this backend serves text "
            "embedding, reranking, text and image classification, causal language models and "
            "speech recognition; serve any other from a model.py"
        )
    return task


def _read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        document = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise invalid(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise invalid(f"{path.name} must hold a JSON object")
    return document
