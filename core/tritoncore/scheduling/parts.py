"""A call with more rows than its model's `max_batch_size`, such as the crops from a detector."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tritoncore.errors import ServingError
from tritoncore.messages import InferRequest, InferResponse, OnResponse
from tritoncore.scheduling.job import detached
from tritoncore.scheduling.signature import Signature
from tritoncore.tensors import on_host

# Enough to keep several instances busy, and few enough to leave the queue to others too.
_PARTS_IN_FLIGHT = 16


class CallInParts:
    """Answers once: with the parts' outputs joined in order, or with the first error."""

    def __init__(
        self,
        signature: Signature,
        request: InferRequest,
        rows: int,
        submit: Callable[[InferRequest, OnResponse], object],
        on_response: OnResponse,
    ) -> None:
        self._signature = signature
        self._submit = submit
        self._on_response: OnResponse | None = on_response
        self._firsts = range(0, rows, signature.max_rows)
        self._parts = _split(signature, request, self._firsts)
        self._answers: dict[int, InferResponse] = {}

    def start(self, count: int = _PARTS_IN_FLIGHT) -> None:
        for _, (first, part) in zip(range(count), self._parts, strict=False):
            self._submit(part, partial(self._part_ended, first))

    def _part_ended(self, first: int, response: InferResponse) -> None:
        if self._on_response is None:
            return
        if response.error is None:
            self._answers[first] = response
            try:
                self.start(1)
                if len(self._answers) < len(self._firsts):
                    return
                response = self._join([self._answers[first] for first in self._firsts])
            except ServingError as error:
                response = replace(response, outputs={}, error=detached(error))
        on_response, self._on_response = self._on_response, None
        on_response(response)

    def _join(self, answers: list[InferResponse]) -> InferResponse:
        outputs = {}
        for name in dict.fromkeys(name for answer in answers for name in answer.outputs):
            parts = [on_host(each.outputs[name]) for each in answers if name in each.outputs]
            if len(parts) < len(answers) or len({part.shape[1:] for part in parts}) > 1:
                raise ServingError(
                    f"it ran in {len(answers)} parts because of its max_batch_size, but their "
                    f"outputs '{name}' cannot be joined: {[list(part.shape) for part in parts]}"
                )
            outputs[name] = np.concatenate(parts) if name in self._signature.batched else parts[0]
        parameters = {k: v for each in answers for k, v in (each.parameters or {}).items()}
        return replace(answers[0], outputs=dict(outputs), parameters=parameters or None)


def _split(
    signature: Signature, request: InferRequest, firsts: range
) -> Iterator[tuple[int, InferRequest]]:
    arrays = {name: on_host(tensor) for name, tensor in request.inputs.items()}
    for first in firsts:
        rows = slice(first, first + firsts.step)
        inputs = {n: a[rows] if n in signature.batched else a for n, a in arrays.items()}
        yield first, replace(request, inputs=dict(inputs), device_outputs=False)
