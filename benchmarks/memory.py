"""Follows the resident memory of a server and its workers while something runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.servers import Server


@contextmanager
def watch_memory(server: Server, interval_secs: float = 0.1) -> Iterator[list[tuple[float, float]]]:
    """Yields a growing list of readings in MB, each of the server and of its workers."""
    readings, done = [server.resident_mb()], threading.Event()

    def watch() -> None:
        while not done.wait(interval_secs):
            readings.append(server.resident_mb())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()
    readings.append(server.resident_mb())
