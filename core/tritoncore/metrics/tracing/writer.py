"""The thread that takes ended traces off the loop."""

import logging
import threading
from queue import SimpleQueue
from typing import Protocol

from tritoncore.metrics.tracing.trace import Trace

MAX_BACKLOG_BYTES = 128 << 20
_TRACE_BYTES = 8 << 10
_CLOSE_TIMEOUT_SECS = 5

logger = logging.getLogger(__name__)


class Sink(Protocol):
    """Where traces go. Used on the writer's thread alone."""

    def write(self, trace: Trace, last: bool) -> None:
        """`last` says that the trace count has run out with this one."""

    def close(self) -> None: ...


class Writer:
    """Drops traces, rather than slow requests down or grow, when the sink cannot keep up."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._queue: SimpleQueue[tuple[Trace, bool] | None] = SimpleQueue()
        # Each total has one thread that writes it; the backlog is their difference.
        self._queued_bytes = self._written_bytes = 0
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="trace-writer", daemon=True)
        self._thread.start()

    def put(self, trace: Trace, last: bool) -> None:
        if self._queued_bytes - self._written_bytes < MAX_BACKLOG_BYTES or last:
            self._queued_bytes += trace.nbytes + _TRACE_BYTES
            self._queue.put((trace, last))
            return
        self._dropped += 1
        if self._dropped.bit_count() == 1:
            logger.warning(
                "traces come faster than they can be written (%d dropped); raise the trace rate",
                self._dropped,
            )

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECS)

    def _run(self) -> None:
        reported = ""
        while item := self._queue.get():
            try:
                self._sink.write(*item)
            except Exception as error:
                if str(error) != reported:
                    reported = str(error)
                    logger.error("a trace could not be written: %s", error)
            self._written_bytes += item[0].nbytes + _TRACE_BYTES
            del item
        try:
            self._sink.close()
        except Exception as error:
            logger.error("the last traces could not be written: %s", error)
