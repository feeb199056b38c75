"""The direct transport on a real socket: flow control, limits, time, and faulty clients."""

import gzip
import random
import time
import zlib
from contextlib import suppress
from urllib.parse import unquote

import h2.events
import numpy as np
import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hpack import Encoder
from hyperframe.frame import GoAwayFrame, HeadersFrame, PingFrame, RstStreamFrame

from tests.grpc_frontend.toy import ToyServer, headers_for, prefixed
from tests.support.waiting import wait_until
from tritoncore_frontends.http2 import connection, frames, sender
from tritoncore_frontends.http2.calls import Status
from tritoncore_frontends.http2.frames import STREAM_WINDOW, frame

NOISE = random.Random(0).randbytes(3 * STREAM_WINDOW)
GZIP = ("grpc-encoding", "gzip")


@pytest.fixture
def start():
    servers = []

    def start(*flags, **limits):
        servers.append(ToyServer(*flags, **limits))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def toy(start):
    return start()


def opening(stream, path="/wait", flags=frames.END_HEADERS):
    """A HEADERS frame that does not depend on HPACK's table."""
    block = Encoder().encode([(*field, True) for field in headers_for(path)], huffman=False)
    return frame(frames.HEADERS, flags, stream, block)


def farewell(peer):
    *_, last = peer.raw_frames()
    assert isinstance(last, GoAwayFrame)
    return ErrorCodes(last.error_code).name, last.additional_data.decode()


def test_messages_of_every_size_come_back(toy):
    peer = toy.connect()
    for size in (0, 1, 16379, 16380, 32768, 32769, 600_001, (2 << 20) + 1, len(NOISE), 2):
        assert peer.reply(peer.start("/echo", NOISE[:size])) == NOISE[:size]


def test_large_message_is_read_only_and_ends_aligned(toy):
    peer = toy.connect()
    peer.start("/wait", NOISE[:600_003])
    wait_until(lambda: toy.waiting)
    tensor = np.frombuffer(toy.waiting[0][1], np.float64, offset=3)
    assert (tensor.flags.aligned, tensor.flags.writeable) == (True, False)


def test_metadata_reaches_the_handler(toy):
    peer = toy.connect()
    peer.start(
        "/wait", b"", ("a", "1"), ("b-bin", "/w,AAE="), ("a", "2"), ("grpc-timeout", "99999999H")
    )
    peer.sync()
    assert toy.metadata[0].items() >= {(b"a", b"1, 2"), (b"b-bin", b"\xff, \0\1")}


def test_details_are_percent_encoded(toy):
    peer, text = toy.connect(), "100% é\r\nx: y " * 50 + "."
    status, details = peer.status(peer.start("/fail", text.encode()))
    assert (status, unquote(details)) == (Status.INVALID_ARGUMENT, text)
    assert details.isascii()
    assert details.isprintable()


def test_stalled_stream_holds_up_no_other(toy):
    peer = toy.connect()
    peer.stalled.add(1)
    stalled = peer.start("/zeros", b"1000000")
    assert peer.reply(peer.start("/zeros", b"500000")) == bytes(500_000)
    assert len(peer.calls[stalled].body) == frames.DEFAULT_WINDOW
    peer.h2.increment_flow_control_window(1_000_000, stalled)
    assert peer.reply(stalled) == bytes(1_000_000)


def test_settings_change_the_windows_of_open_streams(toy):
    def change(settings):
        count = len(peer.saw(h2.events.SettingsAcknowledged))
        peer.h2.update_settings(settings)
        peer.until(lambda: len(peer.saw(h2.events.SettingsAcknowledged)) > count)

    peer = toy.connect()
    change({SettingCodes.INITIAL_WINDOW_SIZE: 100})
    peer.stalled.add(1)
    stream = peer.start("/zeros", b"50000")
    peer.sync()
    change({SettingCodes.INITIAL_WINDOW_SIZE: 40})
    peer.h2.increment_flow_control_window(70, stream)
    peer.sync()
    assert len(peer.calls[stream].body) == 110
    peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 60_000})
    assert peer.reply(stream) == bytes(50_000)


@pytest.mark.parametrize("calls_before", [0, 3])
def test_client_may_give_up_its_header_table(toy, calls_before):
    peer = toy.connect()
    for _ in range(calls_before):
        peer.sync()
    peer.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 0})
    for _ in range(3):
        peer.sync()


