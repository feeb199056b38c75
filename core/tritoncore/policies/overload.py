"""Picks out the requests whose callers will have left before an answer could reach them.

Past capacity, a queue served in order starts each request just before its caller gives up, and so
answers none in time. A caller's patience is its deadline. Without one, it is how long the callers
who keep leaving the queue had waited.
"""

from collections import deque

from tritoncore.policies.policy import Ticket

# The part of the time to spare that a request may wait: usually, and once callers are being lost.
_USUAL_SHARE, _OVERLOADED_SHARE = 0.95, 0.75
# Callers keep leaving if they do so between four pairs of batches, and one for each 50 served.
_TIMES, _SERVED_FOR_EACH = 4, 50
_REMEMBERED_PATIENCES = 10


class Overload:
    def __init__(self) -> None:
        self.run_times: deque[int] = deque(maxlen=5)
        self.patience = 0
        """Of callers without a deadline; 0 unless they keep leaving."""
        self._times = self._excess = self._longest_wait = 0
        self._has_started_since = False
        self._departures_until = self._overloaded_until = 0

    def note_start(self, count: int) -> None:
        self._has_started_since = True
        self._excess -= count
        if self._excess <= 0:
            self._forget_departures()

    def note_departure(self, ticket: Ticket, now: int) -> None:
        """For a caller who left after waiting about as long as any other."""
        if ticket.deadline_ns:
            return
        if now >= self._departures_until:
            self._forget_departures()
        self._excess += _SERVED_FOR_EACH
        self._times += self._has_started_since
        self._has_started_since = False
        self._longest_wait = max(now - ticket.accepted_ns, self._longest_wait * 19 // 20)
        self._departures_until = now + _REMEMBERED_PATIENCES * self._longest_wait
        if self._times >= _TIMES and self._excess > (_TIMES - 1) * _SERVED_FOR_EACH:
            self.patience = self._longest_wait

    def is_too_late(self, ticket: Ticket, now: int) -> bool:
        if now >= self._departures_until:
            self._forget_departures()
        waited = now - ticket.accepted_ns
        if not ticket.deadline_ns:
            # One that has far outlasted the others is not going to leave.
            spare = self.patience - self._time_needed(ticket)
            return _OVERLOADED_SHARE * spare < waited < 2 * self.patience
        spare = ticket.deadline_ns - ticket.accepted_ns - self._time_needed(ticket)
        return waited > spare * (
            _OVERLOADED_SHARE if now < self._overloaded_until else _USUAL_SHARE
        )

    def note_refusal(self, ticket: Ticket, now: int) -> None:
        """Refusals under the stricter rule do not prolong it, or it might never end."""
        if now >= self._overloaded_until and ticket.deadline_ns:
            patience = ticket.deadline_ns - ticket.accepted_ns
            self._overloaded_until = now + _REMEMBERED_PATIENCES * patience

    def _time_needed(self, ticket: Ticket) -> int:
        """By the median, since one stall says little about the next batch."""
        times = sorted(self.run_times) or [0]
        return times[(len(times) - 1) // 2] + ticket.later_steps_ns

    def _forget_departures(self) -> None:
        self.patience = self._times = self._excess = self._longest_wait = 0
