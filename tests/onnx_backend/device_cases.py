"""A GPU instance through its I/O binding. test_devices.py runs these on the stand-in.

ONNX Runtime's CUDA provider needs a real GPU, so the session is a double, with the real classes'
signatures, that negates its input through the driver. Like the real one, it replays a CUDA graph at
the addresses and shapes of its capture, whatever is bound later.
"""

import asyncio
import gc
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest

from tests.batch.test_layout import Caller, layout
from tests.devices.cuda_cases import LOG, VALUES, strict  # noqa: F401 (it fails a leak)
from tests.onnx_backend.conftest import instance_context
from tests.onnx_backend.test_options import accelerator, accelerators
from tests.support.repository import parameter
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.backend import Batch, ServingError, on_host
from tritoncore.backend.cuda import CudaTensor
from tritoncore.devices.memory import AddressedBytes
from tritoncore_onnx import gpu
from tritoncore_onnx.graph import DTYPE_BY_NUMBER
from tritoncore_onnx.library import ort
from tritoncore_onnx.model import open_instance

GPU = 1
SERIAL = parameter("max_batches_in_flight", 1)
GRAPHS = accelerators(accelerator("cuda", enable_cuda_graph=1))


class Session:
    def __init__(self):
        self.input_memory = "Cuda"
        self.can_have_graphs = True
        self.has_graphs = self.passes_through = False
        self.gate = threading.Event()
        self.gate.set()
        self.inputs, self.graphs, self.threads = [], {}, set()

    def open(self, *_, cuda_graphs):
        if cuda_graphs and not self.can_have_graphs:
            raise ServingError("not all nodes are on the GPU")
        self.has_graphs = cuda_graphs
        return self

    def get_providers(self):
        return ["CUDAExecutionProvider"]

    def get_inputs(self):
        return [SimpleNamespace(name="x")]

    def get_outputs(self):
        return [SimpleNamespace(name="y")]

    def get_input_memory_infos(self):
        return [SimpleNamespace(name=self.input_memory)]

    def get_output_memory_infos(self):
        return [SimpleNamespace(name="Cuda")]

    def io_binding(self):
        return create_autospec(ort.IOBinding, instance=True)

    def run_with_iobinding(self, binding, run_options):
        self.threads.add(threading.current_thread())
        assert self.gate.wait(TIMEOUT)
        _, kind, device, number, shape, pointer = binding.bind_input.call_args.args
        assert binding.bind_output.call_args.args == ("y", "cuda", GPU)
        self.inputs.append((kind, pointer))
        dtype = DTYPE_BY_NUMBER[number]
        if kind == "cpu":
            memory = AddressedBytes(pointer, np.prod(shape) * dtype.itemsize, None)
            x = np.asarray(memory).view(dtype).reshape(shape)
        else:
            assert (device, pointer % 256) == (GPU, 0)
            x = CudaTensor(pointer, shape, dtype, device, None)
        y = x if self.passes_through else CudaTensor.empty(shape, dtype, GPU)
        if self.has_graphs and (graph := run_options.get_run_config_entry("gpu_graph_id")) != "-1":
            x, y = self.graphs.setdefault(graph, (x, y))
        if not self.passes_through:
            y.write(-on_host(x))
        value = SimpleNamespace(memory=y, data_ptr=lambda: y.pointer, shape=lambda: list(y.shape))
        value.element_type = lambda: number
        binding.get_outputs.return_value = [value]


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr(gpu, "open_session", (session := Session()).open)
    yield session
    session.graphs.clear()


@pytest.fixture
def opened(load, session):
    with ExitStack() as stack:

        def opened(*config):
            model = load(*config)
            model.config.optimization.input_pinned_memory.enable = True
            model.config.optimization.output_pinned_memory.enable = True
            return stack.enter_context(open_instance(instance_context(model, device_id=GPU)))

        yield opened


def batch(*values, on_device=False):
    requests = [Caller(x=np.empty(each.shape)) for each in values]
    for request, each in zip(requests, values, strict=True):
        request.inputs["x"], request.device_outputs = each, on_device
    return Batch(requests, layout())


def run(instance, *values, on_device=False):
    instance.execute(requests := batch(*values, on_device=on_device))
    return [request.answers.pop()["y"] for request in requests]


