"""Tensors, responses and errors, between `pb_utils` objects and messages."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np

from triton_python_backend_utils import (
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
    _host,
)
from triton_python_backend_utils._datatypes import BYTES, STORAGE, byte_strings
from triton_python_backend_utils._errors import printable
from tritoncore.ipc.portable import strings
from tritoncore.ipc.portable.arena import Inbound, Outbound
from tritoncore.ipc.portable.wire import (
    BYTES_ELEMENT_OVERHEAD,
    INLINE_BYTES,
    RESPONSE_OVERHEAD,
    Message,
)

from .devices import Lent, Staying, hand_over, report_if_ruined

_new = object.__new__


def unpack_tensors(packed: list[Message], arena: Inbound) -> list[Tensor]:
    """The arrays are writable, and the model may keep them."""
    tensors = []
    for name, number, shape, data in packed:
        tensor = _new(Tensor)
        tensor._name = name
        tensor._type = number
        if type(data) is bytes:
            tensor._data = np.ndarray(shape, STORAGE[number], bytearray(data))
        elif type(data) is list:
            tensor._data = np.array(data, object).reshape(shape)
        elif type(data) is int:
            tensor._data = arena.get(data, shape, STORAGE[number])
        else:
            tensor._data = cast("Any", Lent(data[0], data[1], shape, STORAGE[number]))
        tensors.append(tensor)
    return tensors


def fetch_lent(tensors: list[Tensor], arena: Inbound, stay_on_gpu: bool) -> None:
    """Gets the values of those that the server holds. Until then the model must not see them."""
    for tensor in tensors:
        lent: object = tensor._data
        if isinstance(lent, Lent):
            array = lent.fetch() if stay_on_gpu else None
            if array is None:
                packed = _host.current.ask("tensor_to_host", lent.token)
                data: Any = unpack_tensors(packed, arena)[0]._data
                tensor._data = strings.split(data, lent.shape) if tensor._type == BYTES else data
            else:
                tensor._data = array


def pack_tensors(tensors: Iterable[Tensor], arena: Outbound, stay_on_gpu: Staying) -> list[Message]:
    """Copies the values, so the model may then overwrite them."""
    packed: list[Message] = []
    data: Any
    try:
        for tensor in tensors:
            array = tensor._data
            if not isinstance(array, np.ndarray):
                stays = stay_on_gpu is True or tensor._name in (stay_on_gpu or ())
                if stays and (data := hand_over(array)):
                    packed.append((tensor._name, tensor._type, array.shape, data))
                    continue
                array = array.to_host()
            if tensor._type == BYTES:
                data = byte_strings(array)
                if array.size > strings.MOST_INLINE:
                    data = _hand_over_strings(data, array.shape, arena)
            elif array.nbytes < INLINE_BYTES:
                data = array.tobytes()
            else:
                data = arena.put(array)
            packed.append((tensor._name, tensor._type, array.shape, data))
    except BaseException:
        discard(packed, arena)
        raise
    return packed


def _hand_over_strings(items: list[bytes], shape: tuple[int, ...], arena: Outbound) -> Message:
    """Their token, and their length in all."""
    joined = pack_tensors([Tensor("joined", strings.join(np.array(items, object)))], arena, False)
    return _host.current.ask("receive_strings", joined, shape), sum(map(len, items))


def discard(packed: list[Message], arena: Outbound) -> None:
    """Frees tensors that were packed and will not be sent."""
    arena.reclaim(data for *_, data in packed if type(data) is int)
    for *_, data in packed:
        if type(data) is tuple:
            _host.current.tell("drop_tensor", data[0])


def weight(packed: list[Message]) -> int:
    """About how much memory a response with these tensors takes while it waits to be read."""
    total = RESPONSE_OVERHEAD
    for _, number, shape, data in packed:
        if type(data) is bytes:
            total += len(data)
        elif type(data) is list:
            total += sum(map(len, data)) + BYTES_ELEMENT_OVERHEAD * len(data)
        elif number == BYTES:
            total += data[-1] + BYTES_ELEMENT_OVERHEAD * math.prod(shape)
        else:
            total += STORAGE[number].itemsize * math.prod(shape)
    return total


def unpack_response(result: Message, arena: Inbound) -> InferenceResponse:
    tensors, parameters, error = result
    response = _new(InferenceResponse)
    response._tensors = unpack_tensors(tensors, arena)
    response._parameters = parameters
    response._error = unpack_error(error) if error else None
    return response


def unpack_error(error: tuple[str, int]) -> TritonError:
    """The server's further codes all name a caller's mistake."""
    message, code = error
    return TritonError(message, code if code <= TritonError.CANCELLED else TritonError.INVALID_ARG)


def failure(message: str, code: int = TritonError.INTERNAL) -> Message:
    """A result that holds only an error. Every failure passes here, even one that was caught."""
    report_if_ruined()
    return [], None, (message, int(code))


def describe(exception: BaseException, model_folder: str) -> tuple[str, int]:
    """The error for a client: the exception, and the model's last line that it passed through."""
    text = f"{type(exception).__name__}: {exception}"
    for frame, line in reversed(list(traceback.walk_tb(exception.__traceback__))):
        if frame.f_code.co_filename.startswith(model_folder):
            text += f" (at {Path(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name})"
            break
    code = exception.code if isinstance(exception, TritonModelException) else TritonError.INTERNAL
    return printable(text), int(code)


def format_traceback(exception: BaseException) -> str:
    """Without the worker's own frames at the top."""
    frames = exception.__traceback__
    ours = (str(Path(__file__).parent), "<frozen importlib")
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return printable(
        "".join(traceback.format_exception(type(exception), exception, frames)).strip()
    )
