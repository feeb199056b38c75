"""Bytes that may wait outside `--max-held-bytes`, so that a full server can still be talked to."""

from dataclasses import dataclass

from tritoncore_frontends.http2.messages import Budget


@dataclass(slots=True)
class Allowance:
    """A `Budget` that charges the server's only once its own `size` has been used up."""

    budget: Budget
    size: int
    _free: int = 0
    _held: int = 0

    def hold_bytes(self, count: int) -> None:
        if self._free < self.size:
            self._free += count
        else:
            self.budget.hold_bytes(count)
            self._held += count

    def release_bytes(self, count: int) -> None:
        if held := min(self._held, count):
            self.budget.release_bytes(held)
            self._held -= held
        self._free -= count - held
