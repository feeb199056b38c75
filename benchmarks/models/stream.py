"""Decoupled: answers each request with `responses` tensors of `floats` values."""

import json

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.responses = int(parameters["responses"]["string_value"])
        self.values = np.ones(int(parameters["floats"]["string_value"]), np.float32)

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for _ in range(self.responses):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", self.values)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
