"""The direct transport without a socket: seeded byte streams, cut anywhere, and its writes."""

import asyncio
import random
from unittest.mock import Mock

import hpack
import pytest
from hyperframe.frame import DataFrame, Frame

from tests.grpc_frontend.toy import Toy, headers_for, options_for, prefixed
from tritoncore_frontends.http2 import frames
from tritoncore_frontends.http2.calls import Streaming
from tritoncore_frontends.http2.connection import Connection
from tritoncore_frontends.http2.frames import frame, literal
from tritoncore_frontends.http2.headers import FieldDecoder, check_headers
from tritoncore_frontends.http2.port import Port

GREETING = (
    frames.PREFACE
    + frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(frames.Setting.INITIAL_WINDOW_SIZE, 1 << 30))
    + frames.window_update(0, 1 << 30)
)


class Wire:
    """A connection whose writes are kept."""

    def __init__(self, port):
        self.writes = []
        transport = Mock(write=self.writes.append, is_closing=lambda: False)
        transport.writelines = lambda pieces: self.writes.append(b"".join(pieces))
        self.connection = Connection(port, set())
        self.connection.connection_made(transport)

    def feed(self, data):
        while data:
            room = self.connection.get_buffer(-1)
            count = min(len(room), len(data))
            room[:count], data = data[:count], data[count:]
            self.connection.buffer_updated(count)

    def bodies(self):
        rest, bodies = memoryview(b"".join(self.writes)), {}
        while rest:
            each, size = Frame.parse_frame_header(rest[:9])
            if isinstance(each, DataFrame):
                bodies[each.stream_id] = bodies.get(each.stream_id, b"") + rest[9 : 9 + size]
            rest = rest[9 + size :]
        return bodies


def port_for(toy):
    return Port(toy.route, options_for(), toy, write_timeout=0)


@pytest.mark.parametrize("seed", range(10))
def test_fields_match_the_hpack_encoder(seed):
    rng, encoder, decoder = random.Random(seed), hpack.Encoder(), FieldDecoder()
    words = [b":path", b"accept", *(rng.randbytes(rng.choice([1, 3, 20, 300])) for _ in range(14))]
    for _ in range(60):
        if rng.random() < 0.05:
            encoder.header_table_size = rng.choice([0, 100, 4096])
        fields = [(rng.choice(words), rng.choice(words)) for _ in range(rng.randrange(12))]
        marked = [(*field, rng.random() < 0.2) for field in fields]
        decoded = decoder.decode(encoder.encode(marked, huffman=rng.random() < 0.5))
        assert [field[:2] for field in decoded] == fields


@pytest.mark.parametrize("size", [0, 126, 127, 128, 254, 255, 7000])
def test_literals_match_the_hpack_decoder(size):
    assert hpack.Decoder().decode(literal(b"a", b"x" * size)) == [("a", "x" * size)]


@pytest.mark.parametrize("seed", range(5))
def test_headers_follow_the_table(seed):
    rng, encoder, decoder = random.Random(seed), hpack.Encoder(), FieldDecoder()
    encoder.header_table_size = 600
    for _ in range(400):
        path, key = (
            rng.choice([b"/a", b"/b"]),
            rng.choice([b"x", b"y", rng.randbytes(9).hex().encode()]),
        )
        headers = check_headers(decoder.decode(encoder.encode(headers_for(path, ("key", key)))))
        assert (headers[b":path"], headers[b"key"]) == (path, key)


