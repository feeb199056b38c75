"""The backend contract. Its servers are embedded, so test_contract.py runs it in a new process."""

import numpy as np

from tests.tensorrt_backend.plans import plan
from tritoncore.testing import BackendContract


class TestTensorRt(BackendContract):
    config = 'backend: "tensorrt" instance_group { gpus: 1 }'

    def write_model(self, folder):
        (folder / "1").mkdir()
        (folder / "1" / "model.plan").write_text(plan())
        (folder / "config.pbtxt").write_text(self.config)

    def sample(self, seed):
        values = np.random.default_rng(seed).random((1, 3), np.float32)
        return {"X": values}, {"Y": 2 * values}


class TestTensorRtWithGraphs(TestTensorRt):
    config = TestTensorRt.config + " optimization { cuda { graphs: true } }"
