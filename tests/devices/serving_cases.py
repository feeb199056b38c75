"""Device tensors through a real server, with this process as a client that has GPU memory.

test_cuda.py runs these on the stand-in driver, and tests/gpu on a real GPU.
"""

import base64
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as grpc

from tests.devices.serving import Session
from tests.support.repository import gives, parameter, takes
from tests.support.waiting import wait_until
from tritoncore.backend.cuda import CudaTensor, gpu_info
from tritoncore.devices.gpus import inventory

LOG = Path(os.environ["STANDIN_LOG"]) if "STANDIN_LOG" in os.environ else None
VALUES = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
SIGNATURE = ("max_batch_size: 4", takes("X", "FP32", [3]), gives("Y", "FP32", [3]))
ON_THE_DEVICE = parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")

PYTHON_MODEL = """
import json, os
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(request, "X") for request in requests]
        return [pb_utils.InferenceResponse([self.answer(x)]) for x in inputs]

    def answer(self, x):
        BODY
"""
KEEPER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        x, was = (pb_utils.get_input_tensor_by_name(requests[0], name) for name in ("X", "WAS"))
        stayed = pb_utils.Tensor("Y", np.array([not was.is_cpu()]))
        return [pb_utils.InferenceResponse([stayed, pb_utils.Tensor.from_dlpack("NOW", x)])]
