"""The handler that writes the log. Whoever logs never waits for whoever reads."""

import logging
import os
import select
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

MOST_WAITING_BYTES = 8 << 20
_STDERR = 2
_FLUSH_SECS = 0.5


class LogWriter(logging.Handler):
    """Formats on the caller's thread and writes on its own, to a file or else to stderr.

    Records that do not fit in the queue, or cannot be written, are counted, and the log says so
    when it flows again.
    """

    def __init__(self, file: str) -> None:
        super().__init__()
        self._path = Path(file).absolute() if file else None
        self._descriptor = _open(self._path) if self._path else _STDERR
        # Unlike other queues, this one may be used by a finaliser that interrupts a `put`.
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        # Each count has one writer: the holder of the handler's lock, or the thread.
        self._queued_bytes = self._refused = 0
        self._done_bytes = self._failed = 0
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued_bytes - self._done_bytes >= MOST_WAITING_BYTES:
            self._refused += 1
            if self._lines.empty():
                self._lines.put(b"")  # The thread may have looked at the count already.
            return
        try:
            line = self._encode(record)
        except Exception as error:
            record.msg, record.args = f"cannot format {record.msg!r}: {error!r}", None
            line = self._encode(record)
        self._queued_bytes += len(line)
        self._lines.put(line)

    def flush(self) -> None:
        """For the end of the process. It gives up on a log that does not move."""
        deadline = time.monotonic() + _FLUSH_SECS
        while self._done_bytes < self._queued_bytes and time.monotonic() < deadline:
            time.sleep(0.001)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return (self.format(record) + "\n").encode()

    def _write_lines(self) -> None:
        admitted = 0
        while True:
            lines = [self._lines.get()]
            # One write for all, since a busy loop leaves this thread few turns.
            lines += [self._lines.get() for _ in range(self._lines.qsize())]
            text = b"".join(lines)
            try:
                self._write(text)
                if (dropped := self.dropped) > admitted:
                    self._write(self._admission(dropped - admitted))
                    admitted = dropped
            except OSError:
                self._failed += len(lines) - lines.count(b"")
            self._done_bytes += len(text)

    def _admission(self, count: int) -> bytes:
        message = f"{count} log records were dropped, because the log could not take them"
        return self._encode(
            logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, (), None)
        )

    def _write(self, text: bytes) -> None:
        if self._path and not self._is_in_place(self._path):
            old, self._descriptor = self._descriptor, _open(self._path)
            os.close(old)
        rest = memoryview(text)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:  # Another program has made the shared pipe non-blocking.
                waiting = select.poll()
                waiting.register(self._descriptor, select.POLLOUT)
                waiting.poll()

    def _is_in_place(self, path: Path) -> bool:
        """False once logrotate has moved the file."""
        with suppress(FileNotFoundError):
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        return False


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
