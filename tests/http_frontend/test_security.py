import argparse
import json
import random
import shutil
import ssl
import subprocess

import pytest

from tests.http_frontend.models import ONE, Wire, error_of, infer, raw_request
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.errors import ServingError
from tritoncore.settings import Settings
from tritoncore_frontends.common.access import Access, warn_of_open_uploads
from tritoncore_frontends.common.tls import tls_context
from tritoncore_frontends.http.flags import add_arguments

FLAGS = [
    "--http-restricted-api=inference:user-key=sesame=1",
    "--http-restricted-api=metadata,shared-memory,model-config,model-repository:Admin-Key=sesame2",
    "--http-restricted-api=statistics,trace,logging:watch-key=sesame3",
    "--http-header-forward-pattern=key",
    "--http-allowed-origin=https://console.example",
    "--log-verbose=1",
]
KEYS = {"user-key": "sesame=1", "admin-key": "sesame2", "watch-key": "sesame3"}
ROUTES = {
    "user-key": ["POST /v2/models/text/infer", "POST /v2/models/text/versions/1/generate_stream"],
    "admin-key": [
        "GET /v2",
        "GET /v2/models/text",
        "GET /v2/models/text/%63onfig?x=/ready",
        "POST /v2/repository/index",
        "POST /v2/repository/x/models/text/load",
        "POST /v2/repository/models/text/unload",
        "GET /v2/cudasharedmemory/status",
        "POST /v2/systemsharedmemory/region/r/register",
    ],
    "watch-key": [
        "GET /v2/models/stats",
        "HEAD /v2/models/text/stats",
        "GET /v2/models/text/trace/setting",
        "POST /v2/logging",
    ],
}


@pytest.fixture(scope="module", params=["direct", "uvicorn"])
def transport(request):
    return request.param


def options(*flags):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return parser.parse_args(flags)


@pytest.mark.parametrize(("key", "route"), [(k, r) for k, rs in ROUTES.items() for r in rs])
def test_each_route_needs_its_own_key(server, key, route):
    for wrong in ("", KEYS[key][:-1], KEYS[key] + "x"):
        assert server.request(*route.split(), headers=KEYS | {key: wrong}).status_code == 403
    assert server.request(*route.split(), headers={key: KEYS[key]}).status_code != 403


def test_no_other_spelling_of_a_path_avoids_its_key(server):
    with Wire(server) as wire:
        wire.send(b"GET /v2/models/stats%0A HTTP/1.1\r\nHost: a\r\nadmin-key: sesame2\r\n\r\n")
        assert wire.response()[0] in (403, 404)


def test_key_is_checked_before_the_body_is_read(server):
    with Wire(server) as wire:
        wire.send(raw_request(bytes(1000))[:-1000])
        assert wire.response()[0] == 403


def test_keys_reach_neither_a_model_nor_the_log(server):
    response = infer(server, "report", ONE, headers=KEYS | {"monkey": "1"})
    assert json.loads(response.json()["outputs"][0]["data"][0]) == {"monkey": "1"}
    assert "sesame" not in server.log()


def test_key_from_a_file(tmp_path):
    (tmp_path / "key").write_text("sesame\r\n")
    parsed = options(f"--http-restricted-api-file=trace:k={tmp_path / 'key'}")
    access = Access(parsed.http_restricted_api)
    access.check("trace", {"k": "sesame"})
    with pytest.raises(ServingError, match=r"^This API is restricted, expecting header 'k'"):
        access.check("trace", {})


@pytest.mark.parametrize("rule", ["sesame", "trace:sesame", "trace=sesame"])
def test_bad_rule_does_not_echo_its_key(rule, capsys):
    with pytest.raises(SystemExit):
        options(f"--http-restricted-api={rule}")
    assert "sesame" not in capsys.readouterr().err


def test_unknown_api_is_named_without_its_key():
    rules = options("--http-restricted-api=pets:k=sesame").http_restricted_api
    assert Access(rules, apis=["pets"]).restricts("pets")
    with pytest.raises(ServingError, match="unknown API 'pets'") as caught:
        Access(rules)
    assert "sesame" not in caught.value.message


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "http://rebound.example", "Host": "rebound.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),
        ({"Origin": "https://console.example", "Sec-Fetch-Site": "cross-site"}, 200),
    ],
)
def test_web_pages_cannot_drive_control_routes(server, headers, status):
    response = server.request("POST", "/v2/logging", json={}, headers=KEYS | headers)
    assert response.status_code == status
    assert infer(server, "report", ONE, headers=KEYS | headers).ok


