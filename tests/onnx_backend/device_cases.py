"""Device tensors through a batch and an I/O binding. test_devices.py runs these on the stand-in.

ONNX Runtime's CUDA provider needs a real GPU, so the session is a double, with the real classes'
signatures, that negates its input through the driver.
"""

import gc
from unittest.mock import create_autospec

import numpy as np
import pytest

from tests.batch.test_layout import Caller, layout
from tests.devices.cuda_cases import VALUES, strict  # noqa: F401 (it fails a leak)
from tritoncore.backend import Batch, on_host
from tritoncore.backend.cuda import CudaTensor
from tritoncore_onnx.graph import DTYPE_BY_NUMBER
from tritoncore_onnx.library import ort
from tritoncore_onnx.runner import Runner

GPU = 1


class Session:
    def __init__(self):
        self.inputs = []

    def io_binding(self):
        return create_autospec(ort.IOBinding, instance=True)

    def run_with_iobinding(self, binding, run_options):
        _, kind, device, number, shape, pointer = binding.bind_input.call_args.args
        assert (kind, device, pointer % 256) == ("cuda", GPU, 0)
        self.inputs.append(pointer)
        y = -CudaTensor(pointer, shape, DTYPE_BY_NUMBER[number], device, None).to_host()
        value = create_autospec(ort.OrtValue, instance=True)
        if binding.bind_output.call_args.args[1:] == ("cuda", GPU):
            value.memory = CudaTensor.copy_of(y, GPU)
            value.data_ptr.return_value = value.memory.pointer
        else:
            value.memory, value.data_ptr.return_value = y, y.ctypes.data
        value.shape.return_value, value.element_type.return_value = list(y.shape), number
        binding.get_outputs.return_value = [value]


@pytest.fixture
def session():
    return Session()


@pytest.fixture
def runner(load, session):
    model = load().state
    return Runner(session, model.graph, model.options, GPU)


@pytest.mark.parametrize("on_device", [True, False])
def test_an_input_on_the_gpu_is_read_in_place(runner, session, on_device):
    x = CudaTensor.copy_of(VALUES, GPU)
    y = runner.run({"x": x}, ["y"], on_device=on_device)["y"]
    gc.collect()
    assert session.inputs == [x.pointer]
    assert isinstance(y, CudaTensor) == on_device
    np.testing.assert_array_equal(on_host(y), -VALUES)


@pytest.mark.parametrize(("device", "start"), [(0, 0), (GPU, 1)])
def test_an_input_that_is_on_another_gpu_or_unaligned_is_copied(runner, device, start):
    x = CudaTensor.copy_of(VALUES, device).rows(start, 4)
    np.testing.assert_array_equal(runner.run({"x": x}, ["y"])["y"], -VALUES[start:])


@pytest.mark.parametrize("on_device", [True, False])
def test_a_batch_is_joined_and_divided_on_the_gpu(runner, on_device):
    requests = [Caller(x=VALUES[:1]), Caller(x=VALUES[1:])]
    for request in requests:
        request.inputs["x"] = CudaTensor.copy_of(request.inputs["x"], GPU)
        request.device_outputs = on_device
    Batch(requests, layout()).run(lambda inputs: runner.run(inputs, ["y"], on_device=True))
    for request in requests:
        y = request.answers[0]["y"]
        assert isinstance(y, CudaTensor) == on_device
        np.testing.assert_array_equal(on_host(y), -request.inputs["x"].to_host())
