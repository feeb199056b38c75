"""A request as a backend sees it, with the means to answer it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tritoncore.errors import ServingError
from tritoncore.messages import Parameters, Window
from tritoncore.tensors import Tensor


class Request(ABC):
    """A validated request. Its methods may be called from any thread, unless they say otherwise.

    A backend ends each request once, with `respond` or `fail`. An ordinary model does so before
    `execute` returns. A decoupled one may `send` any number of responses first, at any time.
    Whatever comes after the end is dropped.

    Inputs may be shared, so never write to them. Outputs belong to the server once they are sent.
    """

    __slots__ = ()

    id: str
    inputs: dict[str, Tensor]
    """After `reshape`, with a sequence's control inputs and implicit state among them."""
    outputs: Sequence[str]
    """The outputs to produce, implicit state among them. Others are dropped."""
    parameters: Parameters
    rows: int
    """Its batch size; 1 when the model does not batch."""
    priority: int
    timeout_us: int
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool
    device_outputs: bool
    """Whether outputs may stay on the GPU. If not, the server copies any that did."""
    window: Window | None
    """The bound on unread responses; None unless the model is decoupled."""
    cancelled: bool

    @property
    def state_outputs(self) -> Sequence[str]:
        """Those of `outputs` that only the sequence's next request reads. They may always stay."""
        return ()

    @property
    @abstractmethod
    def trace_parent(self) -> str:
        """The W3C `traceparent` of the request's span; if it has none, its caller's.

        It is empty unless the trace mode is `opentelemetry`.
        """

    trace_state: str = ""
    """The `tracestate` that goes with it."""

    @abstractmethod
    def respond(
        self, outputs: dict[str, Tensor] | None = None, parameters: Parameters | None = None
    ) -> None:
        """Ends the request with a last response, or without outputs with the bare final flag."""

    @abstractmethod
    def fail(self, error: ServingError, *, final: bool = True) -> None:
        """Answers with an error. Only a decoupled model may go on after one."""

    @abstractmethod
    def send(self, outputs: dict[str, Tensor], parameters: Parameters | None = None) -> None:
        """Streams a response, first blocking while the window is full. Not for the event loop."""

    @abstractmethod
    async def send_async(
        self, outputs: dict[str, Tensor], parameters: Parameters | None = None
    ) -> None:
        """Like `send`, on the server's event loop."""

    @abstractmethod
    def send_nowait(
        self,
        outputs: dict[str, Tensor],
        parameters: Parameters | None = None,
        on_read: Callable[[], None] | None = None,
    ) -> None:
        """Streams a response at once, for a backend that keeps to `window` by its own means.

        `on_read` is called on the loop when the response has been read or dropped.
        """

    @abstractmethod
    def on_cancel(self, callback: Callable[[], None]) -> None:
        """Sets what to call on the loop if the request is, or has been, cancelled."""

    @abstractmethod
    def reschedule(self) -> None:
        """Queues the request again when `execute` returns. For iterative sequences only."""
