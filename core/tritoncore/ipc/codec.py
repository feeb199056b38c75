"""Tensors and errors, between the plugin API's objects and messages."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tritoncore.errors import Code, ServingError
from tritoncore.ipc.portable.arena import Inbound
from tritoncore.ipc.portable.strings import MOST_INLINE
from tritoncore.ipc.portable.wire import INLINE_BYTES, Message
from tritoncore.messages import Parameters
from tritoncore.tensors import CONFIG_DTYPES, Array, DType, Tensor

TYPE_NUMBERS = {dtype: number for number, dtype in CONFIG_DTYPES.items()}
_BYTES = TYPE_NUMBERS[np.dtype(object)]
# The first eight are in the order of `pb_utils.TritonError`'s numbers.
_CODES = list(Code)


class TensorCodec:
    """The server and a host differ only in where they put what is large or held."""

    def __init__(
        self,
        inbound: Inbound,
        share: Callable[[Array], int],
        pack_held: Callable[[Any], Message],
        unpack_held: Callable[[Message, tuple[int, ...], DType], Any],
    ) -> None:
        self._inbound = inbound
        self._share = share
        self._pack_held = pack_held
        self._unpack_held = unpack_held

    def pack(self, tensors: Mapping[str, Any]) -> list[Message]:
        packed = []
        for name, array in tensors.items():
            number = TYPE_NUMBERS[array.dtype]
            if not isinstance(array, np.ndarray):
                data: object = self._pack_held(array)
            elif number == _BYTES:
                is_few = array.size <= MOST_INLINE
                data = array.ravel().tolist() if is_few else self._pack_held(array)
            elif array.nbytes < INLINE_BYTES:
                data = array.tobytes()
            else:
                data = self._share(array)
            packed.append((name, number, array.shape, data))
        return packed

    def unpack(self, packed: list[Message]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, number, shape, data in packed:
            if type(data) is bytes:
                tensors[name] = np.ndarray(shape, CONFIG_DTYPES[number], data)
            elif type(data) is list:
                tensors[name] = np.array(data, object).reshape(shape)
            elif type(data) is int:
                tensors[name] = self._inbound.get(data, shape, CONFIG_DTYPES[number])
            else:
                tensors[name] = self._unpack_held(data, shape, CONFIG_DTYPES[number])
        return tensors


def pack_parameters(parameters: Parameters | None) -> Parameters | None:
    """A frame takes only exact built-in types."""
    return parameters and {str(key): _exact(value) for key, value in parameters.items()}


def _exact(value: object) -> bool | int | float | str:
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    return str(value)


def pack_error(error: ServingError) -> tuple[str, int]:
    return str(error.message), _CODES.index(error.code)


def unpack_error(error: tuple[str, int]) -> ServingError:
    return ServingError(error[0], _CODES[error[1]])
