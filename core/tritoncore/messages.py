"""The plain data that callers (frontends, ensembles, backends) exchange with the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from tritoncore.errors import ServingError
from tritoncore.tensors import Tensor

Parameters: TypeAlias = dict[str, bool | int | float | str]


@dataclass(slots=True)
class InferRequest:
    """One inference request. The engine owns it, and its dicts, once it is submitted."""

    model_name: str
    inputs: dict[str, Tensor]
    model_version: str = ""
    """Empty for the highest version that is loaded."""
    id: str = ""
    outputs: Sequence[str] = ()
    """Empty for all of them."""
    parameters: Parameters = field(default_factory=dict)
    priority: int = 0
    timeout_us: int = 0
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    device_outputs: bool = False
    """Whether the caller can take outputs that are still in a GPU's memory."""
    nbytes: int = 0
    """Its size on the wire, which counts toward the limit on bytes held."""
    trace_parent: str = ""
    """The caller's W3C `traceparent`, if any."""
    trace_state: str = ""
    """Its `tracestate`."""
    deadline_ns: int = 0
    """When the caller will stop waiting, on the `time.monotonic_ns` clock; 0 if it did not say."""


@dataclass(slots=True)
class InferResponse:
    """One response. Each accepted request gets exactly one that is `final`, and it comes last."""

    model_name: str
    model_version: str
    id: str
    outputs: dict[str, Tensor]
    """Empty beside an error, and in a stream's bare final flag."""
    parameters: Parameters | None = None
    error: ServingError | None = None
    final: bool = True


@dataclass(frozen=True, slots=True)
class Window:
    """How much of one request's responses may be unread before its model has to wait.

    A single response always fits, whatever its size.
    """

    count: int = 64
    nbytes: int = 16 << 20


OnResponse: TypeAlias = Callable[[InferResponse], object]


class Call(Protocol):
    """The caller's handle on an accepted request. Use it on the server's loop only."""

    def cancel(self) -> None:
        """Drops the request if it is pending, else tells its model. A final response follows."""

    def mark_read(self) -> None:
        """Frees the window's room for the oldest unread response.

        A caller that gave a window calls this once for each response that is not final.
        """
