"""Runs `tritoncore serve` on free loopback ports."""

import os
import random
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import TIMEOUT, wait_until

PLUGINS = Path(__file__).parent / "plugins"


def free_ports(count):
    """Below the ephemeral range, so that no outgoing connection takes one meanwhile."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(10000, 20000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in ports:
                ports.append(port)
    return ports


def is_healthy(address, check="ready"):
    with suppress(requests.ConnectionError):
        return requests.get(f"http://{address}/v2/health/{check}", timeout=TIMEOUT).ok
    return False


class ServerProcess:
    """A context manager. `until` is the health check to wait for: "ready", "live" or None."""

    def __init__(self, repository, *flags, until="ready", env=None, log_folder, **popen):
        self.repository = repository
        self.ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
        self.http, self.grpc, self.metrics = (f"127.0.0.1:{port}" for port in self.ports.values())
        self._until = until
        self._log = Path(log_folder) / f"server-{self.ports['http']}.log"
        command = [sys.executable, "-m", "tritoncore", "serve", f"--model-repository={repository}"]
        for name, port in self.ports.items():
            command += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
        environment = {**os.environ, **(env or {})}
        paths = [str(PLUGINS), environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen([*command, *flags], env=environment, **streams | popen)

    def __enter__(self):
        try:
            if self._until:
                wait_until(self._healthy, f"the server to be {self._until}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(TIMEOUT)
        finally:
            self.process.kill()
            print(self.log()[-6000:])

    def _healthy(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"
        return is_healthy(self.http, self._until)

    def request(self, method, path, **options):
        return requests.request(method, f"http://{self.http}{path}", timeout=TIMEOUT, **options)

    def log(self):
        return self._log.read_text(errors="replace")

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        page = requests.get(f"http://{self.metrics}/metrics", timeout=TIMEOUT).text
        # The parser would add "_total" to the names of samples that it knows to be counters.
        lines = [line for line in page.split("\n") if line.startswith((name + "{", name + " "))]
        values = [
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None
