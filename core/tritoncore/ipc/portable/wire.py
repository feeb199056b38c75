"""The messages between the server and a child, and their framing on the socket.

A frame is a length and a marshalled list of messages. A message is a tuple that starts with its
kind, and holds only exact built-in types. Some parts recur:

    tensor   (name, datatype number, shape, data)
    data     bytes, a list of bytes, an arena's address, or a tuple that starts with the token
             of a tensor that the server holds: one on a GPU, or one of many strings
    error    (message, code number)
    result   (tensors, parameters or None, error or None)

A request is known by its `key`; an execution, a call and a command by their `number`. What stands
in angle brackets below is only for hosts.
"""

from __future__ import annotations

import marshal
import socket
import struct
from typing import Any

Message = tuple[Any, ...]

# To the child.
COMMAND = 0  # number, name, arguments: a step of a model's life, answered by OUTCOME
# number, [(key, id, tensors, output names, parameters, rarer fields or None)], <instance, details>
EXECUTE = 1
CANCEL = 2  # key
CREDIT = 3  # key, responses, bytes
CALL_RESPONSE = 4  # number, result, final, model version
ANSWER = 5  # number, value, error
SHOW_TASKS = 6

# To the server.
STARTED = 9
OUTCOME = 10  # number, value, error
EXECUTED = 11  # number, [result, RESCHEDULE, or None where a RESPONSE answers], <compute times>
YIELDED = 12  # number: an async execute is still running, but the next may start
RESPONSE = 13  # key, result or None, final, bytes
CALL = 14  # number, (execution's number, keys), streamed, the request's fields, <model, priority>
CALL_READ = 15  # number
CALL_CANCEL = 16  # number, whether its reader has gone
ASK = 17  # number or 0 for no answer, service, arguments
LOG = 18  # level, text, <logger, file, line>
HEALTH = 19  # <instance>, a method of InstanceHealth, its arguments

# Either way.
RELEASE = 20  # addresses in the receiver's arena

RESCHEDULE = 1

INLINE_BYTES = 32 << 10
"""Smaller tensors travel inside the message."""
RESPONSE_OVERHEAD = 1024
"""What a response is charged beside its data, so that a byte limit also bounds tiny ones."""

BYTES_ELEMENT_OVERHEAD = 48
"""A `bytes` object's header and the pointer to it."""

_MARSHAL_VERSION = 4  # The newest that every supported Python reads.
HEADER = struct.Struct("<Q")
_READ_BYTES = 256 << 10


def frame(messages: list[Message]) -> bytes:
    payload = marshal.dumps(messages, _MARSHAL_VERSION)
    return HEADER.pack(len(payload)) + payload


class FrameReader:
    """Reads messages from a socket. One thread at a time may use it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._partial = bytearray()

    def read(self, flags: int = 0) -> list[Message]:
        """Reads once, and returns the messages that this completed. Raises EOFError at the end."""
        count = self._connection.recv_into(self._scratch, 0, flags)
        if not count:
            raise EOFError
        if self._partial:
            self._partial += self._scratch[:count]
            with memoryview(self._partial) as data:
                messages, used = _parse(data, len(data))
            del self._partial[:used]
        else:
            messages, used = _parse(self._scratch, count)
            if used < count:
                self._partial += self._scratch[used:count]
        return messages


def _parse(data: memoryview, end: int) -> tuple[list[Message], int]:
    messages: list[Message] = []
    position = 0
    while (start := position + HEADER.size) <= end:
        stop = start + HEADER.unpack_from(data, position)[0]
        if stop > end:
            break
        messages += marshal.loads(data[start:stop])
        position = stop
    return messages, position
