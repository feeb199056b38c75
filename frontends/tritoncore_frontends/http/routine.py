"""A small binary infer request that a client sends again and again, with only new tensor bytes.

A routine is made from a request that was read and checked in full. One that differs from it in any
byte outside the tensors goes the ordinary way, and the engine validates both alike.
"""

from numpy import ndarray

from tritoncore.messages import InferRequest, OnResponse
from tritoncore.tensors import Array, Tensor
from tritoncore_frontends.http.decoding import Layout
from tritoncore_frontends.http.exchange import Exchange


def is_routine(request: InferRequest, layout: Layout) -> bool:
    """Whether the request is no more than its model, its outputs and its binary tensors."""
    return layout.is_plain and not (request.id or request.parameters or request.trace_parent)


class Routine:
    """Its requests come one at a time, so they share one exchange and one callback."""

    def __init__(
        self, exchange: Exchange, text: bytes, layout: Layout, on_response: OnResponse
    ) -> None:
        """`text` is the JSON of the exchange's request, whose head is a repeated one."""
        self._exchange = exchange
        self._site = exchange.connection.site
        self._model_name = exchange.target.model_name
        self._model_version = exchange.target.model_version
        self._outputs = layout.outputs
        self._on_response = on_response
        self._opening = opening = exchange.repeated_head + text
        buffer = self._site.read_buffer
        self._inputs: list[tuple[str, Array]] = [
            (each.name, ndarray(each.shape, each.dtype, buffer, len(opening) + each.start))
            for each in layout.binary_inputs
        ]
        """Views of the place where each one is read to."""
        self._body_size = len(text) + layout.binary_size
        self.size = len(opening) + layout.binary_size

    def run(self) -> bool:
        """For an idle connection that has read `size` bytes. False if they are not this request."""
        site, exchange = self._site, self._exchange
        if not site.read_memory.startswith(self._opening):
            return False
        inputs: dict[str, Tensor] = {}
        for name, view in self._inputs:
            inputs[name] = view.copy()
        request = InferRequest(self._model_name, inputs, self._model_version, "", self._outputs, {})
        request.nbytes = self._body_size
        exchange.connection.current = exchange
        try:
            exchange.on_disconnect = site.engine.submit(request, self._on_response).cancel
        except Exception as error:
            exchange.refuse(error)
        return True
