"""An embedded server whose models are made of functions written in the tests."""

import inspect
import itertools
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import wait_until
from tritoncore import Server, ServingError
from tritoncore.ipc.portable.strings import MOST_INLINE

DECOUPLED = "model_transaction_policy { decoupled: true }"
SIGNATURE = takes("X", "INT64", [-1]), gives("Y", "INT64", [-1])
STRINGS = takes("X", "BYTES", [-1, -1]), gives("Y", "BYTES", [-1, -1])
_PRELUDE = """\
import json, os, signal, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb
import kit
"""


def model_files(*methods):
    """Methods may use only the modules of the prelude, and asyncio."""
    body = "\n".join(textwrap.dedent(inspect.getsource(method)) for method in methods)
    prelude = _PRELUDE + "import asyncio\n" * ("asyncio" in body)
    return {
        "model.py": f"{prelude}\nclass TritonPythonModel:\n{textwrap.indent(body, '    ')}",
        "kit.py": Path(__file__).with_name("kit.py").read_text(),
    }


def numbers(*values):
    return {"X": np.array(values, np.int64)}


def many_strings():
    """The most that a message carries, one more, and many slices' worth."""
    for shape in [(2, MOST_INLINE // 2), (1, MOST_INLINE + 1), (7, 9001)]:
        items = [b"\0" * (n % 3) + str(n).encode() * (n % 5) for n in range(shape[0] * shape[1])]
        yield np.array(items, object).reshape(shape)


@contextmanager
def refused(*words, code=None):
    with pytest.raises(ServingError) as refusal:
        yield
    for word in words:
        assert word in refusal.value.message
    assert code in (None, refusal.value.code)


class Model:
    def __init__(self, lab, name):
        self.name = name
        self.folder = lab.repository / name / "1"
        self._lab = lab

    def __call__(self, *values, **options):
        return self.infer(numbers(*values), **options).outputs["Y"].tolist()

    def infer(self, inputs, **options):
        return self._lab.server.infer(self.name, inputs, **options)

    def submit(self, *values, **options):
        return self._lab.pool.submit(self, *values, **options)

    def stream(self, *values, **options):
        for response in self._lab.server.stream(self.name, numbers(*values), **options):
            yield response.outputs["Y"]

    def open(self, gate):
        (self.folder / f"{gate}.gate").touch()

    def notes(self, topic):
        path = self.folder / f"{topic}.notes"
        return path.read_text().splitlines() if path.exists() else []

    def wait_for(self, topic, count=1):
        wait_until(lambda: len(self.notes(topic)) >= count, f"{count} notes on {topic}")
        return self.notes(topic)

    def is_ready(self):
        return self._lab.server.is_model_ready(self.name)

    def pending(self):
        start = f'nv_inference_pending_request_count{{model="{self.name}"'
        lines = self._lab.server.metrics().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(start))


class Lab:
    def __init__(self, repository, **settings):
        self.repository = repository
        self.server = Server(
            repository, model_control_mode="explicit", model_drain_timeout_secs=2, **settings
        )
        self.pool = ThreadPoolExecutor(16)
        self._names = (f"model{number}" for number in itertools.count())
        self._loaded = []

    def __enter__(self):
        self.server.__enter__()
        return self

    def __exit__(self, *_):
        self.server.__exit__()
        self.pool.shutdown()

    def write(self, *parts, name=None, signature=SIGNATURE, files=None, backend="python"):
        """Each part is a method or a line of the config."""
        name = name or next(self._names)
        methods = [part for part in parts if not isinstance(part, str)]
        config = [f'backend: "{backend}"', *signature, *(p for p in parts if isinstance(p, str))]
        files = {**(model_files(*methods) if methods else {}), **(files or {})}
        write_model(self.repository, name, *config, files=files)
        return Model(self, name)

    def load(self, *parts, keep=False, **options):
        model = self.write(*parts, **options)
        self.server.load_model(model.name)
        if not keep:
            self._loaded.append(model.name)
        return model

    def unload_all(self):
        while self._loaded:
            self.server.unload_model(self._loaded.pop())
