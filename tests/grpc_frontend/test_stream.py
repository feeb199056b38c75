"""ModelStreamInfer: order, final flags, errors, flow control and cancellation."""

import json
import time

import numpy as np
import pytest

from tests.grpc_frontend.served import Client, outputs_of, refused, request
from tests.support.waiting import wait_until

MEBIBYTE_OF_INTS = 1 << 18
# Otherwise the client's own buffer grows to suit the link.
SMALL_BUFFER = [("grpc.http2.bdp_probe", 0)]


def summary(message):
    response = message.infer_response
    content = message.error_message or outputs_of(response).get("OUT")
    return response.id, content, response.parameters["triton_final_response"].bool_param


def ids(messages):
    return [message.infer_response.id for message in messages]


def test_ordinary_models_and_refusals_answer_in_request_order(server, client):
    def echoes():
        return server.metric("nv_inference_request_success", model="echo")

    before = echoes()
    with client.stream() as stream:
        stream.send(request("puppet", "slow", gated=True), request("absent", "refused"))
        stream.send(request("echo", "quick"), request("talker", "free", count=1))
        assert summary(stream.read()) == ("free", [0], False)
        wait_until(lambda: echoes() == before + 1)
        client.open_gate("puppet", "slow")
        slow, refusal, quick = map(summary, stream.finish())
    assert (slow, quick) == (("slow", [1, 2], True), ("quick", [1, 2], True))
    assert refusal[::2] == ("refused", True)
    assert "absent" in refusal[1]


def test_decoupled_requests_overtake_each_other(client):
    with client.stream() as stream:
        stream.send(request("talker", "held", gated=True, count=1), request("talker", "b", count=1))
        early = stream.read()
        client.open_gate("talker", "held")
        assert ids([early, *stream.finish()]) == ["b", "held"]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"count": 0}, []),
        ({"count": 1}, [([0], False)]),
        ({"count": 0, "triton_enable_empty_final_response": True}, [(None, True)]),
        ({"count": 1, "triton_enable_empty_final_response": True}, [([0], False), (None, True)]),
        ({"count": 1, "error": "no more"}, [([0], False), ("no more", True)]),
        ({}, [([1, 2], True)]),
    ],
)
def test_final_flags(client, parameters, expected):
    with client.stream() as stream:
        stream.send(request("talker", **parameters))
        assert [summary(message)[1:] for message in stream.finish()] == expected


def test_long_streams_arrive_whole_and_in_order(client):
    with client.stream() as stream:
        stream.send(*(request("talker", id, count=300) for id in "ab"))
        messages = [summary(message) for message in stream.finish()]
    for id in "ab":
        assert [out for each, out, _ in messages if each == id] == [[n] for n in range(300)]


def test_burst_is_flushed_while_the_stream_stays_open(client):
    with client.stream() as stream:
        for count in (2, 64, 3):
            stream.send(request("talker", count=count))
            assert [summary(stream.read())[1] for _ in range(count)][-1] == [count - 1]


def test_model_loaded_on_demand_streams_too(client):
    client.call("RepositoryModelUnload", model_name="talker")
    wait_until(lambda: not client.call("ModelReady", name="talker").ready)
    with client.stream() as stream:
        stream.send(request("talker", "a", count=2), request("talker", "b", count=0))
        stream.send(request("echo", "c"))
        assert sorted(ids(stream.finish())) == ["a", "a", "c"]


def test_header_turns_errors_into_a_status_and_cancels_the_rest(client):
    with client.stream([("triton_grpc_error", "true")]) as stream:
        stream.send(request("talker", "bystander", gated=True))
        client.wait_for("talker", "bystander.started")
        stream.send(request("talker", count=3, error="no more"))
        assert [summary(stream.read())[1] for _ in range(3)] == [[0], [1], [2]]
        with refused("INVALID_ARGUMENT", "no more"):
            stream.read()
    client.wait_for("talker", "bystander.cancelled")


def test_stream_that_fails_at_once_can_be_retried(server):
    policy = {"maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.01s"}
    policy |= {"backoffMultiplier": 1, "retryableStatusCodes": ["INVALID_ARGUMENT"]}
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    before = server.metric("nv_inference_request_failure", model="puppet")
    with (
        Client(server, options=[("grpc.service_config", config)]) as client,
        client.stream([("triton_grpc_error", "true")]) as stream,
        refused("INVALID_ARGUMENT", "again"),
    ):
        stream.send(request("puppet", error="again"))
        stream.read()
    assert server.metric("nv_inference_request_failure", model="puppet") == before + 3


def test_requests_converted_off_the_loop_keep_their_place(client):
    strings = {"IN_BYTES": np.full(100_000, b"ab", object)}
    with client.stream() as stream:
        for id in "abc":
            stream.send(request("mirror", id, strings), request("echo", id.upper()))
        messages = stream.finish()
    assert ids(messages) == list("aAbBcC")
    assert outputs_of(messages[2].infer_response)["OUT_BYTES"] == [b"ab"] * 100_000


@pytest.mark.parametrize("half_closed", [False, True])
def test_leaving_cancels_every_request(client, half_closed):
    names = dict.fromkeys(("talker", "puppet"), f"left-{half_closed}")
    with client.stream() as stream:
        stream.send(*(request(model, id, gated=True) for model, id in names.items()))
        if half_closed:
            stream.send(None)
        for model, id in names.items():
            client.wait_for(model, f"{id}.started")
    for model, id in names.items():
        client.wait_for(model, f"{id}.cancelled")


def test_stalled_reader_that_leaves_frees_its_producer(server):
    with Client(server, options=SMALL_BUFFER) as client:
        with client.stream() as stream:
            stream.send(request("talker", "stalled", count=1000, size=MEBIBYTE_OF_INTS))
            client.wait_for("talker", "stalled.sent8")
            assert outputs_of(client.infer(request("echo"))) == {"OUT": [1, 2]}
        client.wait_for("talker", "stalled.cancelled")
        assert not client.file("talker", "stalled.sent40").exists()


def test_pool_size_bounds_the_producer_and_open_requests_bound_reading(launch_with):
    server = launch_with("--grpc-max-response-pool-size=1", "--grpc-max-stream-requests=2")
    with Client(server, options=SMALL_BUFFER) as client, client.stream() as stream:
        stream.send(request("talker", "big", count=12, size=MEBIBYTE_OF_INTS))
        stream.send(request("talker", "held", gated=True), request("talker", "unread"))
        client.wait_for("talker", "big.sent0")
        client.wait_for("talker", "held.started")
        time.sleep(0.3)  # Nothing can signal that the other two stay where they are.
        assert not client.file("talker", "big.sent4").exists()
        assert not client.file("talker", "unread.started").exists()
        assert ids(stream.read() for _ in range(13)) == ["big"] * 12 + ["unread"]
        client.open_gate("talker", "held")
        assert ids(stream.finish()) == ["held"]


def test_unread_answers_of_an_ordinary_model_are_dropped_in_the_end(launch_with):
    server = launch_with("--stalled-reader-timeout-secs=0.2", "--stream-window-bytes=2000000")
    large = {"IN": np.zeros(2 * MEBIBYTE_OF_INTS, np.int32)}
    with Client(server, options=SMALL_BUFFER) as client, client.stream() as stream:
        stream.send(request("talker", "bystander", gated=True), *[request("echo", "", large)] * 8)
        client.wait_for("talker", "bystander.cancelled")
        with refused("CANCELLED", "--stalled-reader-timeout-secs"):
            stream.finish()
