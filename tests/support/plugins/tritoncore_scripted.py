"""The tests' in-process backend, `scripted`. It enters by an entry point, like any other.

A model's `script.py` defines `execute(requests)`, and perhaps `close()`; it sees its
InstanceContext as `instance`. Without a script the model returns each input IN... as OUT...
"""

import runpy
from contextlib import contextmanager
from types import SimpleNamespace

from tritoncore.backend import hookimpl

API_VERSION = 1


def identity(requests):
    for request in requests:
        inputs = request.inputs.items()
        request.respond({name.replace("IN", "OUT", 1): tensor for name, tensor in inputs})


@hookimpl
@contextmanager
def tritoncore_instance(instance):
    script = instance.model.directory / "script.py"
    names = runpy.run_path(str(script), {"instance": instance}) if script.exists() else {}
    yield SimpleNamespace(execute=names.get("execute", identity))
    if "close" in names:
        names["close"]()
