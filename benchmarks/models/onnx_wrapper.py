"""Runs the model.onnx beside it, once for each batch, as an ONNX backend would."""

from pathlib import Path

import numpy as np
import onnxruntime

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        # The graph is too small to gain from a pool, whose spinning would count against Triton.
        options.intra_op_num_threads = 1
        path = str(Path(__file__).parent / "model.onnx")
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def execute(self, requests):
        parts = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        [y] = self.session.run(["y"], {"x": np.concatenate(parts)})
        responses, start = [], 0
        for part in parts:
            rows = y[start : start + len(part)]
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", rows)]))
            start += len(part)
        return responses
