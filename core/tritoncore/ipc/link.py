"""The server's end of a child's sockets and shared memory. For the server's loop only.

It writes to the socket itself: a transport may hold a write back until the loop's next turn, and
the child would idle while the last batch's responses were encoded.

Large tensors that are not in shared memory yet are copied there as they are packed, up to a limit
for each frame. The rest are copied on a thread, and that frame and all later ones wait for it.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from tritoncore.ipc.codec import TensorCodec
from tritoncore.ipc.held_tensors import HeldTensors
from tritoncore.ipc.input_memory import InputMemory
from tritoncore.ipc.portable import wire
from tritoncore.ipc.portable.arena import Inbound
from tritoncore.ipc.portable.wire import Message
from tritoncore.ipc.process import ChildProcess
from tritoncore.tensors import Array

_LOOP_COPY_BYTES = 4 << 20


class Link:
    def __init__(
        self,
        process: ChildProcess,
        memory: InputMemory,
        loop: asyncio.AbstractEventLoop,
        on_broken: Callable[[Exception], None],
    ) -> None:
        self._loop = loop
        self._on_broken = on_broken
        self._process = process
        self._reader, self._writer = process.reader, process.writer
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._frames = wire.FrameReader(self._reader)
        self._inbound = Inbound(process.inbound, self._report_released)
        self._memory = memory
        self._lent: dict[int, Array] = {}
        self.handlers: dict[int, Callable[..., None]] = {wire.RELEASE: self._take_back}
        self.held_tensors = held = HeldTensors()
        codec = TensorCodec(self._inbound, self._share, held.lend, held.take_filled)
        self.pack, self.unpack = codec.pack, codec.unpack
        self.is_open = True
        self._outbox: list[Message] = []
        self._unsent = bytearray()
        self._frame_bytes = 0
        """Copied for the frame that is being put together."""
        self._copies: set[asyncio.Future[None]] = set()
        self._held: list[bytes] = []
        self.bytes_sent = 0
        """Where the latest frame ends, written or not."""
        self.bytes_read = 0
        """Once closed: how far the child had read."""
        self._bytes_written = 0
        loop.add_reader(self._reader.fileno(), self._read)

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
        self.bytes_sent += len(data)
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
            written = self._writer.send(data)
        except BlockingIOError:
            return 0
        self._bytes_written += written
        return written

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
        """For a child whose process has gone. What it wrote before its end is still handled."""
        while self.is_open and self._read():
            pass
        self._stop()
        self.bytes_read = self._bytes_written - self._process.count_unread()
        del self._frames  # Its buffer is large, and this object waits for the collector.
        self._unsent.clear()
        self._held.clear()
        self._lent.clear()
        self.held_tensors.clear()
        self._inbound.close()
        self._process.close_sockets()