def test_handler_that_does_not_read_stops_its_client(toy):
    peer = toy.connect()
    data = b"".join(prefixed(NOISE[n : n + 50_000]) for n in range(100))
    stream = peer.open("/deaf")
    peer.send(stream, data[:STREAM_WINDOW], end=False)
    peer.sync()
    assert peer.h2.local_flow_control_window(stream) == 0
    assert STREAM_WINDOW <= toy.held < STREAM_WINDOW + 4096
    toy.on_loop(toy.hearing.set)
    peer.send(stream, data[STREAM_WINDOW:])
    assert peer.outcome(stream).body == data


def test_client_that_ignores_the_window_loses_its_stream(toy):
    peer = toy.connect()
    stream = peer.open("/deaf")
    peer.flush()
    peer.socket.sendall(frame(frames.DATA, 0, stream, bytes(STREAM_WINDOW // 2 + 1)) * 2)
    assert peer.outcome(stream).reset == ErrorCodes.FLOW_CONTROL_ERROR
    peer.sync()


def test_connection_window_is_given_back(toy, monkeypatch):
    monkeypatch.setattr(connection, "CONNECTION_WINDOW", 1000)
    peer = toy.connect()
    peer.reply(peer.start("/echo", bytes(995)))
    assert peer.h2.outbound_flow_control_window == frames.CONNECTION_WINDOW


def test_reset_disconnect_and_deadline_cancel(toy):
    peer = toy.connect()
    reset, _ = peer.start("/wait", b"reset"), peer.start("/wait", b"left")
    late = peer.start("/wait", b"late", ("grpc-timeout", "20m"))
    assert peer.status(late)[0] == Status.DEADLINE_EXCEEDED
    peer.h2.reset_stream(reset)
    peer.sync()
    assert toy.cancelled == [b"late", b"reset"]
    peer.socket.close()
    wait_until(lambda: toy.cancelled[-1] == b"left")
    for call, _ in toy.waiting:
        toy.on_loop(lambda call=call: call.reply(b"too late"))


@pytest.mark.parametrize(
    ("data", "extra", "status", "naming"),
    [
        (b"\0\xff\xff\xff\xff", (), Status.RESOURCE_EXHAUSTED, "--grpc-max-message-size"),
        (b"\0\0\0\0\2a", (), Status.INVALID_ARGUMENT, "middle of a message"),
        (b"\2\0\0\0\0", (), Status.INVALID_ARGUMENT, "byte 2"),
        (prefixed(b"x", True), (), Status.INVALID_ARGUMENT, "no grpc-encoding"),
        (prefixed(b"not gzip", True), [GZIP], Status.INVALID_ARGUMENT, "cannot be decompressed"),
        (prefixed(gzip.compress(b"x")[:-3], True), [GZIP], Status.INVALID_ARGUMENT, "cut short"),
        (prefixed(gzip.compress(b"x") + b"x", True), [GZIP], Status.INVALID_ARGUMENT, "cut short"),
        (prefixed(gzip.compress(bytes(100_001)), True), [GZIP], Status.RESOURCE_EXHAUSTED, "max"),
        (prefixed(b""), [("grpc-encoding", "snappy")], Status.UNIMPLEMENTED, "snappy"),
        (prefixed(b""), [("grpc-timeout", "soon")], Status.INTERNAL, "grpc-timeout"),
        (prefixed(b""), [("a-bin", "!")], Status.INTERNAL, "base64"),
        (prefixed(b""), [("content-type", "text/html")], Status.INTERNAL, "content-type"),
        (prefixed(b""), [("a", "b" * 1000)] * 20, Status.RESOURCE_EXHAUSTED, "metadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_call_fails_alone(start, data, extra, status, naming):
    peer = start("--grpc-max-message-size=100000").connect()
    stream = peer.open("/echo", *extra)
    peer.h2.send_data(stream, data, end_stream=True)
    code, details = peer.status(stream)
    assert code == status
    assert naming in details
    peer.sync()


def test_compression_both_ways(start):
    peer = start("--grpc-infer-response-compression-level=low").connect()
    for message in (b"small" * 100, NOISE[:100_000] + bytes(5_000_000)):
        stream = peer.open("/chat", GZIP, ("grpc-accept-encoding", "br, deflate"))
        peer.send(stream, prefixed(gzip.compress(message, 1), True) + prefixed(b"next"))
        call = peer.outcome(stream)
        assert (call.headers["grpc-encoding"], call.body[0]) == ("deflate", 1)
        assert (zlib.decompress(call.body[5:-9]), call.body[-9:]) == (message, prefixed(b"next"))
    assert peer.reply(peer.start("/echo", bytes(1000))) == bytes(1000)


def test_bytes_count_as_they_arrive_or_inflate(start):
    toy = start(max_held=1_000_000)
    peer = toy.connect()
    claim = peer.open("/echo")
    peer.send(claim, b"\0\x7f\0\0\0" + bytes(1000), end=False)
    peer.sync()
    assert 1000 <= toy.held <= 20_000
    peer.send(claim, bytes(1_000_000), end=False)
    assert peer.status(claim)[0] == Status.UNAVAILABLE
    bomb = peer.open("/echo", GZIP)
    peer.send(bomb, prefixed(gzip.compress(bytes(10_000_000), 1), True))
    assert peer.status(bomb)[0] == Status.UNAVAILABLE
    assert toy.held == 0


def test_headers_count_while_their_call_needs_them(start):
    toy = start(max_held=100_000)
    peer, token = toy.connect(), ("token", "x" * 10_000)
    streams = [peer.open(path, token) for path in ("/wait", "/chat") * 6]
    assert peer.status(streams[-1])[0] == Status.UNAVAILABLE
    peer.sync()
    before = toy.held
    assert before > 80_000
    peer.send(streams[0], prefixed(b""))
    peer.sync()
    assert toy.held < before - 10_000
    assert toy.waiting[0][0].metadata == {}


def test_trailers_after_the_answer_are_ignored(toy):
    peer = toy.connect()
    bystander, answered = peer.start("/wait", b""), peer.open("/absent")
    assert peer.status(answered)[0] == Status.UNIMPLEMENTED
    flags = frames.END_HEADERS | frames.END_STREAM
    peer.socket.sendall(frame(frames.HEADERS, flags, answered, frames.literal(b"a", b"b")))
    peer.sync()
    toy.on_loop(lambda: toy.waiting[0][0].reply(b"kept"))
    assert peer.reply(bystander) == b"kept"


def test_content_length_must_be_true(toy):
    peer = toy.connect()
    short, right, long = (peer.start("/echo", b"abc", ("content-length", n)) for n in "789")
    assert peer.reply(right) == b"abc"
    assert peer.outcome(short).reset == peer.outcome(long).reset == ErrorCodes.PROTOCOL_ERROR


@pytest.mark.parametrize("timeout", ["0S", "1n"])
def test_call_past_its_deadline_is_not_answered(toy, timeout):
    peer = toy.connect()
    late = peer.start("/echo", b"", ("grpc-timeout", timeout))
    assert peer.status(late)[0] == Status.DEADLINE_EXCEEDED


def test_calls_past_the_limit_are_refused(toy, monkeypatch):
    monkeypatch.setattr(connection, "MAX_CALLS", 2)
    peer = toy.connect()
    first, _, third = (peer.start("/wait", b"") for _ in range(3))
    assert peer.outcome(third).reset == ErrorCodes.REFUSED_STREAM
    peer.h2.reset_stream(first)
    peer.sync()


def setting(key, value):
    return frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(key, value))


OPEN, UNENDED = opening(1), opening(1, flags=0)
QUICK_RESET = (
    OPEN[:5] + b"%b" + OPEN[9:] + frames.reset(0, frames.Reason.CANCEL)[:5] + b"%b\0\0\0\b"
)
FAULTS = {
    "PROTOCOL_ERROR": {
        "data on stream 0": frame(frames.DATA, 0, 0, b"x"),
        "data on an idle stream": frame(frames.DATA, 0, 1, b"x"),
        "reset of an idle stream": frames.reset(1, frames.Reason.CANCEL),
        "even stream": opening(2),
        "lower stream": opening(5) + opening(3),
        "stray continuation": frame(frames.CONTINUATION, frames.END_HEADERS, 1),
        "interrupted block": UNENDED + frame(0x20, 0, 1),
        "continuation of another": UNENDED + frame(frames.CONTINUATION, 0, 3),
        "push": frame(frames.PUSH_PROMISE, 0, 1, bytes(4)),
        "long data padding": OPEN + frame(frames.DATA, frames.PADDED, 1, b"\2x"),
        "long header padding": frame(frames.HEADERS, frames.PADDED, 1, b"\2x"),
        "own parent": frame(frames.PRIORITY, 0, 1, b"\0\0\0\1\0"),
        "ping on a stream": frame(frames.PING, 0, 1, bytes(8)),
        "empty window update": frames.window_update(0, 0),
        "small frame size": setting(SettingCodes.MAX_FRAME_SIZE, 100),
        "push setting": setting(SettingCodes.ENABLE_PUSH, 2),
    },
    "FRAME_SIZE_ERROR": {
        "ping": frame(frames.PING, 0, 0, bytes(7)),
        "settings": frame(frames.SETTINGS, 0, 0, bytes(7)),
        "acknowledgement": frame(frames.SETTINGS, frames.ACK, 0, bytes(6)),
        "window update": frame(frames.WINDOW_UPDATE, 0, 0, bytes(3)),
        "data": OPEN + b"\xff\xff\xff\0\0\0\0\0\1",
    },
    "FLOW_CONTROL_ERROR": {
        "connection window": frames.window_update(0, 2**31 - 1),
        "initial window": setting(SettingCodes.INITIAL_WINDOW_SIZE, 2**31),
    },
    "COMPRESSION_ERROR": {
        name: frame(frames.HEADERS, frames.END_HEADERS, 1, block)
        for name, block in {
            "index 0": b"\x80",
            "index past the table": b"\xbe",
            "short string": b"\0\5ab",
            "endless integer": b"\xff" * 20,
            "huffman": b"\0\x84\xff\xff\xff\xff\0",
            "large table": b"\x3f\xe2\x1f",
            "torn integer": b"\x3f",
            "name without a value": b"\0\1a",
        }.items()
    },
    "ENHANCE_YOUR_CALM": {
        "empty continuations": UNENDED + frame(frames.CONTINUATION, 0, 1) * 100,
        "full continuations": UNENDED + frame(frames.CONTINUATION, 0, 1, bytes(16384)) * 5,
        "header bomb": frame(
            frames.HEADERS,
            frames.END_HEADERS,
            1,
            frames.literal(b"a", b"x" * 4000, indexed=True) + b"\xbe" * 9000,
        ),
        "pings": frame(frames.PING, 0, 0, bytes(8)) * 10,
        "settings flood": frame(frames.SETTINGS, 0, 0) * 5000,
        "unknown frames": frame(0x20, 0, 0) * 60_000,
        "empty data": OPEN + frame(frames.DATA, 0, 1) * 60_000,
        "quick resets": b"".join(
            QUICK_RESET % ((n.to_bytes(4),) * 2) for n in range(1, 160_000, 2)
        ),
    },
}


@pytest.mark.parametrize(
    ("reason", "name"), [(reason, name) for reason, faults in FAULTS.items() for name in faults]
)
def test_fault_ends_its_connection_alone(toy, reason, name):
    bystander, peer = toy.connect(), toy.connect()
    peer.socket.sendall(FAULTS[reason][name])
    assert farewell(peer)[0] == reason
    bystander.sync()


@pytest.mark.parametrize(
    "fields",
    [
        headers_for("/echo", ("Upper", "x")),
        headers_for("/echo", ("a", "x\r\ny")),
        headers_for("/echo", ("connection", "close")),
        headers_for("/echo", (":authority", "late")),
        headers_for("/echo", ("a b", "x")),
        headers_for("/echo", ("", "x")),
        headers_for("/echo", ("te", "gzip")),
        headers_for("/echo", ("content-length", "-1")),
        [(":path", "/echo"), *headers_for("/echo")],
        [(":status", "200"), *headers_for("/echo")],
        headers_for("/echo")[1:],
        headers_for(""),
    ],
)
def test_malformed_headers_reset_their_stream(toy, fields):
    peer = toy.connect()
    peer.socket.sendall(frame(frames.HEADERS, frames.END_HEADERS, 1, Encoder().encode(fields)))
    answer = next(peer.raw_frames())
    assert (type(answer), answer.error_code) == (RstStreamFrame, ErrorCodes.PROTOCOL_ERROR)


def test_http_1_is_told_what_the_port_speaks(toy):
    peer = toy.connect(greet=False)
    peer.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert "needs HTTP/2" in farewell(peer)[1]


def test_stalls_have_a_time_limit_but_idleness_has_none(start):
    toy = start(read_timeout=0.25)
    idle, silent = toy.connect(), toy.connect(greet=False)
    unended, torn = toy.connect(), toy.connect()
    unended.socket.sendall(UNENDED)
    torn.socket.sendall(OPEN[:20])
    chat, bare, upload = idle.open("/chat"), idle.open("/echo"), idle.open("/echo")
    idle.send(upload, prefixed(bytes(100))[:50], end=False)
    for peer in (silent, unended, torn):
        assert "took too long" in farewell(peer)[1]
    assert idle.status(upload)[0] == idle.status(bare)[0] == Status.DEADLINE_EXCEEDED
    idle.send(chat, prefixed(b"still there"))
    assert idle.reply(chat) == b"still there"


def open_wide(peer):
    peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
    peer.h2.increment_flow_control_window(1 << 30)


def test_full_socket_pauses_writing_until_it_is_read(toy):
    peer = toy.connect()
    open_wide(peer)
    streams = [peer.start("/zeros", b"12000000"), peer.start("/echo", b"small")]
    (served,) = toy.transport.connections
    wait_until(lambda: served.sender.paused)
    assert toy.on_loop(served.transport.get_write_buffer_size) < 3 * sender.WRITE_BYTES
    assert [len(peer.reply(stream)) for stream in streams] == [12_000_000, 5]


def test_client_that_never_reads_is_dropped_in_time(start):
    toy = start(write_timeout=0.1)
    peer = toy.connect()
    open_wide(peer)
    peer.start("/wait", b"bystander")
    peer.start("/zeros", b"30000000")
    wait_until(lambda: toy.cancelled and not toy.transport.connections)


def test_client_that_never_reads_cannot_pile_up_refusals(toy, monkeypatch):
    monkeypatch.setattr(sender, "_MAX_UNREAD_BYTES", 1000)
    peer = toy.connect()
    open_wide(peer)
    peer.start("/zeros", b"30000000")
    with suppress(ConnectionError):
        for _ in range(100):
            peer.start("/absent", b"")
    wait_until(lambda: not toy.transport.connections)


def test_unread_reply_is_dropped_in_the_end(start):
    peer = start(write_timeout=0.1).connect()
    peer.stalled = {1}
    assert peer.outcome(peer.start("/zeros", b"1000000")).reset == ErrorCodes.CANCEL


def test_pings_between_replies_are_no_strikes(toy):
    peer = toy.connect()
    for _ in range(10):
        peer.h2.ping(b"12345678")
        peer.sync()
    assert [each.ping_data for each in peer.saw(h2.events.PingAckReceived)] == [b"12345678"] * 10


@pytest.mark.parametrize(
    "flags",
    [
        ["--grpc-http2-max-ping-strikes=0"],
        [
            "--grpc-http2-min-recv-ping-interval-without-data=0",
            "--grpc-keepalive-permit-without-calls",
        ],
    ],
)
def test_flags_permit_frequent_pings(start, flags):
    peer = start(*flags).connect()
    for _ in range(10):
        peer.h2.ping(bytes(8))
    peer.until(lambda: len(peer.saw(h2.events.PingAckReceived)) == 10)


def test_keep_alive_pings_only_as_the_flags_allow(start):
    peer = start("--grpc-keepalive-time=10", "--grpc-http2-max-pings-without-data=3").connect()
    time.sleep(0.05)  # Nothing can signal that a ping was left out.
    peer.start("/wait", b"")
    peer.until(lambda: len(peer.saw(h2.events.PingReceived)) == 3)
    time.sleep(0.05)
    peer.h2.ping(bytes(8))
    peer.until(lambda: peer.saw(h2.events.PingAckReceived))
    assert len(peer.saw(h2.events.PingReceived)) == 3


def test_unanswered_ping_drops_the_connection(start):
    toy = start("--grpc-keepalive-time=10", "--grpc-keepalive-timeout=50")
    toy.connect().start("/wait", b"gone")
    wait_until(lambda: toy.cancelled == [b"gone"])


def test_old_connection_serves_the_calls_on_their_way_and_then_closes(start):
    toy = start("--grpc-max-connection-age=200")
    peer = toy.connect()
    answers = peer.raw_frames()
    warning, ping = next(answers), next(answers)
    assert (warning.last_stream_id, type(ping)) == (2**31 - 1, PingFrame)
    request = OPEN + frame(frames.DATA, frames.END_STREAM, 1, prefixed(b""))
    peer.socket.sendall(request + frame(frames.PING, frames.ACK, 0, ping.opaque_data) + opening(3))
    assert next(answers).last_stream_id == 1
    assert next(answers).error_code == ErrorCodes.REFUSED_STREAM
    toy.on_loop(lambda: toy.waiting[0][0].reply(b""))
    *_, trailers = answers
    assert (type(trailers), "END_STREAM" in trailers.flags) == (HeadersFrame, True)


def test_calls_that_outlast_the_grace_are_cancelled(start):
    toy = start("--grpc-max-connection-age=200", "--grpc-max-connection-age-grace=20")
    peer = toy.connect()
    peer.start("/wait", b"old")
    assert farewell(peer) == ("NO_ERROR", "max_age")
    assert toy.cancelled == [b"old"]
