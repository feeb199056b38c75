"""What refused requests and unread answers hold."""

import time

import numpy as np
import psutil
import pytest

from tests.grpc_frontend.served import SERVICE, Client, outputs_of, refused, request
from tests.grpc_frontend.toy import Peer, prefixed
from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore_frontends.kserve.grpc.inference import FREE_REPLY_BYTES

MEBIBYTE, LIMIT = 1 << 20, 16 << 20
# Its answers share one buffer, so the tests need little memory.
FILLER = """
import numpy as np

zeros = np.zeros(100 << 20, np.int8)

def execute(requests):
    for request in requests:
        request.respond({"OUT": zeros[: request.inputs["IN"][0]]})
"""


@pytest.fixture
def server(launch_with, tmp_path):
    config = 'backend: "scripted"', takes("IN", "INT32", [1]), gives("OUT", "INT8", [-1])
    write_model(tmp_path / "models", "filler", *config, files={"script.py": FILLER})
    return launch_with(f"--max-held-bytes={LIMIT}")


def asking_for(size):
    return request("filler", inputs={"IN": np.array([size], np.int32)})


def answered(server):
    return server.metric("nv_inference_request_success", model="filler")


def test_refused_requests_of_a_stream_are_freed_at_once(server):
    large = {"IN": np.zeros(MEBIBYTE, np.float32)}
    process, sizes = psutil.Process(server.process.pid), []
    with Client(server) as client, client.stream() as stream:
        for model in ("absent", "echo") * 30:
            stream.send(request(model, inputs=large))
            assert stream.read().error_message
            sizes.append(process.memory_info().rss)
    assert max(sizes) - sizes[5] < 64 * MEBIBYTE


def test_stream_starts_no_more_requests_than_their_answers_have_room_for(server):
    with Client(server, options=[("grpc.http2.bdp_probe", 0)]) as client, client.stream() as stream:
        stream.send(*[asking_for(MEBIBYTE)] * 300, None)
        wait_until(lambda: answered(server) >= 16)
        time.sleep(0.3)  # Nothing can signal that the others stay where they are.
        assert answered(server) <= 70
        assert [message.error_message for message in stream.call] == [""] * 300


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_unread_answers_are_counted_until_their_client_leaves(server, method):
    size, peer = 8 * MEBIBYTE - 100, Peer(server.ports["grpc"])
    room = (FREE_REPLY_BYTES + LIMIT) // size + 1
    peer.stalled = range(1000)
    with Client(server) as client:
        with peer.socket:
            for _ in range(room):
                stream = peer.open(SERVICE + method)
                peer.send(stream, prefixed(asking_for(size).SerializeToString()))
                peer.until(lambda stream=stream: peer.calls[stream].headers)
            with refused("UNAVAILABLE", "--max-held-bytes"):
                client.infer(asking_for(size))
            # A probe whose message follows its headers is answered all the same.
            probe = Peer(server.ports["grpc"])
            with probe.socket:
                waiting = probe.open(SERVICE + "ServerLive")
                probe.reply(probe.start(SERVICE + "ServerLive", b""))
                probe.send(waiting, prefixed(b""))
                assert probe.reply(waiting) == b"\x08\x01"
        wait_until(lambda: not client.stub.ModelInfer.future(asking_for(size), TIMEOUT).exception())
        # A reader gets even an answer that is larger than the limit.
        wait_until(
            lambda: not client.stub.ModelInfer.future(asking_for(90 << 20), TIMEOUT).exception()
        )
        assert outputs_of(client.infer(request("echo"))) == {"OUT": [1, 2]}


def test_only_tensors_and_files_make_a_message_large(client):
    with refused("RESOURCE_EXHAUSTED", "the limit is 262144"):
        client.call("ModelMetadata", name="x" * 300_000)
