"""`--api-key-file`, on both ports and all four transports."""

import json
import re

import grpc
import pytest
from tritonclient.grpc import service_pb2

from tests.cli.parsing import parse
from tests.http_frontend.models import ONE, infer
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.errors import ServingError
from tritoncore_frontends.common.keys import ApiKeys

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys"


@pytest.fixture(scope="module", params=[("direct", "direct"), ("uvicorn", "aio")], ids=str)
def server(request, repository, launch_for_module, keys):
    keys.write_text("sesame1\nsesame2\n")
    return launch_for_module(
        repository,
        f"--api-key-file={keys}",
        f"--http-transport={request.param[0]}",
        f"--grpc-transport={request.param[1]}",
        "--http-header-forward-pattern=.*",
        "--http-restricted-api=logging:admin=sesame3",
        "--log-verbose=1",
    )


def grpc_status(server, path, key=None):
    with grpc.insecure_channel(server.grpc) as channel:
        metadata = bearer(key).items() if key else ()
        call = channel.stream_stream(path)(iter([b""]), TIMEOUT, tuple(metadata))
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"


def test_every_route_but_the_probes_and_the_page_needs_a_key(server):
    paths = server.request("GET", "/openapi.json", headers=bearer("sesame1")).json()["paths"]
    routes = [(m, re.sub(r"\{.*?\}", "1", path)) for path, each in paths.items() for m in each]
    routes += [("get", "/openapi.json"), ("head", "/v2"), ("get", "/"), ("get", "/page/app.js")]
    assert len(routes) > 40
    for headers in ({}, bearer("sesame"), bearer(""), {"authorization": "sesame1"}):
        opened = {r[1] for r in routes if server.request(*r, headers=headers).status_code != 401}
        assert opened == {"/v2/health/live", "/v2/health/ready", "/", "/page/app.js"}
    assert all(server.request(*r, headers=bearer("sesame2")).status_code != 401 for r in routes)
    assert server.request("GET", "/v2").headers["WWW-Authenticate"] == "Bearer"


def test_every_method_but_the_probes_needs_a_key(server):
    paths = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods]
    paths += [f"/grpc.health.v1.Health/{name}" for name in ("Check", "Watch")]
    paths.append("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    for key in (None, "sesame"):
        opened = [p for p in paths if grpc_status(server, p, key) != "UNAUTHENTICATED"]
        assert {p.rpartition("/")[2] for p in opened} == {
            "ServerLive",
            "ServerReady",
            "Check",
            "Watch",
        }
    assert all(grpc_status(server, path, "sesame1") != "UNAUTHENTICATED" for path in paths)


def test_refusals_are_counted_and_keys_go_nowhere(server):
    def counts():
        name = "tritoncore_key_refusals_total"
        return [server.metric(name, protocol=protocol) for protocol in ("http", "grpc")]

    before = counts()
    assert "sesame" not in infer(server, "report", ONE, headers=bearer("sesame9")).text
    grpc_status(server, f"/{SERVICE.full_name}/ModelInfer", "sesame9")
    assert counts() == [count + 1 for count in before]
    assert server.metric("nv_inference_request_failure", model="report") == 0
    answer = infer(server, "report", ONE, headers={"Authorization": "bearer  sesame1", "x": "1"})
    forwarded = json.loads(answer.json()["outputs"][0]["data"][0])
    assert "x" in forwarded
    assert "sesame" not in f"{forwarded}{server.log()}"


def test_a_restricted_api_needs_both_keys_and_warns_of_the_other_port(server):
    def status(headers):
        return server.request("GET", "/v2/logging", headers=headers).status_code

    admin = {"admin": "sesame3"}
    assert [status(admin), status(bearer("sesame1")), status(admin | bearer("sesame1"))] == [
        401,
        403,
        200,
    ]
    assert "HTTP needs a key for logging, but gRPC serves the same without" in server.log()


def test_keys_rotate_and_a_lost_file_opens_nothing(server, keys):
    def works(key):
        return server.request("GET", "/v2", headers=bearer(key)).ok

    keys.unlink()
    wait_until(lambda: not works("sesame1"), timeout=10)
    assert server.request("GET", "/v2").status_code == 401
    keys.write_text("sesame4\n")
    wait_until(lambda: works("sesame4"), timeout=10)
    path = f"/{SERVICE.full_name}/ServerMetadata"
    assert [grpc_status(server, path, f"sesame{n}") for n in (1, 4)] == ["UNAUTHENTICATED", "OK"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_be_saved_by_any_editor(tmp_path, encoding):
    (tmp_path / "keys").write_text("one\r\n#Zoë's\r\n\r\n  t#wo  # CI\r\n", encoding)
    keys = ApiKeys(tmp_path / "keys")
    for key in (b"one", b"t#wo"):
        keys.check(b"Bearer " + key, "http")
    for key in (b"", b"t", "#Zoë's".encode()):
        with pytest.raises(ServingError):
            keys.check(b"Bearer " + key, "http")

    (tmp_path / "keys").write_text("")
    keys.look()
    keys.look()
    with pytest.raises(ServingError):
        keys.check(b"Bearer one", "http")


@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "cannot read"), ("\n# none\n", "holds no key"), ("a\nci: sesame", "line 2 of")],
)
def test_a_file_without_sound_keys_stops_the_start(tmp_path, capsys, text, words):
    if text:
        (tmp_path / "keys").write_text(text)
    with pytest.raises(SystemExit):
        parse(f"--api-key-file={tmp_path}/keys")
    error = capsys.readouterr().err
    assert words in error
    assert "sesame" not in error.replace(str(tmp_path), "")
