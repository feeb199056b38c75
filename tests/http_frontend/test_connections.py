"""HTTP/1.1 as it comes off the wire: framing, limits, and clients that stall or leave."""

import gzip
import json
import random
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.http_frontend.models import (
    JSON_LENGTH,
    ONE,
    Wire,
    error_of,
    post_bytes,
    raw_request,
    write_repository,
)
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.cli.process import raise_open_file_limit

LIMIT = 1 << 20
FLAGS = [
    f"--http-max-input-size={LIMIT}",
    f"--max-held-bytes={2 * LIMIT}",
    "--http-header-timeout-secs=2",
]
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"
RAW = f"{JSON_LENGTH}: 0"
CHUNKED = (
    f"POST /v2/models/blob/infer HTTP/1.1\r\n{JSON_LENGTH}: 0\r\nTransfer-Encoding: chunked\r\n\r\n"
).encode()


def chunked(*chunks, trailer=b""):
    return (
        CHUNKED + b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in chunks) + b"0\r\n%b\r\n" % trailer
    )


def stream_request(count, size):
    body = json.dumps({"COUNT": count, "SIZE": size}).encode()
    return post_bytes("/v2/models/talker/generate_stream", body)


@pytest.mark.parametrize("seed", range(8))
def test_pipelined_requests_are_answered_in_order_however_they_are_split(server, seed):
    rng = random.Random(seed)
    upgrade = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"
    data, expected = b"", []
    for _ in range(12):
        body = rng.randbytes(rng.choice([2, 50, 3000]))
        request, answer = rng.choice(
            [
                (raw_request(body), body),
                (raw_request(body, *upgrade), body),
                (chunked(body[:1], body[1:], trailer=b"Content-Encoding: gzip\r\n"), body),
                (LIVE, b""),
            ]
        )
        data += request
        expected.append((200, answer))
    with Wire(server) as wire:
        while data:
            size = rng.choice([1, 7, 90, 2500])
            wire.send(data[:size])
            data = data[size:]
            time.sleep(0.001)
        assert [wire.response() for _ in expected] == expected


def test_requests_of_one_form_carry_their_own_tensors(server):
    def request(body, **extra):
        entry = {"name": "IN", "datatype": "UINT8", "shape": [2]}
        entry["parameters"] = {"binary_data_size": 2}
        text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True} | extra})
        path = "/v2/models/blob/infer"
        return post_bytes(path, text.encode() + body, f"{JSON_LENGTH}: {len(text)}")

    with Wire(server) as wire:
        for body in (b"ab", b"cd", b"\r\n"):
            wire.send(request(body))
            assert wire.response() == (200, body)
        # Line ends between requests belong to no body.
        for data in (request(b"ef") + b"\r\n", request(b"ef") + b"\r\n", b"\r\n" + request(b"ef")):
            wire.send(data)
            assert wire.response() == (200, b"ef")
        wire.send(request(b"gh", timeout=10))
        wire.response()
        wire.send(request(b"gh", timeout=-1))
        assert wire.response()[0] == 400


def test_bad_request_is_refused_in_its_turn(server):
    with Wire(server) as wire:
        wire.send(raw_request(b"ok") + b"nonsense\r\n\r\n" + LIVE)
        assert wire.response() == (200, b"ok")
        status, body = wire.response()
        assert (status, b"not valid HTTP" in body, wire.file.read()) == (400, True, b"")


def test_get_cannot_hold_a_large_body(server):
    with Wire(server) as wire:
        wire.send(LIVE[:-2] + b"Content-Length: 1000000\r\n\r\n")
        assert wire.response()[0] == 400


