"""Runs one kernel on GPU 0, or exits with the reason. A wheel has code for only some cards."""

import sys

import numpy as np

from tritoncore_onnx.library import advise_on_cuda, ort, preload_cuda
from tritoncore_onnx.options import CUDA

# y = Neg(x), for two FP32 values, at opset 17.
_GRAPH = bytes.fromhex(
    "08083a320a0b0a017812017922034e65671201675a0f0a0178120a0a08080112040a020802"
    "620f0a0179120a0a08080112040a02080242040a001011"
)


def run(provider: str = CUDA) -> None:
    if provider in ort.get_available_providers():
        preload_cuda()
        try:
            session = ort.InferenceSession(_GRAPH, providers=[provider], enable_fallback=0)
            if provider in session.get_providers():
                session.run(None, {"x": np.ones(2, np.float32)})
                return
        except Exception as error:  # ONNX Runtime's errors have no closer base.
            reason = " ".join(str(error).split())
            sys.exit(f"ONNX Runtime {ort.__version__} cannot run on it: {reason}")
    sys.exit(f"ONNX Runtime's CUDA provider did not load: {advise_on_cuda()}")
