"""`tritoncore dev`, on a terminal."""

import os
import pty
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import requests

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until

COMMAND = [sys.executable, "-m", "tritoncore", "dev"]
MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        value = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
        {}
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value)])]
"""


def save(models, line):
    tensors = takes("IN", "INT32", [1]), gives("OUT", "INT32", [1])
    write_model(models, "m", *tensors, files={"model.py": MODEL.format(line)})


class Terminal:
    def __init__(self, models):
        self._near, self._far = pty.openpty()
        os.set_blocking(self._near, False)
        ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics")]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._far)
        self.process = subprocess.Popen([*COMMAND, models, *ports], **streams)
        self._unread = ""

    def expect(self, pattern):
        def found():
            with suppress(BlockingIOError):
                self._unread += os.read(self._near, 1 << 16).decode().replace("\r", "")
            return re.search(pattern, self._unread, re.DOTALL)

        match = wait_until(found, pattern)
        self._unread = self._unread[match.end() :]
        return match

    def type(self, line):
        os.write(self._near, line.encode() + b"\n")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._near)
        os.close(self._far)


@pytest.fixture
def terminal(tmp_path):
    save(tmp_path, "value = (")
    terminal = Terminal(tmp_path)
    yield terminal
    terminal.close()


def test_a_model_is_mended_tried_and_debugged_without_a_restart(terminal, tmp_path):
    url = terminal.expect(r"The page is at (\S+)")[1]
    terminal.expect(r"\nm: [^\n]*SyntaxError")
    listening = psutil.Process(terminal.process.pid).net_connections()
    assert [each.laddr.ip for each in listening if each.status == "LISTEN"] == ["127.0.0.1"] * 3

    save(tmp_path, "value = value + 6")
    command = terminal.expect(r"m is ready:\n(.*?)\n\n")[1]

    def run():
        return subprocess.check_output(["sh", "-c", command], text=True, timeout=TIMEOUT)

    assert '"data":[7]' in run()
    save(tmp_path, "value = value.copy(); breakpoint()")
    terminal.expect("unloaded a copy")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(run)
        terminal.expect(r"\(Pdb\) ")
        assert requests.get(url, timeout=TIMEOUT).ok
        terminal.type("p value.dtype")
        terminal.expect(r"dtype\('int32'\)")
        terminal.type("value[0] = 42")
        terminal.type("c")
        assert '"data":[42]' in answer.result()


def test_it_listens_on_loopback_only():
    result = subprocess.run([*COMMAND, "--grpc-address=0.0.0.0"], capture_output=True)
    assert (result.returncode, b"--grpc-address must be loopback" in result.stderr) == (2, True)


def test_elsewhere_a_breakpoint_says_what_it_needs(tmp_path, launch):
    save(tmp_path, "breakpoint()")
    answer = launch(tmp_path).request("POST", "/v2/models/m/generate", json={"IN": 1})
    assert "tritoncore dev" in answer.json()["error"]
