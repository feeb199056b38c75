"""A client that repeats itself is spared some work, and must not be able to tell."""

import json
import random

import numpy as np
import pytest

from tests.http_frontend.models import JSON_LENGTH, Wire, post_bytes
from tests.support.waiting import wait_until
from tritoncore.tensors import DTYPES

FLAGS = []
# The third request is the first that a routine takes.
ENOUGH = 4
NUMERIC = [name for name, dtype in DTYPES.items() if name != "BOOL" and not dtype.hasobject]


def binary_request(model, tensors, *headers, **members):
    """`tensors` has a datatype, a shape and bytes for each name."""
    inputs = [
        {
            "name": name,
            "datatype": kind,
            "shape": shape,
            "parameters": {"binary_data_size": len(raw)},
        }
        for name, (kind, shape, raw) in tensors.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}} | members)
    body = text.encode() + b"".join(raw for *_, raw in tensors.values())
    return post_bytes(f"/v2/models/{model}/infer", body, f"{JSON_LENGTH}: {len(text)}", *headers)


def blob(data, *headers, **members):
    return binary_request("blob", {"IN": ("UINT8", [len(data)], data)}, *headers, **members)


def whole_response(wire):
    status, headers = wire.head()
    return status, headers.items(), wire.file.read(int(headers["Content-Length"]))


def settle_into(wire, request):
    for _ in range(ENOUGH):
        wire.send(request)
        assert wire.response()[0] == 200


@pytest.mark.parametrize("seed", range(6))
def test_repeats_are_answered_byte_for_byte_like_strangers(server, seed):
    rng = random.Random(seed)
    with Wire(server) as regular:
        for _ in range(5):
            counts = {kind: rng.choice([0, 1, 7, 20_000]) for kind in rng.sample(NUMERIC, 3)}
            for _ in range(ENOUGH):
                tensors = {
                    f"IN_{kind}": (kind, [count], rng.randbytes(count * DTYPES[kind].itemsize))
                    for kind, count in counts.items()
                }
                with Wire(server) as stranger:
                    # The header keeps the response off the shortest path too.
                    stranger.send(binary_request("mirror", tensors, "Accept-Encoding: identity"))
                    expected = whole_response(stranger)
                regular.send(binary_request("mirror", tensors))
                assert whole_response(regular) == expected
                assert expected[0] == 200
                assert all(raw in expected[2] for *_, raw in tensors.values())


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [(b'"IN"', b'"ON"', 400), (b"UINT8", b"UINT9", 400), (b"blob", b"blub", 404)],
)
def test_a_change_that_keeps_the_length_is_noticed(server, old, new, status):
    with Wire(server) as wire:
        settle_into(wire, blob(b"ab"))
        wire.send(blob(b"ab").replace(old, new))
        assert wire.response()[0] == status
        wire.send(blob(b"cd"))
        assert wire.response() == (200, b"cd")


def test_ids_and_parameters_are_kept_in_every_repeat(server):
    number = {"IN": ("INT32", [1], bytes(4))}
    with Wire(server) as wire:
        for _ in range(ENOUGH):
            wire.send(blob(b"ab", id="same"))
            assert b'"id":"same"' in whole_response(wire)[2]
        for _ in range(ENOUGH):
            wire.send(binary_request("report", number, parameters={"colour": "red"}))
            [report] = json.loads(whole_response(wire)[2])["outputs"][0]["data"]
            assert json.loads(report) == {"colour": "red"}


def test_each_repeat_is_validated_and_counted(server):
    def refusals():
        return server.metric("nv_inference_request_failure", model="scores", reason="OTHER")

    before = refusals()
    with Wire(server) as wire:
        for _ in range(ENOUGH):
            wire.send(binary_request("scores", {"IN": ("FP32", [5, 1], bytes(20))}))
            status, body = wire.response()
            assert (status, b"max_batch_size" in body) == (400, True)
    assert refusals() == before + ENOUGH


@pytest.mark.parametrize("size", [2, 5000, 300_000])
def test_repeats_may_be_split_and_pipelined_in_any_way(server, size):
    rng = random.Random(size)
    with Wire(server) as wire:
        settle_into(wire, blob(bytes(size)))
        for _ in range(30):
            bodies = [rng.randbytes(size) for _ in range(rng.choice([1, 2]))]
            data = b"".join(map(blob, bodies))
            head_size, request_size = data.index(b"{"), len(data) // len(bodies)
            cut = rng.choice([head_size, request_size - 1, request_size, request_size + 1])
            wire.send(data[:cut])
            assert server.request("GET", "/v2/health/live").ok  # So the first part has been read.
            wire.send(data[cut:])
            assert [wire.response() for _ in bodies] == [(200, body) for body in bodies]
    assert server.metric("tritoncore_held_bytes") == 0


def test_a_repeat_waits_its_turn_and_is_cancelled_when_its_client_leaves(server):
    folder = server.repository / "gated/1"

    def gated(value):
        return binary_request("gated", {"IN": ("INT32", [1], np.int32(value).tobytes())})

    def hold(wire, value):
        for name in ("open", "started"):
            (folder / name).unlink()
        wire.send(gated(value))
        wait_until((folder / "started").exists)

    (folder / "open").touch()
    with Wire(server) as wire:
        settle_into(wire, gated(0))
        hold(wire, 1)
        wire.send(gated(2))
        assert server.metric("nv_inference_pending_request_count", model="gated") == 0
        (folder / "open").touch()
        assert [wire.response()[1][0], wire.response()[1][0]] == [1, 2]
        hold(wire, 3)
    wait_until((folder / "cancelled").exists)
