import numpy as np

from tests.onnx_backend.graphs import graph
from tests.support.repository import write_model
from tritoncore.testing import BackendContract

LOOKUP = """g (int64[n,1] x) => (int64[n,1] y, int64[n,1] z) <int64[2] table = {10, 11}> {
    two = Constant<value_int=2>()
    parity = Mod(x, two)
    index = Min(x, parity)
    y = Gather(table, index)
    z = Neg(x)
}"""


class TestOnnxRuntime(BackendContract):
    def write_model(self, folder):
        config = 'backend: "onnxruntime" max_batch_size: 4'
        write_model(folder.parent, folder.name, config, files=graph(LOOKUP))

    def sample(self, seed):
        x = np.array([[seed]])
        return {"x": x}, {"y": 10 + x % 2, "z": -x}

    def failing_inputs(self):
        return {"x": np.array([[-9]])}
