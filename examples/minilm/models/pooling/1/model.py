"""Averages a sentence's token vectors, padding aside, and scales the result to length 1."""

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.pool(request) for request in requests]

    def pool(self, request):
        tokens = pb_utils.get_input_tensor_by_name(request, "last_hidden_state").as_numpy()
        mask = pb_utils.get_input_tensor_by_name(request, "attention_mask").as_numpy()
        total = tokens.sum(axis=1, where=mask[:, :, None] > 0)
        embedding = total / np.linalg.norm(total, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)])
