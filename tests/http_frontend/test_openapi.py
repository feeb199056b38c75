"""/openapi.json, and CORS."""

from pathlib import Path

import jsonschema
import pytest
from openapi_spec_validator import validate

from tests.http_frontend.models import ONE, json_input

CONSOLE = "https://console.example"
MODEL = "/v2/models/{model}"


@pytest.fixture(scope="module", params=["direct", "uvicorn"])
def server(request, repository, launch_for_module, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("sesame")
    return launch_for_module(
        repository,
        f"--http-transport={request.param}",
        f"--http-allowed-origin={CONSOLE}/",
        f"--api-key-file={keys}",
        env={"PYTHONPATH": str(Path(__file__).parent / "plugin")},
    )


def ask(server, method, path, headers=None, **options):
    headers = {"Authorization": "Bearer sesame", **(headers or {})}
    return server.request(method, path, headers=headers, **options)


@pytest.fixture(scope="module")
def document(server):
    return ask(server, "GET", "/openapi.json").json()


def test_the_document_is_valid_and_has_the_plugins_routes(document):
    validate(document)
    paths, schemas = document["paths"], document["components"]["schemas"]

    def fields(path, media="application/json"):
        reference = paths[path]["post"]["requestBody"]["content"][media]["schema"]["$ref"]
        return schemas[reference.rpartition("/")[2]]["properties"]

    assert paths["/pets/{number}"].keys() == {"get", "put", "delete"}
    assert paths["/pets/{number}"]["get"]["parameters"][0]["schema"] == {"type": "integer"}
    assert fields("/shop/photos", "multipart/form-data").keys() == {"name", "photo"}
    assert (document["security"], paths["/v2/health/live"]["get"]["security"]) == (
        [{"key": []}],
        [],
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (f"{MODEL}/infer", {"id": "a", "inputs": [json_input("IN", "BYTES", ["a"])]}),
        (f"{MODEL}/generate", {"IN": "a"}),
        ("/v2/repository/index", {"ready": True}),
        *((MODEL + end, None) for end in ("", "/config", "/stats", "/explain", "/sample")),
        *((f"/v2{end}", None) for end in ("", "/status", "/systemsharedmemory/status")),
    ],
)
def test_real_requests_and_answers_fit_it(server, document, path, body):
    def check(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    method = "post" if body else "get"
    operation = document["paths"][path][method]
    answer = ask(server, method, path.format(model="text"), json=body)
    check(answer.json(), operation["responses"]["200"])
    if body:
        check(body, operation["requestBody"])


@pytest.mark.parametrize("origin", [CONSOLE, "https://console.example.org", "null"])
def test_only_a_named_origin_gets_cors(server, origin):
    asking = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    stream = "/v2/models/talker/generate_stream"
    answers = [
        server.request("OPTIONS", stream, headers=asking),
        server.request("GET", "/v2", headers={"Origin": origin}),
        ask(server, "GET", "/nowhere", {"Origin": origin}),
        ask(server, "GET", "/pets/1", {"Origin": origin}),
        ask(server, "POST", "/v2/models/report/infer", {"Origin": origin}, json=ONE),
        ask(server, "POST", stream, {"Origin": origin}, json={"COUNT": 1, "SIZE": 1}),
    ]
    is_named = origin == CONSOLE
    assert [each.status_code for each in answers] == [
        200 if is_named else 405,
        401,
        404,
        200,
        200,
        200,
    ]
    allowed = {each.headers.get("Access-Control-Allow-Origin") for each in answers}
    assert allowed == {CONSOLE if is_named else None}
    granted = answers[0].headers.get("Access-Control-Allow-Headers")
    assert granted == ("authorization,content-type" if is_named else None)
