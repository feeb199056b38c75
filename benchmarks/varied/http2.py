"""As much of HTTP/2 as unary gRPC calls with small messages need. Anything else is an error."""

import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

import hpack
import numpy as np
from tritonclient.grpc import InferResult, service_pb2

from benchmarks.varied.connection import BadAnswer, Connection, Prepared, Run
from benchmarks.varied.pool import Request

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
HEADER_TABLE_SIZE, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 1, 3, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DEFAULT_WINDOW, DEFAULT_TABLE_SIZE, MAX_FRAME = 65_535, 4096, 16_384
RECEIVE_WINDOW = 2**22
_MESSAGE_PREFIX = 5
_FRAME_HEAD = struct.Struct(">IBI")
"""The length and the type as one number, the flags, and the stream."""


def _frame(kind: int, flags: int, payload: bytes, stream: int = 0) -> bytes:
    return _FRAME_HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def prepare(
    model: str,
    requests: Sequence[Request],
    *,
    headers: Callable[[Sequence[Request]], Iterator[bytes]],
) -> list[Prepared]:
    """The parts are a HEADERS and a DATA frame, cut where the stream's number goes."""
    prepared = []
    for request, block in zip(requests, headers(requests), strict=True):
        message = request.grpc_message(model).SerializeToString()
        body = b"\0" + len(message).to_bytes(4) + message
        if len(body) > MAX_FRAME:
            raise ValueError(f"a message of {len(body)} bytes does not fit in one frame")
        head, data = _frame(HEADERS, END_HEADERS, block), _frame(DATA, END_STREAM, body)
        prepared.append(Prepared(request, request.id.encode(), (head[:5], block + data[:5], body)))
    return prepared


class GrpcConnection(Connection):
    def __init__(self, sock: socket.socket, share: Sequence[Prepared], run: Run) -> None:
        super().__init__(sock, share, run)
        self._calls: dict[int, tuple[Prepared, float, list[bytes]]] = {}
        self._next, self._stream, self._in_flight = next(self.upcoming), 1, 0
        self._largest = max(len(prepared.parts[-1]) for prepared in share)
        self._send_window, self._uncredited = DEFAULT_WINDOW, 0
        self._has_settings = False
        self._decoder = hpack.Decoder()
        self._fields: dict[bytes, dict[str, str]] = {}
        self._output = [
            PREFACE,
            _frame(SETTINGS, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, RECEIVE_WINDOW)),
            _frame(WINDOW_UPDATE, 0, (RECEIVE_WINDOW - DEFAULT_WINDOW).to_bytes(4)),
        ]

    def start(self, in_flight: int) -> None:
        self._in_flight = in_flight
        self._send()

    def received(self, data: bytes) -> None:
        data = self.unread + data
        position, size = 0, len(data)
        while position + 9 <= size:
            word, flags, stream = _FRAME_HEAD.unpack_from(data, position)
            end = position + 9 + (word >> 8)
            if end > size:
                break
            kind, payload, position = word & 255, data[position + 9 : end], end
            if kind == DATA and not flags:
                self._calls[stream][2].append(payload)
                self._uncredited += len(payload)
            elif kind == HEADERS and flags & ~END_STREAM == END_HEADERS:
                fields = self._fields.get(payload) or self._decode_fields(payload)
                if flags & END_STREAM:
                    prepared, started, pieces = self._calls.pop(stream)
                    if fields.get("grpc-status") != "0":
                        raise BadAnswer(f"request {prepared.request.id} ended with {fields}")
                    self.record(prepared, started, b"".join(pieces))
            else:
                self._control(kind, flags, stream, payload)
        self.unread = data[position:]
        self._send()

    def _decode_fields(self, block: bytes) -> dict[str, str]:
        """hpack is slow, so what a block means is remembered until the table changes."""
        table = self._decoder.header_table.dynamic_entries
        before = table.copy()
        fields = dict(self._decoder.decode(block))
        if fields.get(":status", "200") != "200":
            raise BadAnswer(f"the server answered {fields}")
        if table == before:
            self._fields[block] = fields
        else:
            self._fields.clear()
        return fields

    def _control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == WINDOW_UPDATE:
            # A call sends once, within its first window, so only the connection's matters.
            if stream == 0:
                self._send_window += int.from_bytes(payload)
        elif kind == PING:
            self._output.append(_frame(PING, ACK, payload))
        elif kind == SETTINGS:
            if not flags & ACK:
                self._accept_settings(payload)
        elif kind != RST_STREAM or stream in self._calls:
            raise BadAnswer(f"stream {stream} got a frame of type {kind}, flags {flags}: {payload}")

    def _accept_settings(self, payload: bytes) -> None:
        needed = {
            HEADER_TABLE_SIZE: DEFAULT_TABLE_SIZE,
            MAX_CONCURRENT_STREAMS: self._in_flight,
            INITIAL_WINDOW_SIZE: self._largest,
        }
        for setting, value in struct.iter_unpack(">HI", payload):
            if value < needed.get(setting, 0):
                raise BadAnswer(f"HTTP/2 setting {setting} is {value}, below {needed[setting]}")
        self._has_settings = True
        self._output.append(_frame(SETTINGS, ACK, b""))

    def _send(self) -> None:
        run, calls, output, now = self.run, self._calls, self._output, perf_counter()
        if self._uncredited > RECEIVE_WINDOW // 2:
            output.append(_frame(WINDOW_UPDATE, 0, self._uncredited.to_bytes(4)))
            self._uncredited = 0
        if self._has_settings and now < run.deadline:
            for _ in range(self._in_flight - len(calls)):
                parts = self._next.parts
                if len(parts[-1]) > self._send_window or run.sent >= run.limit:
                    break
                self._send_window -= len(parts[-1])
                output.append(self._stream.to_bytes(4).join(parts))
                calls[self._stream] = self._next, now, []
                self._next = next(self.upcoming)
                self._stream += 2
                run.sent += 1
        if output:
            self.socket.sendall(b"".join(output))
            output.clear()

    @staticmethod
    def decode(answer: bytes) -> tuple[str, str, np.ndarray]:
        message = service_pb2.ModelInferResponse.FromString(answer[_MESSAGE_PREFIX:])
        [output] = message.outputs
        return message.id, output.name, InferResult(message).as_numpy(output.name)
