import gc

import pytest
import torch

from tests.pytorch_backend.saving import Affine, exported, scripted
from tests.pytorch_backend.test_python_runtime import EAGER, RUNTIME, SCALED
from tests.support.repository import gives, takes
from tritoncore_pytorch.model import TorchModel


@pytest.mark.parametrize("form", ["torchscript", "exported", "code"])
def test_weights_go_with_the_model_rather_than_at_the_next_collection(load, monkeypatch, form):
    files, *config = {
        "torchscript": lambda: [scripted(Affine())],
        "exported": lambda: [exported(Affine().eval(), torch.ones(2), shapes=[None])],
        "code": lambda: [{"model.py": SCALED}, RUNTIME, EAGER],
    }[form]()
    weights, real = [], TorchModel.open

    def watched(*arguments):
        program = real(*arguments)
        weights.append(
            torch.multiprocessing.reductions.StorageWeakRef(program.module.scale.untyped_storage())
        )
        return program

    monkeypatch.setattr(TorchModel, "open", watched)
    gc.disable()
    try:
        model = load(files, *config, takes("x", "FP32", [2]), gives("y", "FP32", [2]))
        assert {each.expired() for each in weights} == {False}
        model.server.unload_model(model.name)
        assert {each.expired() for each in weights} == {True}
    finally:
        gc.enable()
