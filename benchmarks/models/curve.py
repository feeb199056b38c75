"""Sleeps for `fixed` ms a batch, `each` a row, and `beyond` more for each row past the eighth."""

import json
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.ms = [float(parameters[key]["string_value"]) for key in ("fixed", "each", "beyond")]

    def execute(self, requests):
        fixed, each, beyond = self.ms
        time.sleep((fixed + each * len(requests) + beyond * max(len(requests) - 8, 0)) / 1000)
        inputs = [pb_utils.get_input_tensor_by_name(request, "x") for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x.as_numpy())]) for x in inputs]
