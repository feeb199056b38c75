"""The life of the process: what it says at start-up, and how it ends."""

import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until

CONFIG = 'backend: "scripted"', takes("IN", "INT32", [1]), gives("OUT", "INT32", [1])
BODY = {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [7]}]}
HANG = 'print("hanging", flush=True); __import__("threading").Event().wait()'
FINALISES = 'def close(): print("finalised", flush=True)'


def repository(folder, script):
    write_model(folder, "echo", *CONFIG, files={"script.py": script})
    return folder


def hang_a_request(server, pool):
    pool.submit(server.request, "POST", "/v2/models/echo/infer", json=BODY)
    wait_until(lambda: "hanging" in server.log())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_prints_its_table_and_stops_cleanly(launch, tmp_path, number):
    server = launch(
        repository(tmp_path, FINALISES),
        "--host-policy=gpu_0,numa-node=0",
        # The tests themselves may be running under nohup.
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    wait_until(lambda: "is ready" in server.log())
    rows = [line.split() for line in server.log().splitlines()]
    for row in (["echo", "1", "READY"], ["http", server.http], ["grpc", server.grpc]):
        assert row in rows
    server.process.send_signal(number)
    assert server.process.wait(TIMEOUT) == 0
    assert "--host-policy has no effect" in server.log()
    assert "finalised" in server.log()
    assert "Traceback" not in server.log()


def test_hang_up_is_ignored_under_nohup(launch, tmp_path):
    models = repository(tmp_path, "")
    server = launch(models, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    server.process.send_signal(signal.SIGHUP)
    assert server.request("POST", "/v2/models/echo/infer", json=BODY).ok
    assert server.request("GET", "/v2/health/ready").ok


def test_serves_and_stops_although_nobody_reads_the_log(launch, tmp_path):
    script = """
def execute(requests):
    instance.model.logger.info("x" * 1_000_000)
    for request in requests:
        request.respond({"OUT": request.inputs["IN"]})
"""
    server = launch(repository(tmp_path, script), stderr=subprocess.PIPE)
    with server.process.stderr:
        for _ in range(12):
            assert server.request("POST", "/v2/models/echo/infer", json=BODY).ok
        assert server.metric("tritoncore_log_dropped_records_total") > 0
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0


def test_shutdown_answers_a_request_for_a_load_that_never_ends(launch, tmp_path):
    flags = "--exit-timeout-secs=1", "--model-control-mode=explicit"
    server = launch(repository(tmp_path, HANG), *flags)
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.request, "POST", "/v2/repository/models/echo/load")
        wait_until(lambda: "hanging" in server.log())
        server.process.terminate()
        assert load.result().status_code == 503
    assert "shutting down" in load.result().json()["error"]
    assert server.process.wait(TIMEOUT) == 0
    assert "Traceback" not in server.log()


def test_signal_during_a_load_that_never_ends(launch, tmp_path):
    server = launch(repository(tmp_path, HANG), "--exit-timeout-secs=1", until="live")
    wait_until(lambda: "hanging" in server.log())
    server.process.terminate()
    assert server.process.wait(TIMEOUT) == 0
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("kind", ["def", "async def"], ids=["its thread", "the loop"])
def test_exits_although_a_model_blocks(launch, tmp_path, kind):
    server = launch(repository(tmp_path, f"{kind} execute(_): {HANG}"), "--exit-timeout-secs=1")
    with ThreadPoolExecutor() as pool:
        hang_a_request(server, pool)
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0


def test_second_signal_exits_at_once(launch, tmp_path):
    server = launch(repository(tmp_path, f"def execute(_): {HANG}"), "--exit-timeout-secs=600")
    with ThreadPoolExecutor() as pool:
        hang_a_request(server, pool)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "shutting down" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(TIMEOUT) == 128 + signal.SIGINT


@pytest.mark.parametrize("frontend", ["http", "grpc", "metrics"])
def test_taken_port_gets_one_line(launch, tmp_path, frontend):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = launch(tmp_path, f"--{frontend}-port={port}", "--log-info=0", until=None)
        assert server.process.wait(TIMEOUT) == 1
    (line,) = server.log().splitlines()
    assert line.startswith("tritoncore serve: ")
    assert str(port) in line


def test_failed_load_ends_with_its_reason_on_stderr_and_in_the_log_file(launch, tmp_path):
    log = tmp_path / "server.log"
    models = repository(tmp_path / "models", 'raise ValueError("no weights")')
    server = launch(models, f"--log-file={log}", until=None)
    assert server.process.wait(TIMEOUT) == 1
    assert server.log().startswith("tritoncore serve: ")
    assert "no weights" in server.log()
    assert "no weights" in log.read_text()
