"""Passes each request through step1, step2 and step3 by BLS."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        values = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        for step in ("step1", "step2", "step3"):
            response = pb_utils.InferenceRequest(
                model_name=step, inputs=[pb_utils.Tensor("x", values)], requested_output_names=["y"]
            ).exec()
            if response.has_error():
                raise pb_utils.TritonModelException(response.error().message())
            values = pb_utils.get_output_tensor_by_name(response, "y").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", values)])
