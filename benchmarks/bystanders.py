"""Keeps a server busy with another model's requests, from a process with a GIL of its own."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.servers import TIMEOUT, Server
from benchmarks.varied import Varied


@contextmanager
def small_requests(server: Server, model: str, in_flight: int) -> Iterator[Callable[[], float]]:
    """Yields a function that gives their rate so far. The model must answer with its input."""
    if not in_flight:
        yield lambda: 0.0
        return
    load = Varied(model, "grpc", in_flight, pool_size=4096)
    load.send(server, in_flight)
    client = multiprocessing.get_context("fork").Process(
        target=load.measure, args=(server, TIMEOUT)
    )
    before, started = server.successes(model), time.perf_counter()
    client.start()
    try:
        yield lambda: (server.successes(model) - before) / (time.perf_counter() - started)
    finally:
        client.kill()
        client.join()
