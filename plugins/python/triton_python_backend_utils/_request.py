"""A request: one that `execute` is given, or one that the model makes to call another model."""

from __future__ import annotations

import json
import operator
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, Literal, TypeVar, overload

from . import _host, _parameters
from ._errors import ArgumentError, TritonModelException, member, printable
from ._response import InferenceResponse, InferenceResponseSender, ResponseIterator
from ._tensor import Tensor, tensor_list

T = TypeVar("T")

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


TRITONSERVER_MEMORY_GPU = MemoryType.TRITONSERVER_MEMORY_GPU
TRITONSERVER_MEMORY_CPU = MemoryType.TRITONSERVER_MEMORY_CPU


class PreferredMemory:
    """Where the outputs of a call should be."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        self._type = member(MemoryType, preferred_memory_type)
        self._device_id = operator.index(preferred_device_id)


class InferenceTrace:
    def __init__(self, parent: str = "") -> None:
        self._parent = parent

    def get_context(self) -> str | None:
        """The W3C trace context as a JSON object, or None if the request is not traced."""
        return json.dumps({"traceparent": self._parent}) if self._parent else None


class InferenceRequest:
    # The worker fills in only what differs from these, which keeps a request cheap to make.
    _id = ""
    _model_name = ""
    _model_version = -1
    _correlation_id: int | str = 0
    _flags = 0
    _timeout = 0
    _trace_parent = ""
    _parameters: _parameters.Parameters | None = None
    _preferred_memory: PreferredMemory | None = None
    _release_flags = TRITONSERVER_REQUEST_RELEASE_ALL
    _sender: InferenceResponseSender | None = None

    _inputs: list[Tensor]
    _outputs: Sequence[str]

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, object] | str | None = None,
    ) -> None:
        """`timeout` is the longest wait in the called model's queue, in microseconds."""
        if isinstance(requested_output_names, str):
            raise ArgumentError("requested_output_names must be a list of names, not one")
        self._inputs = tensor_list(inputs, "inputs")
        self._outputs = [printable(name) for name in requested_output_names]
        self._model_name = printable(model_name)
        self._model_version = _version(model_version)
        if preferred_memory is not None:
            self._preferred_memory = _of_type(PreferredMemory, "preferred_memory", preferred_memory)
        if request_id:
            self._id = printable(request_id)
        if isinstance(correlation_id, str):
            self._correlation_id = printable(correlation_id)
        elif correlation_id:
            self._correlation_id = _unsigned("correlation_id", correlation_id)
        if flags:
            self._flags = _unsigned("flags", flags)
        if timeout:
            self._timeout = _unsigned("timeout", timeout)
        if trace is not None:
            self._trace_parent = _of_type(InferenceTrace, "trace", trace)._parent
        if parameters:
            self._parameters = _parameters.checked(parameters)

    def inputs(self) -> list[Tensor]:
        return self._inputs[:]

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = _unsigned("flags", flags)

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        """As a JSON object."""
        return _parameters.as_json(self._parameters)

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._trace_parent)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            self._sender = _host.current.make_sender()
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def set_release_flags(self, flags: int) -> None:
        if flags not in (TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE):
            raise TritonModelException(f"{flags!r} is not a TRITONSERVER_REQUEST_RELEASE_ flag")
        self._release_flags = flags

    @overload
    def exec(self, decoupled: Literal[False] = False) -> InferenceResponse: ...

    @overload
    def exec(self, decoupled: Literal[True]) -> ResponseIterator: ...

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Calls the model and waits. A failure comes back as a response with an error."""
        return _host.current.stream(self) if decoupled else _host.current.infer(self)

    @overload
    def async_exec(self, decoupled: Literal[False] = False) -> Awaitable[InferenceResponse]: ...

    @overload
    def async_exec(self, decoupled: Literal[True]) -> Awaitable[ResponseIterator]: ...

    def async_exec(self, decoupled: bool = False) -> Awaitable[Any]:
        """Starts the call at once, and returns a future of the running event loop."""
        import asyncio

        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if decoupled:
            future.set_result(_host.current.stream(self))
        else:
            _host.current.infer_into(self, future)
        return future

    def __repr__(self) -> str:
        return f"<InferenceRequest {self._id!r} {self._inputs!r}>"


def _of_type(kind: type[T], what: str, value: object) -> T:
    if not isinstance(value, kind):
        raise ArgumentError(f"{what} must be a pb_utils.{kind.__name__}, not {value!r}")
    return value


def _version(value: Any) -> int:
    with suppress(TypeError, ValueError):
        if int(value) == float(value):
            return int(value)
    raise ArgumentError(f"model_version must be a whole number, not {value!r}")


def _unsigned(what: str, value: int) -> int:
    with suppress(TypeError):
        if 0 <= (number := int(operator.index(value))) < 2**64:
            return number
    raise ArgumentError(f"{what} must be a whole number between 0 and 2**64 - 1, not {value!r}")


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    try:
        for tensor in inference_request._inputs:
            if tensor._name == name:
                return tensor
    except AttributeError:  # A model's own stand-in for a request, which Triton takes too.
        return next((each for each in inference_request.inputs() if each.name() == name), None)
    return None