def test_shared_memory_is_off_by_default(server):
    path, document = "/v2/systemsharedmemory/region/r/register", {"key": "/k", "byte_size": 1}
    response = server.request("POST", path, json=document, headers=KEYS)
    assert "--allow-client-shm" in error_of(response, 400)
    assert server.request("POST", "/v2/cudasharedmemory/unregister", headers=KEYS).ok


@pytest.mark.parametrize(
    ("host", "flags", "allow_upload", "warned"),
    [
        ("0.0.0.0", [], True, True),
        ("0.0.0.0", ["--http-restricted-api=trace:k=v"], True, True),
        ("0.0.0.0", ["--http-restricted-api=model-repository:k=v"], True, False),
        ("0.0.0.0", [], False, False),
        ("::1", [], True, False),
    ],
)
def test_warning_about_open_uploads(caplog, host, flags, allow_upload, warned):
    settings = Settings(model_control_mode="explicit", allow_model_upload=allow_upload)
    warn_of_open_uploads(settings, Access(options(*flags).http_restricted_api), host, "--flag")
    assert ("--allow-model-upload=false" in caplog.text) == warned


@pytest.mark.parametrize(
    "flags",
    [
        ["--http-use-ssl"],
        ["--http-server-cert=a", "--http-server-key=b"],
        ["--http-use-ssl", "--http-server-cert=absent", "--http-server-key=absent"],
        ["--http-use-ssl-mutual", "--http-server-cert=a", "--http-server-key=b"],
    ],
)
def test_incomplete_tls_settings_are_refused(flags):
    with pytest.raises(ServingError, match="--http-"):
        tls_context(options(*flags), "http")


def self_signed(folder, name):
    chain, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:prime256v1",
    ]
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, *names, "-out", chain, "-keyout", key], check=True)
    return chain, key


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_mutual_tls_from_start_to_shutdown(launch, repository, tmp_path, transport):
    own, friend, stranger = (self_signed(tmp_path, n) for n in ("server", "friend", "stranger"))
    flags = f"--http-server-cert={own[0]}", f"--http-server-key={own[1]}"
    flags += "--http-use-ssl-mutual", f"--http-root-cert={friend[0]}", "--allow-grpc=false"
    server = launch(repository, *flags, f"--http-transport={transport}", until=None)
    wait_until(lambda: "is ready" in server.log())

    def connect(identity):
        context = ssl.create_default_context(cafile=own[0])
        if identity:
            context.load_cert_chain(*identity)
        return Wire(server, context)

    for identity in (None, stranger):
        with pytest.raises((OSError, IndexError)), connect(identity) as wire:
            wire.send(raw_request(b"ok"))
            wire.response()

    body = bytes(20 << 20)
    with connect(friend) as idle, connect(friend) as reader:
        reader.send(raw_request(body))
        _, headers = reader.head()
        server.process.terminate()
        assert idle.file.read() == b""
        assert len(reader.file.read()) == int(headers["Content-Length"]) > len(body)
        if transport == "direct":  # uvicorn waits for each client's goodbye.
            server.process.wait(TIMEOUT)
    assert server.process.wait(TIMEOUT) == 0
    assert "run out" not in server.log()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_tls_carries_pipelined_bodies_of_any_size(launch, repository, tmp_path):
    chain, key = self_signed(tmp_path, "server")
    flags = "--http-use-ssl", f"--http-server-cert={chain}", f"--http-server-key={key}"
    server = launch(repository, *flags, "--allow-grpc=false", until=None)
    wait_until(lambda: "is ready" in server.log())
    rng = random.Random(0)
    with Wire(server, ssl.create_default_context(cafile=chain)) as wire:
        for size in (2, 5000, 16_384, 65_536, 100_000):
            for count in (1, 3, 1):
                bodies = [rng.randbytes(size) for _ in range(count)]
                wire.send(b"".join(map(raw_request, bodies)))
                assert [wire.response() for _ in bodies] == [(200, body) for body in bodies]
