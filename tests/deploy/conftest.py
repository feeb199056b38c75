import shutil
import subprocess
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="session")
def program():
    """These tests are asked for by name, so a missing program fails them rather than skips."""

    def find(name):
        return shutil.which(name) or pytest.fail(f"{name} is not on PATH; see docs/deployment.md")

    return find


@pytest.fixture(scope="module")
def daemon(program, tmp_path_factory):
    """daemon(name, *arguments, env=None) runs a program until the module's tests have ended."""
    with ExitStack() as stack:

        def start(name, *arguments, env=None):
            log = tmp_path_factory.mktemp(name) / "log"
            with log.open("wb") as output:
                process = subprocess.Popen(
                    [program(name), *arguments], stdout=output, stderr=output, env=env
                )
            stack.callback(lambda: print(log.read_text()[-3000:]))
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        yield start
