"""Load, cancellations, reloads, and killed workers and hosts: `pytest -m slow -s tests/soak`.

It runs for SOAK_SECONDS (600 by default), after a warm-up of a tenth as long.
"""

import itertools
import json
import os
import random
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.onnx_backend.graphs import graph
from tests.scheduling.rig import DECOUPLED, TENSORS, instances, step
from tests.support.repository import parameter, write_model
from tests.support.waiting import TIMEOUT, wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
MODEL = """
import json
import triton_python_backend_utils as pb_utils

def answer(array):
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", array)])

class TritonPythonModel:
    def initialize(self, args):
        self.execute_one = getattr(self, args["model_name"])
        self.decoupled = args["model_name"] == "repeat"

    def execute(self, requests):
        responses = [self.execute_one(each, each.inputs()[0]) for each in requests]
        return None if self.decoupled else responses

    def echo(self, request, tensor):
        return answer(tensor.as_numpy())

    def caller(self, request, tensor):
        return pb_utils.InferenceRequest(
            model_name="echo", inputs=[tensor], requested_output_names=["OUT"]
        ).exec()

    def repeat(self, request, tensor):
        sender = request.get_response_sender()
        for _ in range(5):
            sender.send(answer(tensor.as_numpy()))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
BATCHING = "max_batch_size: 8", "dynamic_batching {}"
PYTHON_MODELS = {
    "echo": (*BATCHING, instances(2)),
    "caller": BATCHING,
    "repeat": ("max_batch_size: 1", DECOUPLED),
}
ONNX_MODELS = "identity", "identity_too"
IDENTITY = "g (int32[n,m] IN) => (int32[n,m] OUT) { OUT = Identity(IN) }"


def write_python_model(repository, name, edition=0):
    config = 'backend: "python"', *TENSORS, *PYTHON_MODELS[name], parameter("edition", edition)
    write_model(repository, name, *config, files={"model.py": MODEL})


def grpc_request(model, array, **fields):
    inputs = [{"name": "IN", "datatype": "INT32", "shape": array.shape}]
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=inputs, raw_input_contents=[array.tobytes()], **fields
    )


class Storm:
    """Each `once_*` method is one actor's turn."""

    def __init__(self, server, channel):
        self.server = server
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self.outcomes = Counter()
        self.editions = itertools.count(1)
        self.stop = threading.Event()
        # A worker that dies in `initialize` rightly fails its load, so kills wait for reloads.
        self.meddling = threading.Lock()

    def blow(self, seconds):
        actors = [getattr(self, name) for name in dir(self) if name.startswith("once_")]

        def repeat(actor):
            chance = random.Random(actor.__name__)
            try:
                while not self.stop.is_set():
                    actor(chance)
            finally:
                self.stop.set()

        self.stop.clear()
        with ThreadPoolExecutor(len(actors)) as pool:
            runs = [pool.submit(repeat, actor) for actor in actors]
            self.stop.wait(seconds)
            self.stop.set()
        for run in runs:
            run.result()

    def failed(self, message):
        assert "SIGKILL" in message, f"only a killed process may fail a request: {message}"
        self.outcomes["failed with its process"] += 1

    def once_http(self, chance):
        model, value = chance.choice(["echo", "caller", "chain"]), chance.randrange(1 << 30)
        tensor = {"name": "IN", "datatype": "INT32", "shape": [1, 1], "data": [value]}
        response = self.server.request(
            "POST", f"/v2/models/{model}/infer", json={"inputs": [tensor]}
        )
        if not response.ok:
            return self.failed(response.json()["error"])
        assert response.json()["outputs"][0]["data"] == [value]
        self.outcomes["answered"] += 1
        return None

    def once_onnx(self, chance):
        tensor = {"name": "logits", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}
        response = self.server.request(
            "POST", "/v2/models/softmax/infer", json={"inputs": [tensor]}
        )
        if not response.ok:
            return self.failed(response.json()["error"])
        assert response.json()["outputs"][0]["data"] == [0.5, 0.5]
        self.outcomes["answered"] += 1
        return None

    def once_http_that_leaves(self, chance):
        body = json.dumps(
            {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1, 1], "data": [1]}]}
        )
        text = f"POST /v2/models/chain/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        with socket.create_connection(("127.0.0.1", self.server.ports["http"])) as connection:
            connection.sendall(text.encode()[: chance.choice([None, -10])])
        self.outcomes["left"] += 1
        self.stop.wait(0.02)

    def once_grpc_burst(self, chance):
        calls = []
        for _ in range(16):
            array = np.full((1, chance.choice([1, 1, 50_000])), chance.randrange(1 << 30), np.int32)
            request = grpc_request(chance.choice(["echo", "caller", "chain", *ONNX_MODELS]), array)
            calls.append((self.stub.ModelInfer.future(request, TIMEOUT), array))
        for call, array in calls:
            if chance.random() < 0.2 and call.cancel():
                self.outcomes["cancelled"] += 1
            elif call.exception():
                self.failed(call.details())
            else:
                assert call.result().raw_output_contents[0] == array.tobytes()
                self.outcomes["answered"] += 1

    def once_grpc_stream(self, chance):
        final = {"triton_enable_empty_final_response": {"bool_param": True}}
        arrays = {str(n): np.full((1, 1), n, np.int32) for n in range(8)}
        models = ["repeat", "stream_chain"]
        sent = [
            grpc_request(chance.choice(models), a, id=n, parameters=final)
            for n, a in arrays.items()
        ]
        call = self.stub.ModelStreamInfer(iter(sent), TIMEOUT)
        if chance.random() < 0.3:
            next(call)
            call.cancel()
            self.outcomes["cancelled"] += len(sent)
            return
        parts, ended = Counter(), []
        for message in call:
            response = message.infer_response
            assert response.id not in ended
            if message.error_message:
                self.failed(message.error_message)
                ended.append(response.id)
                continue
            if response.outputs:
                assert response.raw_output_contents[0] == arrays[response.id].tobytes()
                parts[response.id] += 1
            if response.parameters["triton_final_response"].bool_param:
                assert parts[response.id] == 5
                ended.append(response.id)
                self.outcomes["answered"] += 1
        assert sorted(ended) == sorted(arrays)

    def once_reload(self, chance):
        name = chance.choice([*PYTHON_MODELS, *ONNX_MODELS, "softmax"])
        with self.meddling:
            if name not in PYTHON_MODELS:
                (self.server.repository / name / "1/model.onnx").touch()
            else:
                write_python_model(self.server.repository, name, next(self.editions))
            response = self.server.request("POST", f"/v2/repository/models/{name}/load")
        assert response.ok, response.text
        self.outcomes["reloads"] += 1
        self.stop.wait(2)

    def once_kill(self, chance):
        kind = (
            "hosts"
            if self.outcomes["hosts killed"] < self.outcomes["workers killed"]
            else "workers"
        )
        with self.meddling, suppress(psutil.NoSuchProcess, IndexError):
            chance.choice(children(self.server)[kind]).kill()
            self.outcomes[f"{kind} killed"] += 1
        self.stop.wait(3)


