"""Answers with its input, after a few milliseconds of work in a library that has a thread pool."""

import json

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        if json.loads(args["model_config"])["parameters"]["library"]["string_value"] == "NumPy":
            matrix = np.ones((192, 192), np.float32)
            self.work = lambda: [np.tanh(matrix @ matrix) for _ in range(12)]
            return
        import torch

        layers = [(torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.ReLU()) for _ in range(12)]
        network = torch.nn.Sequential(*(each for pair in layers for each in pair))
        image = torch.randn(1, 32, 36, 36)
        self.work = torch.inference_mode()(lambda: network(image))

    def execute(self, requests):
        responses = []
        for request in requests:
            self.work()
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]))
        return responses
