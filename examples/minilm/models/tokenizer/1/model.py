"""Turns text into MiniLM's three inputs."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).parent / "tokenizer.json"))
        self.tokenizer.enable_truncation(max_length=256)
        # Only requests of one length can share a batch, so keep the lengths few.
        self.tokenizer.enable_padding(pad_to_multiple_of=16)

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        rows = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts.flat])
        columns = {
            "input_ids": [row.ids for row in rows],
            "attention_mask": [row.attention_mask for row in rows],
            "token_type_ids": [row.type_ids for row in rows],
        }
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, np.array(values, np.int64)) for name, values in columns.items()]
        )
