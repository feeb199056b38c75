"""Embeds many texts by calling MiniLM through business logic scripting (BLS).

Code can do what an ensemble cannot: this cuts a large request into pieces that MiniLM takes, each
padded only to its own longest text, and runs them at the same time.
"""

import asyncio
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils

MINILM_MAX_BATCH_SIZE = 4


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).parent / "tokenizer.json"))
        self.tokenizer.enable_truncation(max_length=256)
        self.tokenizer.enable_padding(pad_to_multiple_of=16)

    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        pieces = np.split(texts, range(MINILM_MAX_BATCH_SIZE, len(texts), MINILM_MAX_BATCH_SIZE))
        try:
            embeddings = await asyncio.gather(*map(self.embed, pieces))
        except pb_utils.TritonModelException as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", np.vstack(embeddings))])

    async def embed(self, texts):
        rows = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts.flat])
        mask = np.array([row.attention_mask for row in rows], np.int64)
        response = await pb_utils.InferenceRequest(
            model_name="minilm",
            inputs=[
                pb_utils.Tensor("input_ids", np.array([row.ids for row in rows], np.int64)),
                pb_utils.Tensor("attention_mask", mask),
                pb_utils.Tensor("token_type_ids", np.zeros_like(mask)),
            ],
            requested_output_names=["last_hidden_state"],
        ).async_exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())

        tokens = pb_utils.get_output_tensor_by_name(response, "last_hidden_state").as_numpy()
        total = tokens.sum(axis=1, where=mask[:, :, None] > 0)
        return total / np.linalg.norm(total, axis=1, keepdims=True)
