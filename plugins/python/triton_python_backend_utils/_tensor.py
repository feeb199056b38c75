"""A named tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from ._datatypes import BF16, BYTES, NAMES, NUMBERS, Array, bfloat16, numpy_to_triton_type
from ._errors import ArgumentError, TritonModelException

if TYPE_CHECKING:
    from ._cuda import DeviceArray

_DLPACK_CPU = 1
_DLPACK_CUDA = 2


class Tensor:
    """As in Triton, it shares a contiguous array of numbers until it is sent, and copies others."""

    __slots__ = ("__weakref__", "_data", "_name", "_type")

    _data: Array | DeviceArray

    def __init__(self, name: str, numpy_array: npt.ArrayLike) -> None:
        if type(name) is not str or not name:
            name = _checked_name(name)
        array = numpy_array if type(numpy_array) is np.ndarray else _as_array(name, numpy_array)
        number = NUMBERS.get(array.dtype)
        if number is None:
            number, array = _converted(name, array)
        if number == BYTES or not array.flags.c_contiguous:
            array = array.copy()
        self._name = name
        self._type = number
        self._data = array

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> Tensor:
        """Shares the memory of a DLPack capsule, or of an object that has `__dlpack__`."""
        from . import _dlpack

        made = Tensor.__new__(Tensor)
        made._name = _checked_name(name)
        made._type, made._data = _dlpack.consume(tensor)
        return made

    def name(self) -> str:
        return self._name

    def triton_dtype(self) -> int:
        return self._type

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def is_cpu(self) -> bool:
        return isinstance(self._data, np.ndarray)

    def as_numpy(self) -> Array:
        """The tensor's own memory, or a copy if that is on a GPU."""
        data = self._data
        array = data if isinstance(data, np.ndarray) else data.to_host()
        return array if self._type != BF16 else array.view(bfloat16())

    def to_dlpack(self) -> Any:
        from . import _dlpack

        if self._type == BYTES:
            raise TritonModelException(f"tensor '{self._name}' is BYTES, which DLPack cannot hold")
        return _dlpack.export(self._type, self._data)

    def __dlpack__(self, stream: int | None = None, **options: Any) -> Any:
        # No stream has to wait: a tensor on a GPU is complete by the time it is made.
        if options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("a Tensor can only be shared on its own device")
        if not options.get("copy"):
            return self.to_dlpack()
        copy = Tensor.__new__(Tensor)
        copy._name, copy._type, copy._data = self._name, self._type, self._data.copy()
        return copy.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        data = self._data
        return (_DLPACK_CPU, 0) if isinstance(data, np.ndarray) else (_DLPACK_CUDA, data.device_id)

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r} {NAMES[self._type]} {self.shape()}>"


def _checked_name(name: object) -> str:
    if isinstance(name, bytes):
        name = name.decode()
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a tensor's name must be text that is not empty, not {name!r}")
    return name.encode().decode()  # A subclass, such as an enum's member, becomes plain text.


def _as_array(name: str, value: npt.ArrayLike) -> Array:
    if value is None or isinstance(value, (Tensor, dict, set)):
        raise ArgumentError(f"tensor '{name}' needs an array, not {type(value).__name__}")
    return np.asarray(value)


def _converted(name: str, array: Array) -> tuple[int, Array]:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    number = numpy_to_triton_type(array.dtype)
    if number is None:
        raise TritonModelException(
            f"tensor '{name}' is {array.dtype}, which has no Triton datatype"
        )
    return number, array.view(np.uint16) if number == BF16 else array


def tensor_list(tensors: Any, what: str) -> list[Tensor]:
    """A list of its own, checked now so that the traceback points at the mistake."""
    if isinstance(tensors, Tensor):
        raise ArgumentError(f"{what} must be a list of tensors, not one tensor")
    checked = list(tensors)
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(
                f"{what} must hold pb_utils.Tensor objects, not {type(tensor).__name__}"
            )
    return checked
