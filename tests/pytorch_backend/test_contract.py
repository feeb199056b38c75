from typing import ClassVar

import numpy as np
import pytest
import torch

from tests.pytorch_backend.saving import exported, scripted
from tests.support.repository import gives, takes, write_model
from tritoncore.testing import BackendContract


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.arange(100.0)[:, None] + 10)

    def forward(self, x):
        return {"y": self.table(x[:, 0]), "z": x.neg_()}


class TestTorchScript(BackendContract):
    settings: ClassVar = {"backend_config": {"pytorch": {"tritoncore.process": "server"}}}

    def write_model(self, folder):
        tensors = takes("x", "INT64", [1]), gives("y", "FP32", [1]), gives("z", "INT64", [1])
        config = 'backend: "pytorch" max_batch_size: 4', *tensors
        write_model(folder.parent, folder.name, *config, files=scripted(Lookup()))

    def sample(self, seed):
        x = np.array([[seed]])
        return {"x": x}, {"y": np.float32(10 + x), "z": -x}

    def failing_inputs(self):
        return {"x": np.array([[100]])}


@pytest.mark.slow  # Each case's host has torch to import.
class TestTorchScriptInAHost(TestTorchScript):
    settings: ClassVar = {}


class TestExported(TestTorchScript):
    def write_model(self, folder):
        files = exported(Lookup(), torch.ones(2, 1, dtype=torch.int64))
        write_model(folder.parent, folder.name, files=files)
