"""Puts a server under load with perf_analyzer."""

import csv
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from benchmarks.servers import TIMEOUT, Server

PROTOCOLS = {
    "http": ("http", []),
    "json": ("http", ["--input-tensor-format=json", "--output-tensor-format=json"]),
    "grpc": ("grpc", []),
    "stream": ("grpc", ["--streaming", "--async"]),
}
_WINDOWS = 3


@dataclass(frozen=True)
class Measurement:
    per_second: float
    p50_us: float
    p99_us: float
    cpu_us: float
    """CPU time of the server and its workers, for each request."""

    @staticmethod
    def median(rounds: Sequence["Measurement"]) -> "Measurement":
        return Measurement(*map(statistics.median, zip(*map(astuple, rounds), strict=True)))


@dataclass(frozen=True)
class Load:
    peer: Path
    model: str
    protocol: str = "http"
    concurrency: int = 32
    flags: Sequence[str] = ()

    def measure(self, server: Server, seconds: float) -> Measurement:
        # perf_analyzer merges its last three windows, and lets each run a fifth over its length.
        # Any three are accepted here: rounds deal with noise better than waiting for calm does.
        window_ms = max(1, round(seconds * 1000 / _WINDOWS / 1.2))
        return self._run(server, [f"-p{window_ms}", "--stability-percentage=99999"])

    def send(self, server: Server, requests: int) -> Measurement:
        return self._run(server, [f"--request-count={requests}"], timeout=None)

    def _run(self, server: Server, extent: list[str], timeout: int | None = TIMEOUT) -> Measurement:
        port, protocol_flags = PROTOCOLS[self.protocol]
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.csv")
            command = [
                str(self.peer / "perf_analyzer"),
                *("-m", self.model, "-i", port, "-u", server.address[port], "-f", str(results)),
                f"--concurrency-range={self.concurrency}",
                *protocol_flags,
                *extent,
                *self.flags,
            ]
            requests, cpu_secs = server.successes(self.model), server.cpu_secs()
            run = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
            cpu_secs = server.cpu_secs() - cpu_secs
            requests = server.successes(self.model) - requests
            if run.returncode or not results.exists():
                raise RuntimeError(f"{' '.join(command)} failed:\n{run.stdout}{run.stderr}")
            [row] = csv.DictReader(results.read_text().splitlines())
        return Measurement(
            per_second=float(row["Inferences/Second"]),
            p50_us=float(row["p50 latency"]),
            p99_us=float(row["p99 latency"]),
            cpu_us=cpu_secs / requests * 1e6,
        )
