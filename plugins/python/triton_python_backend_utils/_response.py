"""Responses, and the two ends of a stream of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping

from . import _parameters
from ._errors import ArgumentError, TritonError, TritonModelException
from ._tensor import Tensor, tensor_list

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    """Output tensors, or an error."""

    __slots__ = ("__weakref__", "_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | str | None = None,
        parameters: Mapping[str, object] | str | None = None,
    ) -> None:
        given = () if output_tensors is None else output_tensors
        self._tensors = tensor_list(given, "output_tensors")
        self._error = error if error is None else _as_error(error)
        self._parameters = _parameters.checked(parameters) if parameters else None

    def output_tensors(self) -> list[Tensor]:
        return self._tensors[:]

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """As a JSON object."""
        return _parameters.as_json(self._parameters)

    def __repr__(self) -> str:
        return f"<InferenceResponse {self._error or self._tensors!r}>"


def _as_error(error: object) -> TritonError:
    if isinstance(error, TritonError):
        return error
    return TritonError(str(error), error.code if isinstance(error, TritonModelException) else 1)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    try:
        for tensor in inference_response._tensors:
            if tensor._name == name:
                return tensor
    except AttributeError:  # A model's own stand-in for a response, which Triton takes too.
        tensors = inference_response.output_tensors()
        return next((each for each in tensors if each.name() == name), None)
    return None


class InferenceResponseSender(ABC):
    """Sends the responses of one request, from any thread."""

    _closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Copies the response before it returns, and waits while the reader is far behind."""
        if self._closed:
            raise TritonModelException(
                "Unable to send response. Response sender has been closed. "
                "Its final flag was already sent."
            )
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            raise ArgumentError(
                f"flags must be 0 or TRITONSERVER_RESPONSE_COMPLETE_FINAL, not {flags!r}"
            )
        if response is None:
            if not flags:
                raise TritonModelException("send needs a response, the final flag, or both")
        elif not isinstance(response, InferenceResponse):
            raise ArgumentError(
                f"send needs a pb_utils.InferenceResponse, not {type(response).__name__}"
            )
        self._deliver(response, bool(flags))
        if flags:
            self._closed = True

    @abstractmethod
    def is_cancelled(self) -> bool: ...

    @abstractmethod
    def _deliver(self, response: InferenceResponse | None, final: bool) -> None: ...


class ResponseIterator(Iterator[InferenceResponse], AsyncIterator[InferenceResponse]):
    """The responses of a call with `decoupled=True`. The last may have no tensors.

    `async for` reads it without blocking the event loop. Dropping it cancels the call.
    """

    @abstractmethod
    def cancel(self) -> None:
        """Tells the called model to stop. Responses that are under way can still be read."""
