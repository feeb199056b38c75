"""Models of the `scripted` backend that run in hosts, made of functions written in the tests."""

import inspect
import itertools
import textwrap
from pathlib import Path

from tests.python_backend.lab import Lab
from tests.support.repository import parameter

SHARED, OWN, IN_SERVER = (parameter("tritoncore.process", w) for w in ("shared", "own", "server"))
_KIT = Path(__file__).with_name("kit.py").read_text()
_PRELUDE = """\
import asyncio, os, runpy, signal, threading, time, types
import numpy as np
from tritoncore.backend import Code, InferRequest, ServingError
folder = instance.model.directory
kit = types.SimpleNamespace(**runpy.run_path(str(folder / "kit.py")))
kit.note("opened", os.getpid())
if kit.is_open("broken"):
    raise OSError("the disk is gone")
if kit.is_open("fatal"):
    os.kill(os.getpid(), signal.SIGKILL)
if kit.is_open("slow"):
    kit.wait_at("opening")
"""


class HostLab(Lab):
    """The backend's default is "shared", as an operator would set it for a third party's."""

    def __init__(self, repository, **settings):
        config = {"scripted": {"tritoncore.process": "shared"}}
        super().__init__(repository, **{"backend_config": config, **settings})

    def write(self, *parts, **options):
        functions = [part for part in parts if not isinstance(part, str)]
        sources = (textwrap.dedent(inspect.getsource(function)) for function in functions)
        files = {"script.py": "\n".join(itertools.chain([_PRELUDE], sources)), "kit.py": _KIT}
        lines = [part for part in parts if isinstance(part, str)]
        return super().write(*lines, files=files, backend="scripted", **options)
