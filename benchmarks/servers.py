"""Runs a server on free loopback ports, and reads what its whole process tree costs."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

OURS = [sys.executable, "-m", "tritoncore", "serve"]
TIMEOUT = 120
MB = 1e6


class Server:
    def __init__(self, process: subprocess.Popen[bytes], ports: dict[str, int]) -> None:
        self.process = psutil.Process(process.pid)
        self.address = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        self.startup_secs = 0.0

    def call(self, path: str, body: bytes | None = None, *, port: str = "http") -> bytes:
        with closing(HTTPConnection(self.address[port], timeout=TIMEOUT)) as connection:
            return exchange(connection, path, body)

    def is_ready(self) -> bool:
        try:
            self.call("/v2/health/ready")
        except (OSError, RuntimeError):
            return False
        return True

    def statistics(self, model: str) -> Any:
        [statistics] = json.loads(self.call(f"/v2/models/{model}/stats"))["model_stats"]
        return statistics

    def successes(self, model: str) -> int:
        return int(self.statistics(model)["inference_stats"]["success"]["count"])

    def metric(self, name: str, model: str) -> float:
        lines = self.call("/metrics", port="metrics").decode().splitlines()
        samples = [s for s in lines if s.startswith(name + "{") and f'model="{model}"' in s]
        if not samples:
            raise RuntimeError(f"the server has no {name} for {model}")
        return sum(float(sample.split()[-1]) for sample in samples)

    def workers(self) -> list[psutil.Process]:
        return self.process.children(recursive=True)

    def cpu_secs(self) -> tuple[float, float]:
        """User and system time of the server, and of its workers, ended ones included."""
        own = self.process.cpu_times()
        workers = sum(sum(worker.cpu_times()[:4]) for worker in self.workers())
        return own.user + own.system, workers + own.children_user + own.children_system

    def resident_mb(self) -> tuple[float, float]:
        """Of the server, and of its workers together."""
        workers = sum(worker.memory_info().rss for worker in self.workers())
        return self.process.memory_info().rss / MB, workers / MB

    def proportional_mb(self) -> float:
        """Of all its processes. A page that several hold is divided among them."""
        return sum(each.memory_full_info().pss for each in [self.process, *self.workers()]) / MB


def exchange(
    connection: HTTPConnection,
    path: str,
    body: bytes | None = None,
    headers: dict[str, str] | None = None,
) -> bytes:
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise RuntimeError(f"{path} answered {response.status}: {content[:500]!r}")
    return content


@contextmanager
def serve(
    repository: Path,
    *flags: str,
    command: Sequence[str] = OURS,
    cpus: Sequence[int] = (),
    environment: dict[str, str] | None = None,
) -> Iterator[Server]:
    """Yields the server once it is ready. Triton takes the same flags."""
    ports = free_ports("http", "grpc", "metrics")
    arguments = [*command, f"--model-repository={repository}", *flags]
    for name, port in ports.items():
        arguments += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    if cpus:
        arguments = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *arguments]
    with tempfile.TemporaryFile() as log:
        started = time.monotonic()
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | (environment or {}),
        )
        server = Server(process, ports)
        try:
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > started + TIMEOUT:
                    raise RuntimeError(f"{' '.join(command)} did not become ready")
                time.sleep(0.01)
            server.startup_secs = time.monotonic() - started
            yield server
        except Exception:
            log.seek(0)
            print(log.read()[-4000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            stop(process, server)


def stop(process: subprocess.Popen[bytes], server: Server) -> None:
    workers = server.workers() if process.poll() is None else []
    process.terminate()
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        for member in [server.process, *workers]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def free_ports(*names: str) -> dict[str, int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        return {name: probe.getsockname()[1] for name, probe in zip(names, probes, strict=True)}