@pytest.mark.parametrize("size", [2, 5000, 300_000])
def test_a_read_may_end_at_any_edge_of_a_request(server, size):
    rng = random.Random(size)
    with Wire(server) as wire:
        for _ in range(20):
            bodies = [rng.randbytes(size) for _ in range(rng.choice([1, 2]))]
            data = b"".join(map(raw_request, bodies))
            whole = len(data) // len(bodies)
            cut = rng.choice([whole - size, whole - 1, whole, whole + 1])
            wire.send(data[:cut])
            assert server.request("GET", "/v2/health/live").ok  # So the first part has been read.
            wire.send(data[cut:])
            assert [wire.response() for _ in bodies] == [(200, body) for body in bodies]
    assert server.metric("tritoncore_held_bytes") == 0


@pytest.mark.parametrize(
    ("framing", "body"),
    [(b"Transfer-Encoding: chunked", b"0\r\n\r\n"), (b"Content-Length: 2", b"{}")],
)
def test_get_may_have_a_small_body_that_comes_late(server, framing, body):
    with Wire(server) as wire:
        wire.send(LIVE[:-2] + framing + b"\r\n\r\n")
        assert server.request("GET", "/v2/health/live").ok
        wire.send(body)
        assert wire.response()[0] == 200


def test_a_refusal_without_a_body_keeps_the_connection(server):
    with Wire(server) as wire:
        wire.send(LIVE.replace(b"live", b"dead") + LIVE.replace(b"GET", b"PUT") + LIVE)
        assert [wire.response()[0] for _ in range(3)] == [404, 405, 200]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [(CHUNKED.replace(b"chunked", b"gzip, chunked"), 501), (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400)],
)
def test_what_http_allows_and_we_do_not(server, request_bytes, status):
    with Wire(server) as wire:
        wire.send(request_bytes)
        assert (wire.response()[0], wire.file.read()) == (status, b"")


