"""Sending clients away, and finishing the replies that are on their way."""

import socket
import time

import numpy as np
from hyperframe.frame import GoAwayFrame

from tests.grpc_frontend.served import SERVICE, Client, outputs_of, refused, request, write_models
from tests.grpc_frontend.toy import Peer
from tests.support.waiting import TIMEOUT
from tritoncore_frontends.http2 import frames

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def is_sent_away(peer):
    return any(isinstance(frame, GoAwayFrame) for frame in peer.raw_frames())


def test_shutdown_answers_accepted_requests_and_waits_for_no_idle_client(launch_with):
    server = launch_with()
    with (
        Client(server) as client,
        client.stream() as idle,
        client.stream() as busy,
        socket.create_connection(("127.0.0.1", server.ports["grpc"])),
    ):
        watch = client.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", TIMEOUT)
        assert next(watch) == SERVING
        large = {"IN": np.arange(500_000, dtype=np.int32)}
        unary = client.stub.ModelInfer.future(request("puppet", "u", large, gated=True), TIMEOUT)
        busy.send(request("talker", "s", gated=True, count=20))
        client.wait_for("puppet", "u.started")
        client.wait_for("talker", "s.started")

        server.process.terminate()
        assert next(watch) == NOT_SERVING
        with refused("UNAVAILABLE", "shutting down"):
            client.infer(request("echo"))
        client.open_gate("puppet", "u")
        client.open_gate("talker", "s")
        assert server.process.wait(10) == 0

        assert unary.result().raw_output_contents == [large["IN"].tobytes()]
        assert [outputs_of(busy.read().infer_response)["OUT"][0] for _ in range(20)] == [*range(20)]
        for call in (busy.call, idle.call, watch):
            with refused("UNAVAILABLE", "shutting down"):
                next(call)
    assert "Traceback" not in server.log()


def test_clients_are_sent_away_while_the_server_still_serves(launch_with):
    server = launch_with("--exit-delay-secs=6")
    peer = Peer(server.ports["grpc"])
    eager = [("grpc.initial_reconnect_backoff_ms", 100)]
    with peer.socket, Client(server, options=eager) as client:
        peer.reply(peer.start(f"{SERVICE}ServerLive", b""))
        signalled = time.monotonic()
        server.process.terminate()
        assert is_sent_away(peer)
        assert time.monotonic() - signalled >= 4
        assert outputs_of(client.infer(request("echo"), wait_for_ready=True)) == {"OUT": [1, 2]}
        assert not client.call("ServerReady").ready
    assert server.process.wait(TIMEOUT) == 0


def test_connection_made_while_draining_is_answered_and_sent_away(launch, tmp_path):
    server = launch(write_models(tmp_path / "models"))
    with Client(server) as client:
        held = client.stub.ModelInfer.future(request("puppet", "held", gated=True), TIMEOUT)
        client.wait_for("puppet", "held.started")
        first = Peer(server.ports["grpc"])
        server.process.terminate()
        assert is_sent_away(first)
        late = Peer(server.ports["grpc"])
        with first.socket, late.socket:
            late.start(f"{SERVICE}ServerLive", b"")
            kinds = set()
            for frame in late.raw_frames():
                kinds.add(frame.type)
                if kinds >= {frames.DATA, GoAwayFrame.type}:
                    break
            assert kinds >= {frames.DATA, GoAwayFrame.type}
        client.open_gate("puppet", "held")
        assert outputs_of(held.result()) == {"OUT": [1, 2]}


def test_slow_reader_gets_its_whole_reply(launch_with):
    server, values = launch_with(), np.arange(200_000, dtype=np.int32)
    peer = Peer(server.ports["grpc"])
    with peer.socket:
        peer.stalled.add(1)
        peer.start(
            f"{SERVICE}ModelInfer", request("echo", inputs={"IN": values}).SerializeToString()
        )
        peer.until(lambda: len(peer.calls[1].body) == frames.DEFAULT_WINDOW)
        server.process.terminate()
        for _ in range(12):
            time.sleep(0.15)
            peer.socket.sendall(frames.window_update(0, 65_536) + frames.window_update(1, 65_536))
        # `h2` reads nothing after a GOAWAY.
        for frame in peer.raw_frames():
            if frame.type == frames.DATA:
                peer.calls[1].body += frame.data
            elif frame.type == frames.HEADERS:
                break
    assert peer.calls[1].body.endswith(values.tobytes())
    assert server.process.wait(TIMEOUT) == 0
