"""The server's end of a worker's sockets and shared memory. For the server's loop only.

It writes to the socket itself: a transport may hold a write back until the loop's next turn, and
the worker would idle while the last batch's responses were encoded.

Large tensors that are not in shared memory yet are copied there as they are packed, up to a limit
for each frame. The rest are copied on a thread, and that frame and all later ones wait for it.
"""

import asyncio
import errno
import math
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tritoncore.backend import CONFIG_DTYPES, Array, Code, ServingError, Tensor
from tritoncore_python.device_tensors import DeviceTensors
from tritoncore_python.input_memory import InputMemory
from tritoncore_python.process import WorkerProcess
from tritoncore_worker import wire
from tritoncore_worker.arena import Inbound
from tritoncore_worker.wire import INLINE_BYTES, Message

_NUMBERS = {dtype: number for number, dtype in CONFIG_DTYPES.items()}
_BYTES = _NUMBERS[np.dtype(object)]
_LOOP_COPY_BYTES = 4 << 20
# In the order of `pb_utils.TritonError`'s numbers.
_CODES = [
    Code.UNKNOWN,
    Code.INTERNAL,
    Code.NOT_FOUND,
    Code.INVALID_ARGUMENT,
    Code.UNAVAILABLE,
    Code.UNSUPPORTED,
    Code.ALREADY_EXISTS,
    Code.CANCELLED,
]


def pack_error(error: ServingError) -> tuple[str, int]:
    return error.message, _CODES.index(
        error.code if error.code in _CODES else Code.INVALID_ARGUMENT
    )


def unpack_error(error: tuple[str, int]) -> ServingError:
    return ServingError(error[0], _CODES[error[1]])


class Link:
    def __init__(
        self,
        process: WorkerProcess,
        memory: InputMemory,
        loop: asyncio.AbstractEventLoop,
        on_broken: Callable[[Exception], None],
    ) -> None:
        self._loop = loop
        self._on_broken = on_broken
        self._reader, self._writer = process.reader, process.writer
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._frames = wire.FrameReader(self._reader)
        self._inbound = Inbound(process.inbound, self._report_released)
        self._memory = memory
        self._lent: dict[int, Array] = {}
        self.handlers: dict[int, Callable[..., None]] = {wire.RELEASE: self._take_back}
        self.device_tensors = DeviceTensors()
        self.is_open = True
        self._outbox: list[Message] = []
        self._unsent = bytearray()
        self._frame_bytes = 0
        """Copied for the frame that is being put together."""
        self._copies: set[asyncio.Future[None]] = set()
        self._held: list[bytes] = []
        self.frames_sent = 0
        self.first_unread_frame = math.inf
        """Once closed: the worker is known not to have read this frame, or any later one."""
        loop.add_reader(self._reader.fileno(), self._read)

    def pack(self, tensors: Mapping[str, Any]) -> list[Message]:
        packed = []
        for name, array in tensors.items():
            number = _NUMBERS[array.dtype]
            if not isinstance(array, np.ndarray):
                data: object = self.device_tensors.lend(array)
            elif number == _BYTES:
                data = array.ravel().tolist()
            elif array.nbytes < INLINE_BYTES:
                data = array.tobytes()
            else:
                data = self._share(array)
            packed.append((name, number, array.shape, data))
        return packed

    def _share(self, array: Array) -> int:
        address = self._memory.address_of(array)
        if address is None or address in self._lent:
            array = self._copy(array)
            address = self._memory.address_of(array)
            assert address is not None
        self._lent[address] = array
        return address

    def _take_back(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            del self._lent[address]

    def _copy(self, array: Array) -> Array:
        place: Array = np.ndarray(array.shape, array.dtype, self._memory.allocate(array.nbytes))
        self._frame_bytes += array.nbytes
        if self._frame_bytes <= _LOOP_COPY_BYTES:
            place[...] = array
        else:
            self._copies.add(copy := self._loop.run_in_executor(None, np.copyto, place, array))
            copy.add_done_callback(self._on_copied)
        return place

    def _on_copied(self, copy: asyncio.Future[None]) -> None:
        self._copies.remove(copy)
        try:
            copy.result()
        except Exception as error:
            self._break(error)
        if self._held and self.is_open and not self._copies:
            held, self._held = self._held, []
            self._transmit(b"".join(held))

    def unpack(self, packed: list[Message]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, number, shape, data in packed:
            if type(data) is bytes:
                tensors[name] = np.ndarray(shape, CONFIG_DTYPES[number], data)
            elif number == _BYTES:
                tensors[name] = np.array(data, object).reshape(shape)
            elif type(data) is int:
                tensors[name] = self._inbound.get(data, shape, CONFIG_DTYPES[number])
            else:
                block = self.device_tensors.take(*data)
                tensors[name] = block.view(0, shape, CONFIG_DTYPES[number])
        return tensors

    def send(self, message: Message) -> None:
        self._outbox.append(message)
        self._flush()

    def post(self, message: Message) -> None:
        """Sends on the loop's next turn, together with whatever else has been posted by then."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def _report_released(self) -> None:
        with suppress(RuntimeError):  # An array may outlive the loop.
            self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if self._inbound.released:
            messages.insert(0, (wire.RELEASE, self._inbound.take_released()))
        if not (messages and self.is_open):
            return
        try:
            data = wire.frame(messages)
        except ValueError:
            # Someone's id or parameter is of a type that cannot be sent. The others' are intact.
            self._outbox = messages[:-1]
            self._loop.call_soon(self._flush)
            raise
        self.frames_sent += 1
        self._frame_bytes = 0
        if self._copies:
            self._held.append(data)
        else:
            self._transmit(data)

    def _transmit(self, data: bytes) -> None:
        if self._unsent:
            self._unsent += data
        elif (sent := self._write(data)) < len(data):
            self._unsent += memoryview(data)[sent:]
            self._loop.add_writer(self._writer.fileno(), self._write_rest)

    def _write_rest(self) -> None:
        del self._unsent[: self._write(self._unsent)]
        if not self._unsent:
            self._loop.remove_writer(self._writer.fileno())

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._writer.send(data)
        except BlockingIOError:
            return 0
        except OSError:  # The worker has gone, which the reader is about to see.
            self._note_unread()
            return len(data)

    def _note_unread(self) -> None:
        self.first_unread_frame = min(self.first_unread_frame, self.frames_sent)

    def _read(self) -> bool:
        """Returns whether there may be more."""
        try:
            for message in self._frames.read():
                self.handlers[message[0]](*message[1:])
        except BlockingIOError:
            return False
        except Exception as error:
            self._break(error)
        return self.is_open

    def _break(self, error: Exception) -> None:
        if self.is_open:
            self._stop()
            self._on_broken(error)

    def _stop(self) -> None:
        self.is_open = False
        self._loop.remove_reader(self._reader.fileno())
        self._loop.remove_writer(self._writer.fileno())

    def close(self) -> None:
        """For a worker whose process has gone. What it wrote before its end is still handled."""
        while self.is_open and self._read():
            pass
        self._stop()
        # Linux reports a reset when a socket's other end is closed with data unread.
        reset = self._writer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET
        if reset or self._unsent or self._held:
            self._note_unread()
        self._unsent.clear()
        self._held.clear()
        self._lent.clear()
        self.device_tensors.clear()
        for part in (self._reader, self._writer, self._inbound):
            part.close()
