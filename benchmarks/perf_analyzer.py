"""Puts a server under load with perf_analyzer, which repeats one request."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.load import CpuMeter, Measurement
from benchmarks.servers import TIMEOUT, Server

PROTOCOLS = {
    "http": ("http", []),
    "json": ("http", ["--input-tensor-format=json", "--output-tensor-format=json"]),
    "grpc": ("grpc", []),
    "stream": ("grpc", ["--streaming", "--async"]),
}
_WINDOWS = 3


@dataclass(frozen=True)
class PerfAnalyzer:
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
            before, meter = server.successes(self.model), CpuMeter(server)
            run = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
            if run.returncode or not results.exists():
                raise RuntimeError(f"{' '.join(command)} failed:\n{run.stdout}{run.stderr}")
            cpu_us = meter.per_request_us(server.successes(self.model) - before)
            [row] = csv.DictReader(results.read_text().splitlines())
        columns = "Inferences/Second", "p50 latency", "p99 latency"
        return Measurement(*(float(row[column]) for column in columns), *cpu_us)
