"""What the protocols share: a socket that sends its share of the pool, over and over."""

import itertools
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.varied.pool import Request

SAMPLE_EVERY = 101


class BadAnswer(RuntimeError):
    """The server sent something other than the right answer, or nothing."""


class Prepared(NamedTuple):
    request: Request
    id: bytes
    parts: tuple[bytes, ...]


@dataclass
class Run:
    """Shared by the connections. They send until `deadline`, or until `limit` have been sent."""

    deadline: float = float("inf")
    limit: float = float("inf")
    sent: int = 0
    latencies: list[float] = field(default_factory=list)
    samples: list[tuple[Request, bytes]] = field(default_factory=list)


class Connection(ABC):
    def __init__(self, sock: socket.socket, share: Sequence[Prepared], run: Run) -> None:
        self.socket, self.run = sock, run
        self.upcoming = itertools.cycle(share)
        self.unread = b""

    @abstractmethod
    def start(self, in_flight: int) -> None:
        """From now on, keeps that many requests in flight."""

    @abstractmethod
    def received(self, data: bytes) -> None: ...

    @staticmethod
    @abstractmethod
    def decode(answer: bytes) -> tuple[str, str, np.ndarray]:
        """Gives a sampled answer's id, and the name and values of its one output."""

    def record(self, prepared: Prepared, started: float, answer: bytes) -> None:
        latencies = self.run.latencies
        if prepared.id not in answer:
            raise BadAnswer(f"request {prepared.request.id} got an answer without its id: {answer}")
        if len(latencies) % SAMPLE_EVERY == 0:
            self.run.samples.append((prepared.request, answer))
        latencies.append(perf_counter() - started)

    @classmethod
    def verify(cls, request: Request, answer: bytes) -> None:
        found = request_id, name, values = cls.decode(answer)
        same = values.dtype == request.values.dtype and np.array_equal(values, request.values)
        if (request_id, name) != (request.id, "y") or not same:
            raise BadAnswer(f"{request} got the wrong answer: {found}")
