"""Plugins' routes on both transports, and the REST API mounted in someone else's app."""

import hashlib
import json
import random
import socket
import threading
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import tritonclient.http as triton
import uvicorn
from fastapi import FastAPI

import tritoncore
from tests.http_frontend.models import ONE, Wire, error_of, post_bytes, write_repository
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore_frontends.asgi import rest_app


@pytest.fixture(scope="module", params=["direct", "uvicorn"])
def server(request, repository, launch_for_module):
    flags = f"--http-transport={request.param}", "--http-restricted-api=pet-admin:key=sesame"
    env = {"PYTHONPATH": str(Path(__file__).parent / "plugin")}
    return launch_for_module(repository, "--allow-grpc=false", *flags, env=env)


@pytest.mark.parametrize("size", [0, 10, 3 << 20])
def test_a_route_gets_the_whole_request(server, size):
    body = random.Random(0).randbytes(size)
    path = "/pets/7?a=1&a=%C3%A9"
    assert server.request("PUT", path, data=body, headers={"X-Tag": "t"}).json() == {
        "method": "PUT",
        "number": 7,
        "query": [["a", "1"], ["a", "é"]],
        "tags": ["t"],
        "client": "127.0.0.1",
        "body": hashlib.sha256(body).hexdigest(),
    }


def test_a_whole_fastapi_app_takes_a_form(server):
    form = {"data": {"name": "Rex"}, "files": {"photo": bytes(2 << 20)}}
    assert server.request("POST", "/shop/photos", **form).json() == {"name": "Rex", "size": 2 << 20}


def test_a_route_calls_a_model(server):
    assert server.request("POST", "/shout/text", data=b"woof").content == b"WOOF"
    assert "'absent'" in error_of(server.request("POST", "/shout/absent", data=b"woof"), 404)


def test_a_route_has_its_own_api_and_methods(server):
    key = {"key": "sesame"}
    assert server.request("DELETE", "/pets/1").status_code == 403
    assert server.request("DELETE", "/pets/1", headers=key).status_code == 204
    from_page = key | {"Origin": "https://other.example"}
    assert server.request("DELETE", "/pets/1", headers=from_page).status_code == 403
    assert server.request("POST", "/pets/1").headers["Allow"] == "DELETE, GET, HEAD, PUT"


def test_responses_without_a_body_leave_the_connection_in_step(server):
    with Wire(server) as wire:
        for start, status in (("HEAD /pets/1", 200), ("DELETE /pets/1", 204), ("HEAD /v2", 200)):
            wire.send(f"{start} HTTP/1.1\r\nHost: test\r\nkey: sesame\r\n\r\n".encode())
            assert wire.head()[0] == status
        wire.send(post_bytes("/shout/text", b"a"))
        assert wire.response() == (200, b"A")


def test_a_route_hears_that_its_client_has_left(server):
    with server.request("GET", "/endless", stream=True) as response:
        assert next(response.iter_lines(5)) == b"tick"
    wait_until(lambda: server.request("GET", "/left").json() == 1)


@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ("refuse", 404, "no such pet"),
        ("header", 500, "a header that HTTP cannot carry"),
        ("length", 500, "does not match its Content-Length"),
        ("silent", 500, "ended before its response did"),
    ],
)
def test_a_failing_route_gives_an_error(server, how, status, message):
    assert message in error_of(server.request("GET", f"/misbehave/{how}"), status)


def test_a_response_that_fails_midway_is_cut_off(server):
    with pytest.raises(requests.RequestException):
        server.request("GET", "/misbehave/midway")


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    repository = write_repository(tmp_path_factory.mktemp("mounted"))
    models = tritoncore.Server(repository)

    @asynccontextmanager
    async def lifespan(_):
        async with models:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/triton", rest_app(models, "--http-max-input-size=8000000"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=web.run, args=([listener],))
        thread.start()
        wait_until(lambda: web.started)
        port = listener.getsockname()[1]
        yield SimpleNamespace(
            ports={"http": port}, address=f"127.0.0.1:{port}/triton", repository=repository
        )
        web.should_exit = True
        thread.join(TIMEOUT)


def test_mounted_api_serves_tritonclient(mounted):
    array = np.arange(1_000_000, dtype=np.float32).reshape(1, -1)
    tensor = triton.InferInput("IN", list(array.shape), "FP32").set_data_from_numpy(array)
    with triton.InferenceServerClient(mounted.address) as client:
        assert client.is_model_ready("scores")
        assert np.array_equal(client.infer("scores", [tensor]).as_numpy("OUT"), array)


def test_mounted_api_streams_and_keeps_its_limits(mounted):
    url = f"http://{mounted.address}/v2/models/talker/generate_stream"
    assert requests.post(url, json={"COUNT": 200, "SIZE": 1}).text.count("data: ") == 200
    assert "--http-max-input-size" in error_of(requests.post(url, data=bytes(8_000_001)), 413)


def test_leaving_a_mounted_api_cancels_the_request(mounted):
    folder = mounted.repository / "gated/1"
    with Wire(mounted) as wire:
        wire.send(post_bytes("/triton/v2/models/gated/infer", json.dumps(ONE).encode()))
        wait_until((folder / "started").exists)
    wait_until((folder / "cancelled").exists)


def test_a_flag_about_sockets_is_refused(tmp_path):
    with pytest.raises(tritoncore.ServingError, match="--http-port is not a flag"):
        rest_app(tritoncore.Server(tmp_path), "--http-port=1")
