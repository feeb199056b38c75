"""Tensors on a GPU, and many strings, on their way to or from the server's `held_tensors`.

A crossing waits for the server, so the reading thread must not make one. On a GPU it is one copy
within the card, which has run only on a stand-in driver.
"""

import logging
import threading
from dataclasses import dataclass
from typing import Any

from tritoncore.devices.driver import CudaError
from tritoncore.devices.tensor import CudaTensor
from tritoncore.errors import ServingError
from tritoncore.ipc.codec import TensorCodec, unpack_error
from tritoncore.ipc.portable import strings, wire
from tritoncore.ipc.portable.channel import Channel
from tritoncore.ipc.portable.wire import Message
from tritoncore.tensors import Array, DeviceTensor, DType, Tensor

logger = logging.getLogger("tritoncore.host")


def ask(channel: Channel, service: str, *arguments: object) -> Any:
    value, error = channel.ask(service, arguments)
    if error:
        raise unpack_error(error)
    return value


@dataclass
class _Filled:
    """An output that has been copied into the server's memory."""

    token: int
    shape: tuple[int, ...]
    dtype: DType


@dataclass
class _Lent:
    """Stands for a tensor that the server holds for this host, until it is dropped."""

    devices: "Devices"
    token: int
    device_id: int
    shape: tuple[int, ...]
    dtype: DType

    def __del__(self) -> None:
        self.devices.awaited.discard(self.token)
        self.devices.drop(self.token)


class Devices:
    def __init__(self, channel: Channel) -> None:
        self.awaited: set[int] = set()
        """Empty unless some tensor is waiting to be fetched."""
        self.codec = TensorCodec(channel.inbound, channel.outbound.put, self._name, self._expect)
        self._channel = channel
        self._has_warned = False
        self._mappings: dict[bytes, CudaTensor] = {}
        self._mapping = threading.Lock()

    def _name(self, tensor: _Filled | Array) -> Message:
        if isinstance(tensor, _Filled):
            return (tensor.token,)
        joined = self.codec.pack({"": strings.join(tensor)})
        return (ask(self._channel, "receive_strings", joined, tensor.shape),)

    def _expect(self, data: Message, shape: tuple[int, ...], dtype: DType) -> _Lent:
        token, device_id = data
        self.awaited.add(token)
        return _Lent(self, token, device_id, shape, dtype)

    def drop(self, token: int) -> None:
        self._channel.defer((wire.ASK, 0, "drop_tensor", (token,)))

    def fetch(self, tensors: dict[str, Any], stay_on_gpu: bool, device_id: int | None) -> None:
        """Gets the values of those that are lent. Without `device_id`, each stays where it is."""
        for name, lent in tensors.items():
            if isinstance(lent, _Lent):
                target = lent.device_id if device_id is None else device_id
                stays = stay_on_gpu and all(lent.shape) and not lent.dtype.hasobject
                copy = self._copy_in(lent, target) if stays else None
                tensors[name] = copy or self._through_host(lent)

    def _through_host(self, lent: _Lent) -> Tensor:
        array: Any = self.codec.unpack(ask(self._channel, "tensor_to_host", lent.token))[""]
        return strings.split(array, lent.shape) if lent.dtype.hasobject else array

    def _copy_in(self, lent: _Lent, device_id: int) -> CudaTensor | None:
        try:
            exported = ask(self._channel, "export_tensor", lent.token, device_id)
            return CudaTensor.copy_of(self._open(exported, device_id, lent), device_id)
        except ServingError as error:
            self._note_detour(error)
            return None

    def _open(self, exported: Message, device_id: int, like: _Lent | CudaTensor) -> CudaTensor:
        handle, offset, stays_valid = exported
        with self._mapping:
            memory = self._mappings.get(handle) or CudaTensor.open_ipc(handle, device_id)
            if stays_valid:
                self._mappings[handle] = memory
        return memory.view(offset, like.shape, like.dtype)

    def hand_over(self, tensor: DeviceTensor) -> _Filled | None:
        """None if it has to go through the host's memory."""
        if not (isinstance(tensor, CudaTensor) and tensor.nbytes):
            return None
        token, gpu = None, tensor.device_id
        try:
            token, exported = ask(self._channel, "allocate_tensor", tensor.nbytes, gpu)
            self._open(exported, gpu, tensor).write(tensor)
        except ServingError as error:
            if token is not None:
                self.drop(token)
            self._note_detour(error)
            return None
        return _Filled(token, tensor.shape, tensor.dtype)

    def _note_detour(self, error: ServingError) -> None:
        if isinstance(error, CudaError) and error.sticky:
            raise error
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Tensors on a GPU cross to the server through main memory: %s", error)
