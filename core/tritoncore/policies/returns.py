"""Learns whether callers come straight back, and so whether a free instance should wait for them.

Callers who each wait for an answer before their next request fall into two groups that take turns,
so every batch is half the size that it could be. Waiting once for the group just answered joins
them, which pays if it takes less than a batch's fixed cost. Waits that end short grow rare.
"""

# Callers seldom come back in less, and a wait that short costs as much as it could save.
_SHORTEST_NS = 1_000_000
_MOST_SKIPPED, _LONGEST_PAUSE_NS = 64, 4 * 10**9


class Returns:
    def __init__(self) -> None:
        self.expected = 0
        """The requests that the next batch should wait for."""
        self.until = 0
        self.has_waited = False
        self.wait_ns = 0
        """The latest wait's limit; 0 while waiting does not pay."""
        self._callers = self._share = self._enough = self._longest_ns = 0
        self._backoff = self._skips = self._pause_end = 0

    def note_run(self, answered: int, queued: int, share: int, longest_ns: int, now: int) -> None:
        """`share` is one instance's part of all the callers."""
        self._skips -= 1
        if longest_ns < _SHORTEST_NS or (self._skips >= 0 and now < self._pause_end):
            self.expected = self.wait_ns = 0
            return
        # Another instance may be waiting too.
        self._callers = answered + (max(self._callers, queued) if now < self.until else queued)
        self._share = share
        self.expected = min(self._callers, share)
        self._enough = self.expected - (self.expected - queued) // 4
        self.until, self._longest_ns = now + longest_ns, longest_ns

    def note_start(self, count: int, is_full: bool) -> None:
        if self.has_waited and (is_full or count >= self._enough):
            self._backoff //= 2
            self.wait_ns = 0 if self._backoff else self._longest_ns
        elif self.has_waited:
            self._skips = self._backoff = min(4 * self._backoff or 1, _MOST_SKIPPED)
            self._pause_end = self.until + _LONGEST_PAUSE_NS
        self._callers = max(self._callers - count, 0)
        self.expected, self.has_waited = min(self._callers, self._share), False
