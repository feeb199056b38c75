"""An engine in the test's process, and a backend that records what is asked of it."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.backend import API_VERSION, InferRequest, ServingError, hookimpl
from tritoncore.engine import Engine
from tritoncore.settings import Settings

TENSORS = takes("IN", "INT32", [1]), gives("OUT", "INT32", [1])


def adder(repository, name, amount, *config, versions=(1,)):
    """A model that adds the number in its version's file `amount`."""
    lines = 'backend: "adder"', *TENSORS, *config
    return write_model(repository, name, *lines, files={"amount": str(amount)}, versions=versions)


def pipeline(repository, name, *steps):
    """An ensemble that chains its steps, each a name or (name, version)."""
    names = ["IN", *(f"t{index}" for index in range(1, len(steps))), "OUT"]
    blocks = []
    for index, step in enumerate(steps):
        model, version = (step, -1) if isinstance(step, str) else step
        blocks.append(
            f'step {{ model_name: "{model}" model_version: {version} '
            f'input_map {{ key: "IN" value: "{names[index]}" }} '
            f'output_map {{ key: "OUT" value: "{names[index + 1]}" }} }}'
        )
    scheduling = f"ensemble_scheduling {{ {' '.join(blocks)} }}"
    return write_model(repository, name, 'platform: "ensemble"', *TENSORS, scheduling)


class Adder:
    """The backend. `before[event]` is called ahead of an event, to hold it up or make it fail."""

    API_VERSION = API_VERSION

    def __init__(self):
        self.events = []
        self.before = {}
        self.folders = {}
        self.batches = defaultdict(list)
        self.gates = []

    def hold(self, event):
        gate = threading.Event()
        self.gates.append(gate)
        self.before[event] = lambda: gate.wait(TIMEOUT)
        return gate

    def wait_for(self, event, count=1):
        wait_until(lambda: self.events.count(event) >= count, event)

    def _note(self, event):
        self.events.append(event)
        self.before.get(event, lambda: None)()

    @hookimpl
    @contextmanager
    def tritoncore_model(self, model):
        amount = int((model.directory / "amount").read_text())
        self.services = model.backend.services
        self.folders[model.name] = model.directory.parent
        self._note(f"load {model.name}+{amount}")
        try:
            yield amount
        finally:
            self._note(f"unload {model.name}+{amount}")

    @hookimpl
    @contextmanager
    def tritoncore_instance(self, instance):
        name, amount = instance.model.name, instance.model.state

        def execute(requests):
            self.batches[instance.name].append([request.inputs for request in requests])
            self._note(f"execute {name}+{amount}")
            for request in requests:
                request.respond({"OUT": request.inputs["IN"] + amount})

        self._note(f"open {instance.name}")
        yield SimpleNamespace(execute=execute)
        self._note(f"close {instance.name}")


class Harness:
    def __init__(self, loop, settings, backends):
        self.loop = loop
        self.backend = Adder()
        self.engine = self.call(Engine, Settings(**settings), {"adder": self.backend, **backends})
        self.starting = self.spawn(self.engine.start())
        self._stopped = False

    def spawn(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def call(self, function, *args):
        async def on_loop():
            return function(*args)

        return self.spawn(on_loop()).result(TIMEOUT)

    def stop(self):
        for gate in self.backend.gates:
            gate.set()
        if not self._stopped:
            self._stopped = True
            self.spawn(self.engine.stop()).result(TIMEOUT)

    def load(self, name, config=None, files=None):
        self.spawn(self.engine.load_model(name, config, files)).result(TIMEOUT)

    def unload(self, name, dependents=False):
        self.spawn(self.engine.unload_model(name, dependents)).result(TIMEOUT)

    @property
    def ready(self):
        return self.call(lambda: self.engine.ready)

    def is_ready(self, name, version=""):
        return self.call(self.engine.is_model_ready, name, version)

    def index(self, name):
        rows = self.spawn(self.engine.repository.index()).result(TIMEOUT)
        return [row for row in rows if row["name"] == name]

    def states(self, name):
        return {row.get("version"): row.get("state") for row in self.index(name)}

    def send(self, name, version="", value=(0,), **fields):
        """A future for the model's answer, which for the value 0 is its amount."""
        future = Future()

        def finish(response):
            if response.error:
                future.set_exception(response.error)
            else:
                future.set_result(response.outputs["OUT"].item())

        request = InferRequest(name, {"IN": np.array(value, np.int32)}, version, **fields)
        try:
            self.call(self.engine.submit, request, finish)
        except ServingError as error:
            future.set_exception(error)
        return future

    def infer(self, *args, **fields):
        return self.send(*args, **fields).result(TIMEOUT)
