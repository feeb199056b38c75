"""`--max-held-bytes`: what requests and their answers hold, and who is refused past it.

Each model has an account, and so have the frontends together. Past the limit there is a reserve of
half as much again, of which an account may hold no more than it leaves free. So the accounts with
a backlog are refused, and the others go on.
"""

from dataclasses import dataclass

from numpy import ndarray

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferRequest, Window
from tritoncore.tensors import BYTES_ELEMENT_OVERHEAD

# The Python objects of a queued request, its frontend's among them, and of each input.
REQUEST_OVERHEAD, _TENSOR_OVERHEAD = 2560, 256
_PARAMETER_OVERHEAD = 128
_LEAST_WINDOW = 64 << 10


def held_size(request: InferRequest) -> int:
    """An input that is a view of a buffer lies in the request's body, or in a client's region."""
    decoded, objects = 0, REQUEST_OVERHEAD + _PARAMETER_OVERHEAD * len(request.parameters)
    for tensor in request.inputs.values():
        objects += _TENSOR_OVERHEAD
        if type(tensor) is ndarray and ((base := tensor.base) is None or type(base) is ndarray):
            if tensor.dtype.hasobject:
                objects += BYTES_ELEMENT_OVERHEAD * tensor.size
            else:
                decoded += tensor.nbytes
    return objects + (decoded if decoded > request.nbytes else request.nbytes)


@dataclass(eq=False, slots=True)
class Budget:
    """For the loop only."""

    limit: int
    held: int = 0
    between_steps: int = 0
    """The part of `held` that ensembles' steps have made."""
    _promised_to_windows: int = 0

    def grant_window(self, window: Window) -> Window:
        """Narrows it, if need be, so that all open streams' windows fit in half of the limit."""
        room = max((self.limit // 2 - self._promised_to_windows) // 2, _LEAST_WINDOW)
        granted = window if window.nbytes <= room else Window(window.count, room)
        self._promised_to_windows += granted.nbytes
        return granted

    def return_window(self, window: Window) -> None:
        self._promised_to_windows -= window.nbytes


@dataclass(eq=False, slots=True)
class Account:
    budget: Budget
    held: int = 0

    def admit(self, count: int, sent: int) -> None:
        """Adds `count` bytes, or raises. They were `sent` bytes before they were decoded."""
        budget = self.budget
        total, limit = budget.held + count, budget.limit
        if total > limit:
            if sent > limit:
                message = f"{sent} bytes are more than the server may hold: {limit}"
                raise ServingError(f"{message} (--max-held-bytes)", Code.TOO_LARGE)
            if budget.held and self.held > limit * 3 // 2 - total:
                raise ServingError(
                    f"the server holds {budget.held} bytes of requests, and {count} more would "
                    f"pass its limit of {limit} (--max-held-bytes)",
                    Code.UNAVAILABLE,
                )
        budget.held = total
        self.held += count

    def add(self, count: int) -> None:
        """For what cannot be refused, and with a negative count for what is let go."""
        self.budget.held += count
        self.held += count
