"""The models that the gRPC tests serve, and a bare client for them."""

import queue
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.tensors import DATATYPES, DTYPES, from_raw, to_raw

SERVICE = "/inference.GRPCInferenceService/"

# Does what its parameters say. It leaves a file "ID.EVENT" beside itself at each step.
PUPPET = """
import json, threading, time
import numpy as np
from tritoncore.errors import invalid

folder = instance.model.directory

def play(request):
    asked, note = request.parameters, lambda event: (folder / f"{request.id}.{event}").touch()
    note("started")
    while asked.get("gated") and not (folder / f"{request.id}.open").exists():
        if request.cancelled:
            note("cancelled")
            break
        time.sleep(0.002)
    for number in range(asked.get("count", 0)):
        request.send({"OUT": np.full(asked.get("size", 1), number, np.int32)})
        if asked.get("size"):
            note(f"sent{number}")
        if request.cancelled:
            note("cancelled")
            break
    if "error" in asked:
        request.fail(invalid(asked["error"]))
    elif "count" in asked:
        request.respond()
    else:
        fields = {"sequence": request.sequence_id, "priority": request.priority}
        request.respond({"OUT": request.inputs["IN"]}, {**asked, **fields})

def execute(requests):
    for request in requests:
        if request.window:
            threading.Thread(target=play, args=[request], daemon=True).start()
        else:
            play(request)
"""


def write_models(repository):
    tensors = takes("IN", "INT32", [-1]), gives("OUT", "INT32", [-1])
    scripted, puppet = 'backend: "scripted"', {"script.py": PUPPET}
    write_model(repository, "echo", scripted, *tensors)
    write_model(
        repository, "puppet", scripted, *tensors, "instance_group { count: 2 }", files=puppet
    )
    decoupled = "model_transaction_policy { decoupled: true }"
    write_model(repository, "talker", scripted, *tensors, decoupled, files=puppet)
    every_type = [
        line
        for name in DTYPES
        for line in (
            takes(f"IN_{name}", name, [-1], "optional: true"),
            gives(f"OUT_{name}", name, [-1]),
        )
    ]
    write_model(repository, "mirror", scripted, *every_type)
    labelled = gives("OUT", "FP32", [3], 'label_filename: "labels.txt"')
    folder = write_model(
        repository, "scores", scripted, "max_batch_size: 4", takes("IN", "FP32", [3]), labelled
    )
    (folder / "labels.txt").write_text("ant\nbee\ncat\n")
    return repository


def wrap(parameters):
    fields = {bool: "bool", int: "int64", float: "double", str: "string", bytes: "bytes"}
    return {name: {f"{fields[type(value)]}_param": value} for name, value in parameters.items()}


def unwrap(parameters):
    return {name: value.ListFields()[0][1] for name, value in parameters.items()}


def request(model, id="", inputs=None, outputs=(), **parameters):
    inputs = inputs or {"IN": np.array([1, 2], np.int32)}
    return service_pb2.ModelInferRequest(
        model_name=model,
        id=id,
        inputs=[
            {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
            for name, array in inputs.items()
        ],
        outputs=outputs,
        raw_input_contents=[bytes(to_raw(array)) for array in inputs.values()],
        parameters=wrap(parameters),
    )


def outputs_of(response):
    return {
        output.name: from_raw(output.name, output.datatype, list(output.shape), raw).tolist()
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


@contextmanager
def refused(code, naming=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert naming in caught.value.details()


class Client:
    def __init__(self, server, credentials=None, options=()):
        self.server = server
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_receive_message_length", -1),
            *options,
        ]
        if credentials:
            self.channel = grpc.secure_channel(server.grpc, credentials, options)
        else:
            self.channel = grpc.insecure_channel(server.grpc, options)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def call(self, method, metadata=(), **fields):
        message = getattr(service_pb2, f"{method}Request")(**fields)
        return getattr(self.stub, method)(message, TIMEOUT, metadata)

    def infer(self, message, **options):
        return self.stub.ModelInfer(message, TIMEOUT, **options)

    def stream(self, metadata=()):
        return Stream(self.stub, metadata)

    def file(self, model, name):
        return Path(self.server.repository, model, "1", name)

    def wait_for(self, model, event):
        wait_until(self.file(model, event).exists, f"{model}'s {event}")

    def open_gate(self, model, id):
        self.file(model, f"{id}.open").touch()


class Stream:
    """A ModelStreamInfer call that reads only when asked to."""

    def __init__(self, stub, metadata):
        self._requests = queue.Queue()
        self.call = stub.ModelStreamInfer(iter(self._requests.get, None), TIMEOUT, metadata)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call.cancel()
        self._requests.put(None)

    def send(self, *messages):
        for message in messages:
            self._requests.put(message)

    def read(self):
        return next(self.call)

    def finish(self):
        self._requests.put(None)
        return list(self.call)
