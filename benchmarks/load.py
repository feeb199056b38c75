"""Puts a server under load with perf_analyzer."""

import csv
import statistics
import subprocess
import sys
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
        try:
            return self._run(server, window_ms)
        except RuntimeError as error:
            too_short = "larger time window" in str(error) or "stable measurement" in str(error)
            if not too_short or seconds > TIMEOUT / 8:
                raise
            print(f"{self.model}: {seconds:g} s is too short; doubling it", file=sys.stderr)
            return self.measure(server, 2 * seconds)

    def warm_up(self, server: Server) -> None:
        self.measure(server, 0.3)

    def send(self, server: Server, requests: int) -> None:
        """Sends at least that many. perf_analyzer's own --request-count sometimes never ends."""
        goal = server.successes(self.model) + requests
        per_second = self.measure(server, 0.3).per_second
        while (left := goal - server.successes(self.model)) > 0:
            per_second = self.measure(server, min(max(left / per_second, 0.3), 20)).per_second

    def _run(self, server: Server, window_ms: int) -> Measurement:
        port, protocol_flags = PROTOCOLS[self.protocol]
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.csv")
            command = [
                str(self.peer / "perf_analyzer"),
                *("-m", self.model, "-i", port, "-u", server.address[port], "-f", str(results)),
                f"--concurrency-range={self.concurrency}",
                f"--measurement-interval={window_ms}",
                "--stability-percentage=99999",
                *protocol_flags,
                *self.flags,
            ]
            requests, cpu_secs = server.successes(self.model), server.cpu_secs()
            run = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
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
