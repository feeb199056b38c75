"""Takes 5 ms for each batch, or its parameter `seconds`, and no CPU."""

import json
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self.seconds = float(parameters.get("seconds", {}).get("string_value", 0.005))

    def execute(self, requests):
        time.sleep(self.seconds)
        inputs = [pb_utils.get_input_tensor_by_name(request, "x") for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x.as_numpy())]) for x in inputs]
