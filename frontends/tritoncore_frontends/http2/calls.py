"""What a transport and the service's handlers know of each other.

Handlers see messages in their wire form, and everything here runs on the event loop. A transport
never calls back from inside one of its own methods.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

from tritoncore.errors import Code, ServingError, as_serving_error, shutting_down

logger = logging.getLogger("tritoncore.grpc")

Metadata: TypeAlias = dict[bytes, bytes]
"""A call's headers. The values of a repeated one are joined with commas."""


class Status(IntEnum):
    """The gRPC status codes that this server sends."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


@dataclass(frozen=True, slots=True)
class Scattered:
    """A large message, left in pieces so that its tensors need not be copied to be sent."""

    pieces: Sequence[bytes | memoryview]
    size: int

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)


Incoming: TypeAlias = bytes | memoryview
"""The handler's to keep. A view is read-only."""
Outgoing: TypeAlias = bytes | Scattered


class Call(Protocol):
    metadata: Metadata
    """A unary call may drop it once its handler has returned."""
    deadline_ns: int
    """By `time.monotonic_ns`; 0 for none."""


class UnaryCall(Call, Protocol):
    """A call with one request. Its handler ends it once, even after a cancellation."""

    is_open: bool
    on_close: Callable[[], object] | None
    """Set by the handler; called once the reply has left, or the call has ended in another way."""

    def reply(self, message: Outgoing) -> None: ...

    def fail(self, error: ServingError) -> None: ...


class StreamCall(Call, Protocol):
    """A streaming call, with at most one read and one write under way."""

    async def read(self) -> Incoming | None:
        """None means that the client has closed its side."""

    async def write(self, message: Outgoing) -> None: ...


@dataclass(frozen=True, slots=True)
class Unary:
    """A method whose handler ends the call, now or later, or else raises."""

    handle: Callable[[UnaryCall, Incoming], None]


@dataclass(frozen=True, slots=True)
class Streaming:
    """A method whose handler ends the call by returning or raising. A client may cancel it."""

    handle: Callable[[StreamCall], Coroutine[Any, Any, None]]


Method: TypeAlias = Unary | Streaming
Router: TypeAlias = Callable[[bytes, Metadata], Method]
"""Finds the method at a path, or raises the call's refusal before any message is read."""


class Transport(Protocol):
    """A listening gRPC server."""

    async def start(self, listeners: Sequence[socket.socket]) -> None: ...

    async def send_away(self, secs: float) -> None:
        """Asks clients to make their next calls on new connections, which it still accepts."""

    async def stop(self, timeout: float) -> None:
        """Closes the port, and waits for the replies that are on their way."""


_STATUS_CODES = {
    Code.UNKNOWN: Status.UNKNOWN,
    Code.INTERNAL: Status.INTERNAL,
    Code.NOT_FOUND: Status.NOT_FOUND,
    Code.INVALID_ARGUMENT: Status.INVALID_ARGUMENT,
    Code.UNAVAILABLE: Status.UNAVAILABLE,
    Code.UNSUPPORTED: Status.UNIMPLEMENTED,
    Code.ALREADY_EXISTS: Status.ALREADY_EXISTS,
    Code.CANCELLED: Status.CANCELLED,
    Code.PERMISSION_DENIED: Status.PERMISSION_DENIED,
    Code.TOO_LARGE: Status.RESOURCE_EXHAUSTED,
    Code.UNAUTHENTICATED: Status.UNAUTHENTICATED,
}
# Details travel percent-encoded in a trailer. Clients refuse trailers over 8 KiB, and nginx over
# 4 KiB, losing the status with them.
_MAX_DETAILS = 3500
UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def status_of(error: ServingError) -> tuple[Status, str]:
    """The code and details to send. A long text keeps both ends: a traceback's cause is last."""
    text = error.message.encode(errors="backslashreplace")
    kept, keep = text, _MAX_DETAILS // 2
    while len(kept) + 2 * len(kept.translate(None, UNESCAPED)) > _MAX_DETAILS:
        keep = min(keep, len(text) // 2) * 9 // 10
        kept = text[:keep] + b" [...] " + text[-keep:]
    return _STATUS_CODES[error.code], kept.decode(errors="ignore")


def reportable(error: Exception) -> ServingError:
    """What to tell the client. Anything but a ServingError is our own fault, and is logged."""
    if not isinstance(error, ServingError):
        logger.error("a gRPC handler failed", exc_info=error)
    # Its frames hold the message, and any cycle through them would wait for the collector.
    error.__traceback__ = error.__context__ = None
    return as_serving_error(error)


async def until(
    stopping: asyncio.Future[None],
    handle: Callable[[StreamCall], Coroutine[Any, Any, None]],
    call: StreamCall,
) -> None:
    """Runs `handle`, but cuts it short with an error when the server stops."""
    task = asyncio.create_task(handle(call))
    try:
        await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        if not task.cancel():
            task.result()
    if not task.done():
        raise shutting_down()


def join_repeated(fields: Iterable[tuple[bytes, bytes]]) -> Metadata:
    metadata: Metadata = {}
    for name, value in fields:
        metadata[name] = metadata[name] + b", " + value if name in metadata else value
    return metadata
