"""HTTP/2's vocabulary, the limits that this server announces, and the frames that it sends."""

from enum import IntEnum
from struct import Struct

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Plain integers, because every frame is compared with them.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20

HEADER = Struct(">IBI")
"""A frame's first nine bytes: its length << 8 | its type, its flags, and its stream."""
SETTING = Struct(">HI")
MAX_31_BITS = 2**31 - 1

# What holds until the peer's settings say otherwise.
DEFAULT_WINDOW = 65535
DEFAULT_FRAME_BYTES = 16384
DEFAULT_TABLE_BYTES = 4096

MAX_CALLS = 16384
MAX_FRAME_BYTES = 4 << 20
MAX_HEADER_LIST_BYTES = 16 << 10
STREAM_WINDOW = 4 << 20
# Streams' windows and --max-held-bytes bound memory. This one only has to stay out of the way.
CONNECTION_WINDOW = 1 << 30


class Setting(IntEnum):
    HEADER_TABLE_SIZE = 1
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class Reason(IntEnum):
    """Why a stream or a connection ends."""

    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """The client broke a rule in a way that ends its connection."""

    def __init__(self, message: str, reason: Reason = Reason.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.reason = reason


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def varint(number: int) -> bytes:
    """Seven bits at a time, lowest first, as both HPACK and protobuf have it."""
    if number < 0x80:
        return number.to_bytes()
    return (number & 0x7F | 0x80).to_bytes() + varint(number >> 7)


def literal(name: bytes, value: bytes, *, indexed: bool = False) -> bytes:
    """A header spelled out in HPACK. If `indexed`, the client also adds it to its table."""
    size = varint(len(value)) if len(value) < 0x7F else b"\x7f" + varint(len(value) - 0x7F)
    return (b"\x40" if indexed else b"\0") + varint(len(name)) + name + size + value


def window_update(stream_id: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def reset(stream_id: int, reason: Reason) -> bytes:
    return frame(RST_STREAM, 0, stream_id, reason.to_bytes(4))


def go_away(last_stream_id: int, reason: Reason = Reason.NO_ERROR, text: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + reason.to_bytes(4) + text.encode())


_OUR_SETTINGS = (
    SETTING.pack(Setting.MAX_CONCURRENT_STREAMS, MAX_CALLS)
    + SETTING.pack(Setting.INITIAL_WINDOW_SIZE, STREAM_WINDOW)
    + SETTING.pack(Setting.MAX_FRAME_SIZE, MAX_FRAME_BYTES)
    + SETTING.pack(Setting.MAX_HEADER_LIST_SIZE, MAX_HEADER_LIST_BYTES)
)
GREETING = frame(SETTINGS, 0, 0, _OUR_SETTINGS) + window_update(
    0, CONNECTION_WINDOW - DEFAULT_WINDOW
)
