"""Counts the responses that clients have yet to read."""

from dataclasses import dataclass

from tritoncore.api import ServerApi

FREE_BYTES = 64 << 20
"""So much may wait outside `--max-held-bytes`, so that a full server still delivers its work."""
COUNTED_FROM_BYTES = 1024


@dataclass(slots=True)
class UnreadReplies:
    server: ServerApi
    _free: int = 0
    _held: int = 0

    def add(self, size: int) -> None:
        """Raises if the server holds too much."""
        if self._free < FREE_BYTES:
            self._free += size
        else:
            self.server.hold_bytes(size)
            self._held += size

    def remove(self, size: int) -> None:
        if held := min(self._held, size):
            self.server.release_bytes(held)
            self._held -= held
        self._free -= size - held
