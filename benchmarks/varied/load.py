"""Keeps a number of varied requests in flight, from one thread."""

import select
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter

import numpy as np

from benchmarks.load import CpuMeter, Measurement
from benchmarks.servers import TIMEOUT, Server
from benchmarks.varied import grpc_headers, http1, http2, pool
from benchmarks.varied.connection import BadAnswer, Connection, Prepared, Run

PROTOCOLS = {
    "http": ("http", partial(http1.prepare, binary=True)),
    "json": ("http", partial(http1.prepare, binary=False)),
    "grpc": ("grpc", partial(http2.prepare, headers=grpc_headers.like_grpcio)),
    "proxied": ("grpc", partial(http2.prepare, headers=grpc_headers.like_nghttp2)),
}
"""The port that each goes to, and how its bytes are prepared."""
GRPC_CONNECTIONS = 4
_READ_BYTES = 65_536


@dataclass(frozen=True)
class Varied:
    model: str
    protocol: str = "http"
    concurrency: int = 64
    shapes: pool.Shapes = pool.SMALL
    pool_size: int = 32_768

    def measure(self, server: Server, seconds: float) -> Measurement:
        return self._run(server, seconds=seconds)

    def send(self, server: Server, requests: int) -> Measurement:
        return self._run(server, limit=requests)

    @property
    def _port(self) -> str:
        return PROTOCOLS[self.protocol][0]

    @cached_property
    def _shares(self) -> Sequence[Sequence[Prepared]]:
        """One for each connection."""
        count = (
            min(self.concurrency, GRPC_CONNECTIONS) if self._port == "grpc" else self.concurrency
        )
        requests, prepare = pool.requests(self.pool_size, self.shapes), PROTOCOLS[self.protocol][1]
        return [prepare(self.model, requests[index::count]) for index in range(count)]

    def _run(
        self, server: Server, *, seconds: float = float("inf"), limit: float = float("inf")
    ) -> Measurement:
        kind = http2.GrpcConnection if self._port == "grpc" else http1.HttpConnection
        host, port = server.address[self._port].split(":")
        run, connections = Run(limit=limit), []
        with ExitStack() as stack:
            for share in self._shares:
                sock = stack.enter_context(socket.create_connection((host, int(port))))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connections.append(kind(sock, share, run))
            meter, started = CpuMeter(server), perf_counter()
            run.deadline = started + seconds
            for index, connection in enumerate(connections):
                connection.start(len(range(index, self.concurrency, len(connections))))
            _read_until_done(connections, run)
            elapsed, answers = perf_counter() - started, len(run.latencies)
            cpu_us = meter.per_request_us(answers)
        for request, answer in run.samples:
            kind.verify(request, answer)
        p50, p99 = np.percentile(run.latencies, [50, 99]).tolist()
        return Measurement(answers / elapsed, p50 * 1e6, p99 * 1e6, *cpu_us)


def _read_until_done(connections: Sequence[Connection], run: Run) -> None:
    by_number = {connection.socket.fileno(): connection for connection in connections}
    with select.epoll() as poller:
        for number in by_number:
            poller.register(number, select.EPOLLIN)
        while len(run.latencies) < run.sent or (
            run.sent < run.limit and perf_counter() < run.deadline
        ):
            events = poller.poll(TIMEOUT, len(by_number))
            if not events:
                raise BadAnswer(f"the server was silent for {TIMEOUT} s")
            for number, _ in events:
                connection = by_number[number]
                data = connection.socket.recv(_READ_BYTES)
                if not data:
                    raise BadAnswer("the server closed a connection")
                connection.received(data)
