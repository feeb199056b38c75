"""Shared memory and classification, for every protocol.

A decoder only notes in a `Delivery` what the client asked for, so it needs no server. Then `bind`
runs on the loop; `read_inputs` before the request is submitted, and `apply` on each response, run
on any thread, at the cost that the loop was told first.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tritoncore.api import InferRequest, InferResponse, ServerApi, ServingError, Span
from tritoncore.errors import invalid
from tritoncore.messages import Parameters
from tritoncore.tensors import on_host
from tritoncore_frontends.common.classification import class_count, classify
from tritoncore_frontends.common.offload import BLOCKING, VALUE_COST, copy_cost, strings_cost
from tritoncore_frontends.common.parameters import brief, whole_number


class Place(NamedTuple):
    """Where a client says that a tensor lies."""

    region: str
    offset: int
    byte_size: int


def place_of(name: str, parameters: Mapping[str, Any]) -> Place | None:
    """From the parameters of the tensor `name`; None unless it is in shared memory."""
    if "shared_memory_region" not in parameters:
        if "shared_memory_byte_size" in parameters or "shared_memory_offset" in parameters:
            raise invalid(f"tensor '{name}' lacks the parameter 'shared_memory_region'")
        return None
    region = parameters["shared_memory_region"]
    if type(region) is not str:
        raise invalid(f"'shared_memory_region' of '{name}' must be a string, not {brief(region)}")
    offset = whole_number("shared_memory_offset", parameters.get("shared_memory_offset", 0))
    size = whole_number("shared_memory_byte_size", parameters.get("shared_memory_byte_size"))
    return Place(region, offset, size)


class Delivery:
    """Most requests need none."""

    def __init__(self) -> None:
        self._inputs: dict[str, tuple[str, Sequence[int], Place]] = {}
        self._places: dict[str, Place] = {}
        self._classes: dict[str, int] = {}
        self._input_spans: dict[str, Span] = {}
        self._output_spans: dict[str, Span] = {}
        self._labels: Mapping[str, Sequence[str]] | None = None
        self._batched = False

    def add_input(self, name: str, datatype: str, shape: Sequence[int], place: Place) -> None:
        self._inputs[name] = datatype, shape, place

    def add_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        if count := class_count(name, parameters):
            self._classes[name] = count
        if place := place_of(name, parameters):
            self._places[name] = place

    def bind(self, server: ServerApi, request: InferRequest) -> int:
        """For a request that has its model's name and `nbytes`. Returns `read_inputs`' cost."""
        cost = 0
        for name, (datatype, _, place) in self._inputs.items():
            span = self._input_spans[name] = server.shared_memory.span(name, *place)
            request.nbytes += span.byte_size
            if span.on_device:
                cost += BLOCKING
            else:
                cost += span.byte_size if datatype == "BYTES" else copy_cost(span.byte_size)
        for name, place in self._places.items():
            span = self._output_spans[name] = server.shared_memory.span(name, *place)
            request.device_outputs |= span.on_device
        if self._inputs:
            # The server would refuse the request too, but only after the copies had been made.
            server.hold_bytes(request.nbytes)
            server.release_bytes(request.nbytes)
        if self._classes:
            # Now, since the model may be unloading by the time it answers. If it is not there,
            # the server either refuses the request or loads the model for it.
            with suppress(ServingError):
                self._find_labels(server, request)
        return cost

    def read_inputs(self, request: InferRequest) -> None:
        for name, (datatype, shape, _) in self._inputs.items():
            request.inputs[name] = self._input_spans[name].read(name, datatype, shape)

    def prepare(self, server: ServerApi, response: InferResponse) -> int:
        """On the loop, before `apply`, whose cost it returns."""
        if self._classes and self._labels is None:
            self._find_labels(server, response)
        cost = 0
        for name, tensor in response.outputs.items():
            span = self._output_spans.get(name)
            if not isinstance(tensor, np.ndarray) or (span and span.on_device):
                return BLOCKING
            if name in self._classes:
                cost += tensor.size * VALUE_COST
            elif span:
                cost += strings_cost(tensor) if tensor.dtype.hasobject else copy_cost(tensor.nbytes)
        return cost

    def apply(self, response: InferResponse) -> dict[str, Parameters]:
        """Writes outputs to their regions, and returns the parameters that describe those.

        The others end up on the host, as classes if that was asked for.
        """
        placed: dict[str, Parameters] = {}
        outputs = response.outputs = dict(response.outputs)
        for name, tensor in outputs.items():
            if span := self._output_spans.get(name):
                placed[name] = span.write(name, tensor)
            elif count := self._classes.get(name):
                labels = (self._labels or {}).get(name, ())
                outputs[name] = classify(name, on_host(tensor), count, labels, self._batched)
            else:
                outputs[name] = on_host(tensor)
        return placed

    def _find_labels(self, server: ServerApi, about: InferRequest | InferResponse) -> None:
        model = server.model(about.model_name, about.model_version)
        self._labels, self._batched = model.labels, model.config.max_batch_size > 0
