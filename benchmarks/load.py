"""What any load on a server gives, and how several take turns."""

import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Protocol

from benchmarks.servers import Server

WARM_UP_SECS = 0.3


@dataclass(frozen=True)
class Measurement:
    """CPU times are for each request. `cpu_us` is that of the server and its workers together."""

    per_second: float
    p50_us: float
    p99_us: float
    cpu_us: float
    server_cpu_us: float
    workers_cpu_us: float
    client_cpu_us: float

    @staticmethod
    def median(rounds: Sequence["Measurement"]) -> "Measurement":
        return Measurement(*map(statistics.median, zip(*map(astuple, rounds), strict=True)))


class CpuMeter:
    """Counts from when it is made. The client is this process, and its children that have ended."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._before = self._read()

    def per_request_us(self, requests: int) -> tuple[float, ...]:
        """The CPU times of a `Measurement`, in its order."""
        server, workers, client = (
            (now - before) / requests * 1e6
            for now, before in zip(self._read(), self._before, strict=True)
        )
        return server + workers, server, workers, client

    def _read(self) -> tuple[float, ...]:
        return *self._server.cpu_secs(), sum(os.times()[:4])


class Load(Protocol):
    def measure(self, server: Server, seconds: float) -> Measurement: ...


def interleave(
    cases: Mapping[str, tuple[Server, Load]], rounds: int, seconds: float
) -> dict[str, list[Measurement]]:
    for server, load in cases.values():
        load.measure(server, WARM_UP_SECS)
    results: dict[str, list[Measurement]] = {title: [] for title in cases}
    for number in range(rounds):
        # Taking turns to go first cancels a steady drift in the machine's speed.
        for title in reversed(results) if number % 2 else results:
            server, load = cases[title]
            results[title].append(found := load.measure(server, seconds))
            print(
                f"round {number + 1:2}  {title:{max(map(len, cases))}} {found.per_second:7.0f}/s  "
                f"p99 {found.p99_us:7.0f} us  CPU {found.cpu_us:6.0f} us",
                file=sys.stderr,
            )
    return results


def medians(
    cases: Mapping[str, tuple[Server, Load]], rounds: int, seconds: float
) -> dict[str, Measurement]:
    results = interleave(cases, rounds, seconds)
    return {title: Measurement.median(found) for title, found in results.items()}
