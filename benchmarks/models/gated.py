"""Answers with its input. A request with the id "hold" first waits for the pipe `gate`."""

from pathlib import Path

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        if requests[0].request_id() == "hold":
            Path(__file__).with_name("gate").read_bytes()
        inputs = [pb_utils.get_input_tensor_by_name(request, "x") for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x.as_numpy())]) for x in inputs]