"""
PASS_ON = "assert not x.is_cpu(); return pb_utils.Tensor.from_dlpack('Y', x.to_dlpack())"


def driver_events():
    return Counter(LOG.read_text().splitlines()) if LOG else Counter()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Session(tmp_path_factory.mktemp("server"), None, "--allow-client-shm=true") as session:
        yield session
    assert not [line for line in driver_events() if line.startswith("violation")]


@pytest.fixture
def region(server):
    """Room for an input and then an output, registered as "region"."""
    memory = CudaTensor.copy_of(np.concatenate([VALUES, VALUES * 0]), 0)
    register(server, memory.export_ipc()[0], memory.nbytes)
    yield memory
    server.post("/v2/cudasharedmemory/unregister")


def register(server, handle, size, device_id=0):
    raw = {"b64": base64.b64encode(handle).decode()}
    body = {"raw_handle": raw, "device_id": device_id, "byte_size": size}
    server.post("/v2/cudasharedmemory/region/region/register", json=body)


def infer_in_place(server, name, region, offset=VALUES.nbytes):
    where = {"shared_memory_region": "region", "shared_memory_byte_size": VALUES.nbytes}
    request = {
        "inputs": [{"name": "X", "datatype": "FP32", "shape": [2, 3], "parameters": where}],
        "outputs": [{"name": "Y", "parameters": {**where, "shared_memory_offset": offset}}],
    }
    server.post(f"/v2/models/{name}/infer", json=request)
    return region.rows(2, 4).to_host()


def load_python(server, body, *config, group="gpus: 0"):
    files = {"model.py": PYTHON_MODEL.replace("BODY", body)}
    groups = f"instance_group {{ kind: KIND_GPU {group} }}"
    return server.load('backend: "python"', groups, *(config or SIGNATURE), files=files)


@pytest.fixture(scope="module")
def negate(server):
    script = "def execute(batch): batch.run(lambda inputs: {'Y': -inputs['X']})"
    return server.load('backend: "scripted"', *SIGNATURE, files={"script.py": script})


@pytest.fixture(scope="module")
def pass_on(server):
    return load_python(server, PASS_ON, *SIGNATURE, ON_THE_DEVICE)


def test_a_cpu_model_reads_and_writes_cuda_shared_memory(server, negate, region):
    status = server.process.request("GET", "/v2/cudasharedmemory/status").json()
    assert status == [{"name": "region", "device_id": 0, "byte_size": 48}]
    np.testing.assert_array_equal(infer_in_place(server, negate, region), -VALUES)
    with server.refused("region"):
        infer_in_place(server, negate, region, offset=25)


def test_cuda_shared_memory_over_grpc(server, negate):
    memory = CudaTensor.copy_of(np.concatenate([VALUES, VALUES]), 0)
    given, wanted = grpc.InferInput("X", [2, 3], "FP32"), grpc.InferRequestedOutput("Y")
    given.set_shared_memory("rpc", 24)
    wanted.set_shared_memory("rpc", 24, 24)
    before = driver_events()["unmapping"]
    with grpc.InferenceServerClient(server.process.grpc) as client:
        client.register_cuda_shared_memory("rpc", base64.b64encode(memory.export_ipc()[0]), 0, 48)
        client.infer(negate, [given], outputs=[wanted])
        client.unregister_cuda_shared_memory("rpc")
    np.testing.assert_array_equal(memory.rows(2, 4).to_host(), -VALUES)
    if LOG:
        wait_until(lambda: driver_events()["unmapping"] > before, "the region to close", 10)


def test_bad_regions_are_refused(server):
    memory = CudaTensor.copy_of(VALUES, 0)
    handle, _ = memory.export_ipc()
    for arguments, words in [
        ((handle, 1 << 40), "its allocation has"),
        ((handle, 24, 99), "no GPU 99"),
        ((handle[:10], 24), "64 bytes"),
        ((bytes(64), 24), "cannot be opened"),
    ]:
        with server.refused(words):
            register(server, *arguments)


def test_python_gets_host_inputs_unless_it_asks(server, region):
    name = load_python(server, "assert x.is_cpu(); return pb_utils.Tensor('Y', x.as_numpy() + 1)")
    np.testing.assert_array_equal(infer_in_place(server, name, region), VALUES + 1)


def test_as_numpy_copies_a_device_tensor_to_the_host(server, region):
    body = "assert not x.is_cpu(); return pb_utils.Tensor('Y', x.as_numpy() + 1)"
    name = load_python(server, body, *SIGNATURE, ON_THE_DEVICE)
    np.testing.assert_array_equal(infer_in_place(server, name, region), VALUES + 1)


def test_dlpack_tensors_stay_on_the_gpu_through_python_steps(server, pass_on, region):
    name = server.load_chain(pass_on, pass_on)
    before = driver_events()
    np.testing.assert_array_equal(infer_in_place(server, name, region), VALUES)
    copies = driver_events() - before
    # The one copy down is this process reading the result.
    assert (copies["copy up"], copies["copy down"]) == (0, 1 if LOG else 0)


def test_python_steps_that_have_settled_allocate_and_map_nothing(server, pass_on, region):
    name = server.load_chain(pass_on, pass_on)

    def is_settled():
        before = driver_events()
        for _ in range(10):
            np.testing.assert_array_equal(infer_in_place(server, name, region), VALUES)
        seen = driver_events() - before
        # A worker waits for its own process twice: in `from_dlpack`, and before it reads.
        return seen.keys() <= {"copy across", "copy down", "device-wide wait"} and (
            seen["device-wide wait"] <= 10 * 2 * 2
        )

    wait_until(is_settled, "ten requests that cost nothing")


def test_a_python_models_state_stays_on_the_gpu(server, region):
    state = 'state { input_name: "WAS" output_name: "NOW" data_type: TYPE_FP32 dims: [2, 3] }'
    config = takes("X", "FP32", [2, 3]), gives("Y", "BOOL", [1]), ON_THE_DEVICE
    group, sequences = (
        "instance_group { kind: KIND_GPU gpus: 0 }",
        f"sequence_batching {{ {state} }}",
    )
    name = server.load('backend: "python"', group, sequences, *config, files={"model.py": KEEPER})
    where = {"shared_memory_region": "region", "shared_memory_byte_size": VALUES.nbytes}
    x = {"name": "X", "datatype": "FP32", "shape": [2, 3], "parameters": where}
    for step in range(3):
        flags = {"sequence_id": 1, "sequence_start": step == 0, "sequence_end": step == 2}
        answer = server.post(f"/v2/models/{name}/infer", json={"inputs": [x], "parameters": flags})
        assert answer.json()["outputs"][0]["data"] == [step > 0]


def test_a_device_output_reaches_a_cpu_step(server, pass_on, negate, region):
    name = server.load_chain(pass_on, negate)
    np.testing.assert_array_equal(infer_in_place(server, name, region), -VALUES)


@pytest.mark.parametrize("isolated", ["false", "true"])
def test_a_device_tensor_reaches_a_worker_on_another_gpu(server, pass_on, region, isolated):
    isolation = parameter("tritoncore.isolate_gpu", isolated)
    body = "return pb_utils.Tensor.from_dlpack('Y', x.to_dlpack())"
    last = f"gpus: {len(inventory().gpus) - 1}"
    far = load_python(server, body, *SIGNATURE, ON_THE_DEVICE, isolation, group=last)
    name = server.load_chain(pass_on, far)
    np.testing.assert_array_equal(infer_in_place(server, name, region), VALUES)


@pytest.mark.parametrize("isolated", [False, True])
def test_a_python_instance_is_told_its_gpu(server, isolated):
    gpu = gpu_info(len(inventory().gpus) - 1)
    facts = "self.args['model_instance_device_id'], os.environ.get('CUDA_VISIBLE_DEVICES')"
    name = load_python(
        server,
        f"return pb_utils.Tensor('Y', np.array([json.dumps([{facts}])], object))",
        takes("X", "FP32", [2, 3]),
        gives("Y", "BYTES", [1]),
        parameter("tritoncore.isolate_gpu", str(isolated).lower()),
        group=f"gpus: {gpu.ordinal}",
    )
    shared = [str(gpu.ordinal), os.environ.get("CUDA_VISIBLE_DEVICES")]
    told = json.loads(server.infer(name, X=VALUES)["Y"][0])
    assert told == (["0", gpu.uuid] if isolated else shared)


def test_the_log_and_the_metrics_name_each_gpu(server):
    for gpu in inventory().gpus:
        assert gpu.describe() in server.process.log()
        assert server.process.metric("nv_gpu_memory_total_bytes", gpu_uuid=gpu.uuid) > 0
