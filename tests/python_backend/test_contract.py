import numpy as np

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import model_files
from tests.support.repository import gives, takes, write_model
from tritoncore.testing import BackendContract

WIDTH = 10_000  # Wide enough for shared memory.


def execute(self, requests):
    refusal = pb.InferenceResponse(error=pb.TritonError("negative"))
    return [kit.answer(kit.given(r) * 2) if kit.first(r) >= 0 else refusal for r in requests]


class TestPythonBackend(BackendContract):
    def write_model(self, folder):
        config = takes("X", "INT64", [WIDTH]), gives("Y", "INT64", [WIDTH]), "max_batch_size: 4"
        files = model_files(execute)
        write_model(folder.parent, folder.name, 'backend: "python"', *config, files=files)

    def sample(self, seed):
        values = np.arange(seed, seed + WIDTH)[None]
        return {"X": values}, {"Y": values * 2}

    def failing_inputs(self):
        return {"X": np.full((1, WIDTH), -1)}
