"""Gathers a call's DATA into messages, each a five-byte prefix and that many bytes."""

from collections.abc import Callable
from struct import Struct
from typing import Protocol, TypeAlias

import numpy as np

from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.http2.calls import Incoming

PREFIX = Struct(">BI")
"""Whether the message is compressed, and its size."""
SMALL_BYTES = 32 << 10
"""Up to here, copying a message costs less than avoiding the copy."""
# A prefix is only a claim, so a buffer is at most this many times what has arrived. A message that
# outgrows its first buffer therefore has about a sixteenth of its bytes copied again.
_TRUST = 16
_ALIGNMENT = 64
_NOTHING = memoryview(b"")


class Budget(Protocol):
    """The server's count of the bytes that it holds for requests."""

    def hold_bytes(self, count: int) -> None: ...

    def release_bytes(self, count: int) -> None: ...


Memory: TypeAlias = Callable[[memoryview, int], memoryview]
"""Given the first bytes of a large message, returns room of the given size for it."""


def too_large(size: int | str, limit: int) -> ServingError:
    return ServingError(
        f"the message is larger than max ({size} vs. {limit} bytes; --grpc-max-message-size)",
        Code.TOO_LARGE,
    )


def plain_memory(opening: memoryview, size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class Assembler:
    """Its buffers count toward the budget until they leave it as messages."""

    def __init__(self, budget: Budget, memory: Memory, max_size: int) -> None:
        self.compressed = 0
        """Whether the latest message is."""
        self.waiting = 0
        """How many bytes were put by, and are yet to be looked at."""
        self.filled = 0
        """How much of an unfinished message's body there is."""
        self._budget = budget
        self._memory = memory
        self._max_size = max_size
        self._prefix = b""
        self._size = 0
        self._body = _NOTHING
        # What was put by: a part that is being read, and a part that may still grow.
        self._front = _NOTHING
        self._back = bytearray()

    @property
    def is_partway(self) -> bool:
        return bool(self._prefix)

    def room(self) -> memoryview:
        """The place of the next bytes. `take` does not copy those that are already there."""
        return _NOTHING if self.waiting else self._body[self.filled :]

    def take(self, data: memoryview) -> tuple[Incoming | None, memoryview]:
        """Reads toward one message. Returns it if it is whole, and the rest of `data`."""
        if missing := PREFIX.size - len(self._prefix):
            self._prefix += data[:missing]
            data = data[missing:]
            if len(self._prefix) < PREFIX.size:
                return None, data
            self._read_prefix()
            size = self._size
            if size <= len(data) and size <= SMALL_BYTES:
                self._prefix = b""
                return data[:size].tobytes(), data[size:]

        start, count = self.filled, min(len(data), self._size - self.filled)
        if start + count > len(self._body):
            self._grow(start + count, self._body[:start] if start else data)
        body = self._body
        self.filled += count
        if count and data.obj is not body.obj:
            body[start : self.filled] = data[:count]
        if self.filled == self._size:
            self._budget.release_bytes(self.filled)
            self._prefix, self._body, self.filled = b"", _NOTHING, 0
            return body.toreadonly() if len(body) > SMALL_BYTES else body.tobytes(), data[count:]
        return None, data[count:]

    def put_by(self, data: memoryview) -> None:
        """Keeps bytes that nobody has asked for yet."""
        self._budget.hold_bytes(len(data))
        self.waiting += len(data)
        self._back += data

    def take_waiting(self) -> Incoming | None:
        if not self._front:
            self._front, self._back = memoryview(self._back), bytearray()
        message, rest = self.take(self._front)
        self._budget.release_bytes(used := len(self._front) - len(rest))
        self.waiting -= used
        self._front = rest or _NOTHING
        return message

    def clear(self) -> None:
        self._budget.release_bytes(len(self._body) + self.waiting)
        self.filled = self.waiting = 0
        self._prefix, self._back = b"", bytearray()
        self._body = self._front = _NOTHING

    def _grow(self, needed: int, opening: memoryview) -> None:
        size, old = self._size, self._body
        while size // _TRUST >= needed:
            size //= _TRUST
        is_final = size == self._size > SMALL_BYTES and not self.compressed
        new = _allocate(self._memory if is_final else plain_memory, opening, size)
        self._budget.hold_bytes(size - len(old))
        new[: self.filled] = old[: self.filled]
        self._body = new

    def _read_prefix(self) -> None:
        self.compressed, self._size = PREFIX.unpack(self._prefix)
        if self.compressed > 1:
            raise invalid(f"a message starts with the byte {self.compressed}, not 0 or 1")
        if self._size > self._max_size:
            raise too_large(self._size, self._max_size)


def _allocate(memory: Memory, opening: memoryview, size: int) -> memoryview:
    """Its end is aligned, which aligns the tensor that ends a request."""
    slack = -size % _ALIGNMENT
    try:
        return memory(opening, slack + size)[slack:]
    except MemoryError:
        raise ServingError(f"there is no memory for {size} bytes", Code.TOO_LARGE) from None