def children(server):
    found = {"hosts": [], "workers": []}
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            found["hosts" if "ipc.host" in " ".join(child.cmdline()) else "workers"].append(child)
    return found


def at_rest(server):
    """Waits for the gauges to return to 0, and measures what the server's process holds."""
    gauges = (
        "nv_inference_pending_request_count",
        "tritoncore_unfinished_requests",
        "tritoncore_held_bytes",
    )
    wait_until(lambda: not any(map(server.metric, gauges)), "the gauges to read 0")
    process = psutil.Process(server.process.pid)
    # A load brings a model that has been given a host of its own back to the shared one.
    for name in (*ONNX_MODELS, "softmax"):
        (server.repository / name / "1/model.onnx").touch()
        assert server.request("POST", f"/v2/repository/models/{name}/load").ok
    wait_until(lambda: [*map(len, children(server).values())] == [1, 4], "a host and four workers")
    wait_until(lambda: server.request("GET", "/v2/health/ready").ok, "the server to be ready")
    # A worker's buffers are kept for reuse, so their number depends on its age.
    links = [link.readlink() for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.exists()]
    descriptors = sum("memfd" not in str(link) for link in links)
    memory = process.memory_info()
    return {
        "descriptors": descriptors,
        "buffers": len(links) - descriptors,
        "threads": process.num_threads(),
        "private MB": (memory.rss - memory.shared) >> 20,
    }


@pytest.mark.slow
@pytest.mark.timeout(2 * SECONDS + 300)
def test_every_request_ends_once_and_nothing_is_left_behind(launch, tmp_path):
    for name in PYTHON_MODELS:
        write_python_model(tmp_path, name)
    for name in ONNX_MODELS:
        write_model(tmp_path, name, files=graph(IDENTITY))
    for name, first in (("chain", "caller"), ("stream_chain", "repeat")):
        steps = step(first, {"IN": "IN"}, {"OUT": "x"}), step("echo", {"IN": "x"}, {"OUT": "OUT"})
        scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }}"
        write_model(
            tmp_path, name, 'platform: "ensemble"', "max_batch_size: 1", *TENSORS, scheduling
        )
    shutil.copytree(Path(__file__).parents[2] / "examples/quickstart/softmax", tmp_path / "softmax")
    server = launch(tmp_path, "--model-control-mode=explicit", "--load-model=*")

    with grpc.insecure_channel(server.grpc) as channel:
        storm = Storm(server, channel)
        storm.blow(SECONDS / 10)
        before = at_rest(server)
        storm.blow(SECONDS)
        after = at_rest(server)
    print(f"\n{dict(storm.outcomes)}\nbefore: {before}\nafter:  {after}")
    assert storm.outcomes["failed with its process"] and storm.outcomes["reloads"]
    assert storm.outcomes["hosts killed"] and storm.outcomes["workers killed"]
    slack = {"descriptors": 4, "buffers": 64, "threads": 6, "private MB": 20}
    assert {key: after[key] for key in slack if after[key] > before[key] + slack[key]} == {}
