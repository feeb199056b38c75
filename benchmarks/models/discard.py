"""Makes x[0] BLS calls of 4 MB within one `execute`, and drops every result."""

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        calls = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        large = pb_utils.Tensor("x", np.ones(1_000_000, np.float32))
        for _ in range(int(calls[0])):
            response = pb_utils.InferenceRequest(
                model_name="large", inputs=[large], requested_output_names=["y"]
            ).exec()
            if response.has_error():
                raise pb_utils.TritonModelException(response.error().message())
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", calls)])]
