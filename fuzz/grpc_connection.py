"""Fuzz the direct gRPC transport: whatever a client sends, and however it is cut into reads,
nothing is raised or logged, only whole frames go out, and no call or held byte outlives it.

python fuzz/grpc_connection.py -max_total_time=60 [CORPUS_FOLDER]
"""

import argparse
import asyncio
import logging
import sys
import tempfile
import zlib
from pathlib import Path

import atheris
import hpack

with atheris.instrument_imports(include=["tritoncore_frontends.http2"]):
    from tritoncore.errors import Code, ServingError
    from tritoncore_frontends.grpc import add_arguments
    from tritoncore_frontends.http2 import frames
    from tritoncore_frontends.http2.calls import Streaming, Unary, logger
    from tritoncore_frontends.http2.connection import Connection
    from tritoncore_frontends.http2.frames import frame
    from tritoncore_frontends.http2.port import Port
    from tritoncore_frontends.kserve.grpc.reflection import reflect

LOOP = asyncio.new_event_loop()
PARSER = argparse.ArgumentParser()
add_arguments(PARSER)
OPTIONS = PARSER.parse_args(["--grpc-max-message-size=100000"])
METHODS = {
    b"/echo": Unary(lambda call, message: call.reply(bytes(message))),
    b"/long": Unary(lambda call, _: call.reply(bytes(70_000))),
    b"/wait": Unary(lambda *_: None),
    b"/chat": Streaming(reflect),
}
FAULTS: list[object] = []


class World(asyncio.Transport):
    """All that surrounds one connection: its socket, its methods and the budget."""

    def __init__(self) -> None:
        super().__init__({"peername": None})
        self.written = bytearray()
        self.held = 0

    def route(self, path: bytes, _: object) -> Unary | Streaming:
        if path not in METHODS:
            raise ServingError("no such method", Code.UNSUPPORTED)
        return METHODS[path]

    def hold_bytes(self, count: int) -> None:
        if self.held + count > 6000:
            raise ServingError("too much is held", Code.UNAVAILABLE)
        self.held += count

    def release_bytes(self, count: int) -> None:
        self.held -= count
        assert self.held >= 0

    def write(self, data: bytes) -> None:
        self.written += data

    def nothing(self, *_: object) -> int:
        return 0

    is_closing = can_write_eof = get_write_buffer_size = set_write_buffer_limits = nothing
    close = pause_reading = resume_reading = nothing


async def converse(style: int, data: bytes) -> None:
    world = World()
    port = Port(world.route, OPTIONS, world, write_timeout=0, free_header_bytes=2000)
    connection = Connection(port, set())
    connection.connection_made(world)
    data = frames.PREFACE + frame(frames.SETTINGS, 0, 0) + data
    while data:
        room = connection.get_buffer(-1)
        count = min(len(room), len(data), (style & 0x7F) ** 2 + 7)
        room[:count], data = data[:count], data[count:]
        connection.buffer_updated(count)
        if style & 0x80:
            (connection.resume_writing if connection.sender.paused else connection.pause_writing)()
            await asyncio.sleep(0)
    await asyncio.sleep(0)
    connection.connection_lost(None)
    await asyncio.sleep(0)
    assert not (FAULTS or world.held or connection.calls or len(asyncio.all_tasks()) > 1), FAULTS
    position = 0
    while position < len(world.written):
        position += 9 + int.from_bytes(world.written[position : position + 3])
    assert position == len(world.written)


def try_one(data: bytes) -> None:
    if data:
        LOOP.run_until_complete(converse(data[0], data[1:]))


def seed(path: bytes, huffman: bool) -> bytes:
    encoder, packed = hpack.Encoder(), zlib.compress(b"\x3a\0")
    fields = {":method": "POST", ":scheme": "http", ":path": path, "grpc-timeout": "1H"}
    fields |= {"content-type": "application/grpc", "grpc-encoding": "deflate", "a-bin": "AA"}
    first, second = (encoder.encode(fields, huffman) for _ in range(2))
    return b"".join(
        [
            b"\x83" if huffman else b"\x7f",
            frame(frames.HEADERS, frames.PADDED | frames.HAS_PRIORITY, 1, bytes(6) + first[:9]),
            frame(frames.CONTINUATION, frames.END_HEADERS, 1, first[9:]),
            frame(
                frames.DATA, frames.PADDED, 1, b"\1\1" + len(packed).to_bytes(4) + packed + b"\0"
            ),
            frame(frames.HEADERS, frames.END_HEADERS, 3, second),
            frame(frames.DATA, frames.END_STREAM, 3, b"\0\0\0\0\2\x3a\0" * 2),
            frame(
                frames.SETTINGS, 0, 0, frames.SETTING.pack(frames.Setting.INITIAL_WINDOW_SIZE, 9)
            ),
            frames.window_update(0, 100_000) + frames.window_update(3, 100_000),
            frame(frames.PING, 0, 0, bytes(8)) + frames.reset(1, frames.Reason.CANCEL),
        ]
    )


def main() -> None:
    logger.setLevel(logging.WARNING)
    logger.addFilter(FAULTS.append)
    LOOP.set_exception_handler(lambda _, context: FAULTS.append(context))
    with tempfile.TemporaryDirectory() as folder:
        for path in METHODS:
            for huffman in (False, True):
                Path(folder, f"{path[1:].decode()}-{huffman}").write_bytes(seed(path, huffman))
        atheris.Setup([*sys.argv, folder], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