def logged(line):
    return LOG.read_text().splitlines().count(line)


@pytest.mark.parametrize("on_device", [True, False])
def test_an_input_on_the_gpu_is_read_in_place(opened, session, on_device):
    x = CudaTensor.copy_of(VALUES, GPU)
    [y] = run(opened(SERIAL), x, on_device=on_device)
    assert session.inputs == [("cuda", x.pointer)]
    assert isinstance(y, CudaTensor) == on_device
    np.testing.assert_array_equal(on_host(y), -VALUES)


@pytest.mark.parametrize(("device", "start"), [(0, 0), (GPU, 1)])
def test_an_input_that_is_on_another_gpu_or_unaligned_is_copied(opened, device, start):
    [y] = run(opened(SERIAL), CudaTensor.copy_of(VALUES, device).rows(start, 4))
    np.testing.assert_array_equal(y, -VALUES[start:])


@pytest.mark.parametrize("on_device", [True, False])
def test_a_batch_is_joined_and_divided_on_the_gpu(opened, on_device):
    parts = VALUES[:1], CudaTensor.copy_of(VALUES[1:], GPU)
    for x, y in zip(parts, run(opened(SERIAL), *parts, on_device=on_device), strict=True):
        assert isinstance(y, CudaTensor) == on_device
        np.testing.assert_array_equal(on_host(y), -on_host(x))


def test_an_input_that_only_the_cpu_reads_is_not_uploaded(opened, session):
    session.input_memory = "Cpu"
    np.testing.assert_array_equal(run(opened(SERIAL), VALUES.T)[0], -VALUES.T)
    assert session.inputs[0][0] == "cpu"


def test_an_output_that_is_an_input_outlives_the_inputs_memory(opened, session):
    session.passes_through, instance = True, opened(SERIAL)
    answers = [run(instance, VALUES + number, on_device=True)[0] for number in range(3)]
    for number, y in enumerate(answers):
        np.testing.assert_array_equal(y.to_host(), VALUES + number)


def test_varying_batches_allocate_nothing_once_they_have_settled(opened):
    instance = opened(SERIAL)
    for _ in range(2):
        LOG.write_text("")
        for count in range(1, 9):
            run(instance, *[np.ones((count, 1000), np.float32)] * count)
            gc.collect()  # The mocks hold their outputs in cycles.
    # The double makes one of the two copies each way.
    assert set(LOG.read_text().splitlines()) == {"copy up", "copy down"}
    assert logged("copy up") == logged("copy down") == 2 * 8


def test_the_next_batches_are_uploaded_while_one_computes(opened, session):
    instance, batches = opened(), [batch(VALUES + number) for number in range(3)]

    async def overlap():
        session.gate.clear()
        running = asyncio.gather(*map(instance.execute, batches))
        await asyncio.to_thread(wait_until, lambda: logged("copy up") == 3, "three uploads")
        session.gate.set()
        await running

    asyncio.run(overlap())
    for number, (request,) in enumerate(batches):
        np.testing.assert_array_equal(request.answers.pop()["y"], -VALUES - number)
    assert len(session.threads) == 1


@pytest.mark.parametrize("on_device", [True, False])
def test_each_shape_has_a_cuda_graph_up_to_a_limit(opened, session, on_device):
    instance, random = opened(GRAPHS), np.random.default_rng(0)
    given = [random.random((rows % 40 + 1, 2), np.float32) for rows in range(80)]
    answers = [run(instance, x, on_device=on_device)[0] for x in given]
    for x, y in zip(given, answers, strict=True):
        np.testing.assert_array_equal(on_host(y), -x)
    assert len(session.graphs) == gpu.MOST_GRAPHS


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [({"can_have_graphs": False}, "not all nodes"), ({"input_memory": "Cpu"}, "'x' is read")],
)
def test_a_model_that_cannot_have_graphs_runs_without(opened, session, caplog, obstacle, words):
    vars(session).update(obstacle)
    np.testing.assert_array_equal(run(opened(GRAPHS, SERIAL), VALUES)[0], -VALUES)
    assert not session.has_graphs
    assert f"has no CUDA graphs: {words}" in caplog.text
