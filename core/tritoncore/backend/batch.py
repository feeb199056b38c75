"""The requests of one execution, and the way from them to whole-batch arrays and back."""

from collections.abc import Callable, Iterable, Mapping
from time import monotonic_ns

from tritoncore.backend.layout import BatchLayout, Empty
from tritoncore.backend.request import Request
from tritoncore.errors import Code, ServingError, as_serving_error
from tritoncore.tensors import Tensor


class Batch(list[Request]):
    """What `execute` is given: a list of requests, never empty."""

    __slots__ = ("_layout", "_running", "compute_end_ns", "compute_start_ns")

    def __init__(self, requests: Iterable[Request], layout: BatchLayout) -> None:
        super().__init__(requests)
        self._layout = layout
        self._running: Request | None = None
        """The request that `run` is running again alone."""
        # On the `time.monotonic_ns` clock. They split the execution into Triton's input, infer
        # and output stages; a backend that does not use `gather` and `scatter` may set them.
        self.compute_start_ns = 0
        self.compute_end_ns = 0

    def output_names(self) -> list[str]:
        """The outputs that at least one request wants."""
        return list(dict.fromkeys(name for request in self for name in request.outputs))

    def device_outputs(self) -> set[str]:
        """Those of `output_names` that no request needs on the host."""
        names = set(self.output_names())
        for request in self:
            if not request.device_outputs:
                names -= set(request.outputs).difference(request.state_outputs)
        return names

    def gather(self, empty: Empty | None = None) -> dict[str, Tensor]:
        """One tensor for each input, with the config's `batch_input` tensors added.

        `empty(shape, dtype)` makes the arrays that rows on the host are joined in.
        """
        inputs = self._layout.gather(self, empty)
        self.compute_start_ns = monotonic_ns()
        return inputs

    def scatter(self, outputs: Mapping[str, Tensor]) -> None:
        """Answers each request with its own part of the outputs, or raises and answers none."""
        self.compute_end_ns = monotonic_ns()
        for request, part in zip(self, self._layout.split(self, outputs), strict=True):
            request.respond(part)

    def on_abandoned(self, stop: Callable[[], None]) -> None:
        """Calls `stop`, on the loop, once all the callers have left or the timeout has passed.

        Within `run`'s `model`, those are the callers whose inputs it was given. This takes the
        place of the requests' `on_cancel`.
        """
        requests = [self._running] if self._running else self
        staying = len(requests)

        def on_cancel() -> None:
            nonlocal staying
            if not (staying := staying - 1):
                stop()

        for request in requests:
            request.on_cancel(on_cancel)

    def run(
        self, model: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], empty: Empty | None = None
    ) -> None:
        """Gathers, calls `model`, and scatters.

        If that fails, each request is run alone, so that a bad value fails only its sender.
        """
        try:
            self.scatter(model(self.gather(empty)))
        except Exception as error:
            # Under the direct sequence strategy a row's position names its state.
            if len(self) == 1 or self._layout.rows_are_slots:
                for request in self:
                    request.fail(as_serving_error(error))
            else:
                for request in self:
                    if request.cancelled:
                        request.fail(ServingError("the request was cancelled", Code.CANCELLED))
                    else:
                        self._running = request
                        Batch([request], self._layout).run(model, empty)
                self._running = None
            self.compute_end_ns = monotonic_ns()
