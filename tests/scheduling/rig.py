"""An embedded server whose models are functions of the test, with gates and a journal."""

import queue
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore import Server
from tritoncore.backend import API_VERSION, InferRequest, hookimpl

DECOUPLED = "model_transaction_policy { decoupled: true }"
TENSORS = takes("IN", "INT32", [-1]), gives("OUT", "INT32", [-1])


def value_of(request):
    return int(request.inputs["IN"].flat[0])


def row(*values):
    return np.array([values], np.int32)


def instances(count, extra=""):
    return f"instance_group {{ kind: KIND_CPU count: {count} {extra} }}"


def step(model, inputs, outputs):
    maps = [
        f'{kind} {{ key: "{key}" value: "{value}" }}'
        for kind, mapping in (("input_map", inputs), ("output_map", outputs))
        for key, value in mapping.items()
    ]
    return f'step {{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}'


def echo(requests):
    for request in requests:
        request.respond({"OUT": request.inputs["IN"]})


class Reader:
    """The caller's end of one request."""

    def __init__(self, rig):
        self.rig = rig
        self.call = None
        self.responses = []
        self._unread = queue.SimpleQueue()

    def on_response(self, response):
        self.responses.append(response)
        self._unread.put(response)

    @property
    def ended(self):
        return any(response.final for response in self.responses)

    def read(self):
        response = self._unread.get(timeout=TIMEOUT)
        if not response.final:
            self.rig.on_loop(lambda engine: self.call.mark_read())
        return response

    def values(self):
        """Reads to the end, and gives the first element of each response's OUT."""
        values = []
        while True:
            response = self.read()
            assert response.error is None, response.error
            if response.outputs:
                values.append(int(response.outputs["OUT"].flat[0]))
            if response.final:
                return values

    def error(self):
        while not (response := self.read()).final:
            pass
        assert response.error, response
        return response.error

    def cancel(self):
        self.rig.on_loop(lambda engine: self.call.cancel())


class Rig:
    API_VERSION = API_VERSION

    def __init__(self, folder):
        self.folder = folder
        self.server = None
        self.batches = defaultdict(list)
        self.contexts = defaultdict(list)
        self._functions = {}
        self._gates = {}

    @hookimpl
    @contextmanager
    def tritoncore_instance(self, instance):
        name = instance.model.name
        function = self._functions[name]
        self.contexts[name].append(instance)

        def execute(requests):
            values = [value_of(request) for request in requests]
            self.batches[name].append(values)
            for value in values:
                self.pass_gate(name, value)
            function(requests)

        yield function if hasattr(function, "execute") else SimpleNamespace(execute=execute)

    def model(self, name, *config, run=echo, max_batch=1, tensors=TENSORS):
        self._functions[name] = run
        lines = 'backend: "rig"', f"max_batch_size: {max_batch}", *tensors, *config
        return write_model(self.folder, name, *lines)

    def ensemble(self, name, *steps, tensors=TENSORS):
        scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }}"
        write_model(
            self.folder, name, 'platform: "ensemble"', "max_batch_size: 1", *tensors, scheduling
        )

    def chain(self, name, *models):
        links = ["IN", *(f"link{n}" for n in range(1, len(models))), "OUT"]
        steps = [step(m, {"IN": links[n]}, {"OUT": links[n + 1]}) for n, m in enumerate(models)]
        self.ensemble(name, *steps)

    def start(self, **settings):
        settings.setdefault("exit_timeout_secs", 2)
        self.server = Server(self.folder, backends={"rig": self}, **settings).__enter__()

    def stop(self):
        self.open_all()
        if self.server:
            self.server.__exit__()

    def on_loop(self, look):
        return self.server._read(look)

    def send(self, model, value, parents=(), window=None, **fields):
        """Returns once the request has been accepted, or raises its refusal."""
        inputs = value if isinstance(value, dict) else {"IN": row(value)}
        reader = Reader(self)
        reader.call = self.on_loop(
            lambda engine: engine.submit(
                InferRequest(model, inputs, **fields),
                reader.on_response,
                window=window or engine.stream_window,
                parents=parents,
            )
        )
        return reader

    def close(self, model, value):
        self._gates[model, value] = threading.Event()

    def open(self, model, value):
        self._gates[model, value].set()

    def open_all(self):
        for gate in self._gates.values():
            gate.set()

    def pass_gate(self, model, value):
        if gate := self._gates.get((model, value)):
            assert gate.wait(TIMEOUT)

    def occupy(self, model, value=0, **fields):
        """Keeps an instance busy until the value's gate is opened."""
        self.close(model, value)
        reader = self.send(model, value, **fields)
        wait_until(lambda: value in self.started(model), f"{model} to start on {value}")
        return reader

    def started(self, model):
        return [value for batch in self.batches[model] for value in batch]

    def metric(self, name, model, label=""):
        lines = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", self.server.metrics(), re.MULTILINE)
        values = [
            float(v) for labels, v in lines if f'model="{model}"' in labels and label in labels
        ]
        assert values, f"no {name} for {model}"
        return sum(values)

    def pending(self, model):
        return self.metric("nv_inference_pending_request_count", model)