def cut(rng, data, count):
    edges = sorted(rng.randrange(len(data) + 1) for _ in range(count))
    return [data[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]


def padded(rng, kind, flags, stream, payload):
    if rng.random() < 0.5:
        return frame(kind, flags, stream, payload)
    size = rng.choice([0, 1, 255])
    return frame(kind, flags | frames.PADDED, stream, bytes([size]) + payload + bytes(size))


def conversation(rng):
    """A client's bytes, using every kind of framing, and the bodies that should come back."""
    encoder, data, bodies, queues = hpack.Encoder(), GREETING, {}, []
    for stream in range(1, 12, 2):
        path, count = rng.choice([("/echo", 1), ("/chat", 3)])
        sizes = rng.choices([0, 1, 100, 40_000, 200_000], k=count)
        bodies[stream] = b"".join(prefixed(rng.randbytes(size)) for size in sizes)
        first, *rest = cut(rng, encoder.encode(headers_for(path)), rng.randrange(3))
        flags, priority = rng.choice([(0, b""), (frames.HAS_PRIORITY, bytes(5))])
        flags |= frames.END_HEADERS * (not rest)
        data += padded(rng, frames.HEADERS, flags, stream, priority + first)
        for number, part in enumerate(rest, 1):
            data += frame(
                frames.CONTINUATION, frames.END_HEADERS * (number == len(rest)), stream, part
            )
        *parts, last = cut(rng, bodies[stream], rng.randrange(4))
        queue = [padded(rng, frames.DATA, 0, stream, part) for part in parts]
        queue += frame(frames.PRIORITY, 0, stream, bytes(5)), frames.window_update(stream, 5)
        queue.append(frame(0x42, 0xFF, stream, bytes(rng.choice([0, 3, 70_000]))))
        queues.append([*queue, padded(rng, frames.DATA, frames.END_STREAM, stream, last)])
    while queues := [queue for queue in queues if queue]:
        data += rng.choice(queues).pop(0)
    return data, bodies


@pytest.mark.parametrize("seed", range(25))
def test_two_connections_read_the_same_however_their_bytes_are_cut(seed):
    async def converse():
        rng, toy = random.Random(seed), Toy()
        port = port_for(toy)
        talks = [(Wire(port), *conversation(rng)) for _ in range(2)]
        position = 0
        while any(position < len(data) for _, data, _ in talks):
            size = rng.choice([1, 2, 9, 50] if rng.random() < 0.9 else [3000, 150_000])
            for wire, data, _ in talks:
                wire.feed(data[position : position + size])
            position += size
        for _ in range(20):
            await asyncio.sleep(0)
        for wire, _, bodies in talks:
            assert wire.bodies() == bodies
            assert not wire.connection.calls
        assert toy.held == 0

    asyncio.run(converse())


def test_long_run_of_messages_leaves_the_loop_its_turns():
    async def converse():
        toy, heard = Toy(), []

        async def listen(call):
            while None not in heard:
                heard.append(await call.read())

        toy.methods[b"/listen"] = Streaming(listen)
        wire, messages = Wire(port_for(toy)), [b"%d" % number for number in range(1000)]
        block = hpack.Encoder().encode(headers_for("/listen"))
        wire.feed(GREETING + frame(frames.HEADERS, frames.END_HEADERS, 1, block))
        wire.feed(frame(frames.DATA, 0, 1, b"".join(map(prefixed, messages[:-1]))))
        wire.feed(frame(frames.DATA, frames.END_STREAM, 1, prefixed(messages[-1])))
        await asyncio.sleep(0)
        assert 0 < len(heard) < 500
        for _ in range(5):
            await asyncio.sleep(0)
        assert heard == [*messages, None]

    asyncio.run(converse())


def test_replies_of_one_turn_share_a_write_and_a_lone_one_does_not_wait():
    async def converse():
        toy, encoder = Toy(), hpack.Encoder()
        wire = Wire(port_for(toy))
        wire.feed(GREETING)
        for streams, writes_at_once in (([1], 0), ([3], 1), ([5, 7, 9], 0)):
            for stream in streams:
                block = encoder.encode(headers_for("/wait"))
                wire.feed(frame(frames.HEADERS, frames.END_HEADERS, stream, block))
                wire.feed(frame(frames.DATA, frames.END_STREAM, stream, prefixed(b"")))
            wire.writes.clear()
            while toy.waiting:
                toy.waiting.pop()[0].reply(b"done")
            assert len(wire.writes) == writes_at_once
            await asyncio.sleep(0)
            assert len(wire.writes) == 1
            assert wire.bodies() == dict.fromkeys(streams, prefixed(b"done"))

    asyncio.run(converse())
