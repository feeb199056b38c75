"""Embeddings, by the modules that sentence-transformers finds in a model's folder."""

from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Transformer

from tritoncore.backend import Array, Code, ServingError, Tensor
from tritoncore_transformers.runtime.loader import Loader
from tritoncore_transformers.runtime.texts import TextModel, TextOptions, Work
from tritoncore_transformers.values import invalid, texts_of


class Embedder(TextModel):
    def __init__(self, loader: Loader) -> None:
        model: Any = SentenceTransformer(
            str(loader.model.folder),
            device="cpu",
            trust_remote_code=loader.model.trusts_remote_code,
            model_kwargs=loader.weight_options,
        )
        if not isinstance(model[0], Transformer) or model.modalities != ["text"]:
            raise ServingError(
                f"its first module is a {type(model[0]).__name__} of {model.modalities}, and only "
                "a Transformer of plain text is supported",
                Code.UNSUPPORTED,
            )
        self._modules = list(loader.prepared(model))
        super().__init__(loader, model[0].auto_model, model.tokenizer, model.max_seq_length)
        # A request may want its vectors either way, so this step is done afterwards.
        self._normalizes = isinstance(self._modules[-1], Normalize) and bool(self._modules.pop())
        self._prompts: dict[str, str] = model.prompts | loader.options.prompts
        self._default_prompt = loader.options.default_prompt or model.default_prompt_name
        self._prompt(self._default_prompt)

    def read(self, work: Work) -> None:
        prompt = self._prompt(work.options.prompt_name or self._default_prompt)
        self.tokenize(work, texts_of(work.request.inputs, "text"), prompt=prompt)
        if prompt:
            # Some models leave the prompt out of the pool.
            ids = self._tokenizer(prompt)["input_ids"]
            work.prompt_length = len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def forward(self, features: dict[str, Any], prompt_length: int) -> torch.Tensor:
        if prompt_length:
            features["prompt_length"] = prompt_length
        for module in self._modules:
            features = module(features)
        embeddings: torch.Tensor = features["sentence_embedding"]
        return embeddings

    def outputs(self, rows: Array, options: TextOptions) -> dict[str, Tensor]:
        if self._normalizes if options.normalize is None else options.normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return {"embedding": rows}

    def _prompt(self, name: str | None) -> str:
        if name and name not in self._prompts:
            names = ", ".join(self._prompts)
            raise invalid(f"there is no prompt {name!r:.80}; the model's prompts are {names}")
        return self._prompts[name] if name else ""
