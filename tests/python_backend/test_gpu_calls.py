"""Calls between Python models whose tensors are on a GPU, on the stand-in driver."""

import os

import numpy as np
import pytest

import triton_python_backend_utils as pb
from tests.devices.serving import Session
from tests.devices.standin import Driver
from tests.python_backend import kit
from tests.python_backend.lab import SIGNATURE, model_files
from tests.support.repository import parameter


def pass_on():
    def execute(self, requests):
        (tensor,) = requests[0].inputs()
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", tensor)])]

    return model_files(execute)


def caller():
    async def execute(self, requests):
        def call(tensor, memory=None):
            inputs = [pb.Tensor.from_dlpack("X", tensor)]
            return pb.InferenceRequest(model_name="model0", inputs=inputs, preferred_memory=memory)

        here = int(not os.environ["CUDA_VISIBLE_DEVICES"].startswith("GPU"))
        uploading = call(
            requests[0].inputs()[0], pb.PreferredMemory(pb.TRITONSERVER_MEMORY_GPU, here)
        )
        (uploaded,) = uploading.exec().output_tensors()
        (stayed,) = (await call(uploaded).async_exec()).output_tensors()
        downloading = call(stayed, pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU))
        (downloaded,) = downloading.exec().output_tensors()
        assert uploaded.__dlpack_device__() == stayed.__dlpack_device__() == (2, here)
        assert downloaded.is_cpu()
        return [kit.answer(downloaded.as_numpy())]

    return model_files(execute)


@pytest.mark.parametrize("isolated", ["false", "true"])
def test_tensors_go_where_a_call_prefers_and_otherwise_stay(tmp_path, isolated):
    config = 'backend: "python"', "instance_group { kind: KIND_GPU gpus: 1 }", *SIGNATURE
    config += (parameter("tritoncore.isolate_gpu", isolated),)
    with Session(tmp_path, Driver(tmp_path)) as server, server.case():
        server.load(*config, parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no"), files=pass_on())
        name = server.load(*config, files=caller())
        assert server.infer(name, X=np.arange(5))["Y"].tolist() == list(range(5))
        assert server.seen("copy up", "copy down") == (1, 1)