def test_http_1_0_may_keep_its_connection(server):
    with Wire(server) as wire:
        for _ in range(2):
            wire.send(b"GET /v2/health/live HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
            assert wire.head()[1]["Connection"] == "keep-alive"


def test_a_probe_that_closes_its_sending_half_is_answered(server):
    for _ in range(50):
        with Wire(server) as wire:
            wire.send(LIVE)
            wire.socket.shutdown(socket.SHUT_WR)
            assert (wire.response()[0], wire.file.read()) == (200, b"")


def test_expect_continue(server):
    with Wire(server) as wire:
        wire.send(raw_request(b"ok", "Expect: 100-continue")[:-2])
        assert wire.head()[0] == 100
        wire.send(b"ok")
        assert wire.response() == (200, b"ok")


@pytest.mark.parametrize("lines", [b"", b"\r\nConnection: upgrade, keep-alive\r\nUpgrade: h2c"])
def test_http_1_0_stream_is_not_chunked(server, lines):
    with Wire(server) as wire:
        wire.send(stream_request(1, 1).replace(b"HTTP/1.1", b"HTTP/1.0" + lines))
        assert wire.head()[0] == 200
        assert json.loads(wire.file.read().removeprefix(b"data:"))["TEXT"] == "a"


def test_body_of_exactly_the_limit(server):
    body = random.Random(0).randbytes(LIMIT)
    with Wire(server) as wire:
        for request in (raw_request(body), chunked(body)):
            wire.send(request)
            assert wire.response() == (200, body)


@pytest.mark.parametrize(
    "request_bytes",
    [
        raw_request(bytes(LIMIT + 1))[:200],
        raw_request(bytes(20 * LIMIT)),
        chunked(bytes(LIMIT), b"x"),
        raw_request(gzip.compress(bytes(LIMIT + 1)), "Content-Encoding: gzip"),
    ],
    ids=["announced", "sent in full", "chunked", "decompressed"],
)
def test_body_past_the_limit(server, request_bytes):
    with Wire(server) as wire:
        wire.send(request_bytes)
        status, body = wire.response()
    assert (status, b"--http-max-input-size" in body) == (413, True)


@pytest.mark.parametrize(
    "request_bytes",
    [
        raw_request(b"", "Long: " + "a" * 70_000),
        b"GET /" + b"a" * 70_000,
        CHUNKED + b"0\r\nLong: " + b"a" * 600_000,
    ],
    ids=["header", "path", "trailer"],
)
def test_headers_past_the_limit(server, request_bytes):
    with Wire(server) as wire:
        wire.send(request_bytes)
        assert wire.response()[0] == 431


def test_only_unfinished_requests_time_out(server):
    with Wire(server) as idle, Wire(server) as mute, Wire(server) as head, Wire(server) as body:
        idle.send(LIVE)
        idle.response()
        head.send(LIVE[:-2])
        body.send(raw_request(b"ab")[:-1])
        assert (head.response()[0], body.response()[0], mute.file.read()) == (408, 408, b"")
        idle.send(LIVE)
        assert idle.response()[0] == 200


def test_bodies_on_their_way_count_toward_the_bytes_held(server):
    def probe():
        headers = {JSON_LENGTH: "0"}
        return server.request("POST", "/v2/models/blob/infer", data=bytes(LIMIT), headers=headers)

    with Wire(server) as first, Wire(server) as second:
        for wire in (first, second):
            wire.send(raw_request(bytes(LIMIT))[: -LIMIT // 4])
        wait_until(lambda: not probe().ok)
        assert "--max-held-bytes" in error_of(probe(), 503)
    wait_until(lambda: probe().ok)


def test_connections_leave_no_descriptors_behind(server):
    process = psutil.Process(server.process.pid)
    before = process.num_fds()
    with ExitStack() as stack:
        for index in range(300):
            stack.enter_context(Wire(server)).send(raw_request(bytes(100))[:index])
    wait_until(lambda: process.num_fds() <= before)


def test_thousands_of_queued_requests_and_idle_connections_leave_nothing_behind(launch, tmp_path):
    raise_open_file_limit()
    server = launch(write_repository(tmp_path), "--allow-grpc=false")
    process = psutil.Process(server.process.pid)
    request = post_bytes("/v2/models/gated/infer", json.dumps(ONE).encode())
    gauges = "nv_inference_pending_request_count", "tritoncore_held_bytes"
    assert [server.metric(name) for name in gauges] == [0, 0]
    before = process.num_fds()
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(2501)]
        for wire in wires[500:]:
            wire.send(request)
        wait_until(lambda: server.metric(gauges[0]) == 2000)
        assert server.request("GET", "/v2/health/ready").ok
    wait_until(lambda: [server.metric(name) for name in gauges] == [0, 0])
    wait_until(lambda: server.metric("nv_inference_request_failure", reason="CANCELED") == 2001)
    wait_until(lambda: process.num_fds() <= before)


@pytest.mark.parametrize("size", [70_000, 255_900, 900_000])
def test_large_bodies_that_come_with_their_head_and_the_next_request(server, size):
    bodies = [random.Random(seed).randbytes(size) for seed in range(2)]
    with Wire(server) as wire:
        for body in bodies:
            wire.send(raw_request(body) + LIVE)
            assert [wire.response(), wire.response()] == [(200, body), (200, b"")]


def test_a_port_can_be_shared(launch, repository):
    server = launch(repository, "--allow-grpc=false", "--reuse-http-port=true")
    with socket.create_server(("127.0.0.1", server.ports["http"]), reuse_port=True) as other:
        assert other.getsockname()[1] == server.ports["http"]


def test_leaving_cancels_running_and_queued_requests(server):
    folder = server.repository / "gated/1"
    request = post_bytes("/v2/models/gated/infer", json.dumps(ONE).encode())

    def pending():
        return server.metric("nv_inference_pending_request_count", model="gated")

    with Wire(server) as running:
        running.send(request)
        wait_until((folder / "started").exists)
        with Wire(server) as queued:
            queued.send(request)
            wait_until(lambda: pending() == 1)
        wait_until(lambda: pending() == 0)
        assert not (folder / "cancelled").exists()
    wait_until((folder / "cancelled").exists)


def test_stalled_reader_holds_the_model_back_and_leaving_cancels_it(server):
    folder = server.repository / "talker/1"
    (folder / "sent").write_bytes(b"")
    with Wire(server) as wire:
        wire.send(stream_request(5000, 200_000))
        assert wire.head()[0] == 200
        time.sleep(1)
        stalled_at = (folder / "sent").stat().st_size
        assert stalled_at < 150
        wire.file.read(200_000 * stalled_at)
        wait_until(lambda: (folder / "sent").stat().st_size > stalled_at)
    wait_until((folder / "cancelled").exists)


def test_client_that_never_reads_is_dropped(launch, repository):
    server = launch(repository, "--allow-grpc=false", "--stalled-reader-timeout-secs=0.2")
    with Wire(server) as wire:
        wire.send(raw_request(bytes(30 << 20)))
        wire.head()
        process = psutil.Process(server.process.pid)
        address = wire.socket.getsockname()
        wait_until(lambda: all(c.raddr != address for c in process.net_connections()))
        assert len(wire.file.read()) < 30 << 20


def test_shutdown_finishes_responses_and_drops_idle_connections(launch, repository):
    server = launch(repository, "--allow-grpc=false")
    body = bytes(30 << 20)
    with Wire(server) as idle, Wire(server) as reader:
        reader.send(raw_request(body))
        _, headers = reader.head()
        server.process.terminate()
        assert idle.file.read() == b""
        assert len(reader.file.read()) == int(headers["Content-Length"]) > len(body)
        assert server.process.wait(TIMEOUT) == 0
    assert "run out" not in server.log()


@pytest.mark.parametrize("kind", ["direct", "uvicorn"])
def test_a_stopping_server_sends_clients_away_before_it_refuses_them(launch, tmp_path, kind):
    flags = "--allow-grpc=false", "--exit-delay-secs=3", f"--http-transport={kind}"
    server = launch(write_repository(tmp_path), *flags)
    with Wire(server) as slow, Wire(server) as busy, Wire(server) as idle:
        slow.send(post_bytes("/v2/models/gated/infer", json.dumps(ONE).encode()))
        idle.send(LIVE)
        idle.response()
        wait_until((tmp_path / "gated/1/started").exists)
        server.process.terminate()
        headers = {}
        while headers.get("Connection") != "close":
            busy.send(raw_request(b"ok"))
            status, headers = busy.head()
            assert (status, busy.file.read(int(headers["Content-Length"]))[-2:]) == (200, b"ok")
        assert (busy.file.read(), idle.file.read()) == (b"", b"")
        (tmp_path / "gated/1/open").touch()
        assert slow.response()[0] == 200
    assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize("kind", ["direct", "uvicorn"])
def test_unread_answers_count_toward_the_bytes_held(launch, repository, kind):
    size = 30 << 20
    flags = "--allow-grpc=false", f"--max-held-bytes={2 * size}", f"--http-transport={kind}"
    server = launch(repository, *flags)
    request = post_bytes("/v2/models/zeros/infer", size.to_bytes(4, "little"), RAW)
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(4)]
        heads = [(wire.send(request), wire.head())[1] for wire in wires]
        assert [heads[0][0], heads[-1][0]] == [200, 503]
        assert size <= server.metric("tritoncore_held_bytes") <= 3 * size
        assert wires[0].file.read(int(heads[0][1]["Content-Length"])).endswith(bytes(size))
    wait_until(lambda: server.metric("tritoncore_held_bytes") == 0)


def test_an_answer_larger_than_the_limit_is_sent_when_it_is_alone(server):
    with Wire(server) as wire:
        wire.send(post_bytes("/v2/models/zeros/infer", (5 * LIMIT).to_bytes(4, "little"), RAW))
        assert wire.response() == (200, bytes(5 * LIMIT))


def test_port_in_use_is_named(launch, repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = launch(repository, f"--http-port={taken.getsockname()[1]}", until=None)
        assert server.process.wait(TIMEOUT) == 1
    assert "(--http-port)" in server.log()
