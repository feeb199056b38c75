"""The routes in /openapi.json and under --api-key-file. Neither needs a model."""

import pytest


@pytest.fixture(scope="module", params=["direct", "uvicorn"])
def server(request, serve, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("sesame")
    return serve(f"--http-transport={request.param}", f"--api-key-file={keys}")


def test_the_document_describes_their_bodies(server):
    headers = {"Authorization": "Bearer sesame"}
    document = server.request("GET", "/openapi.json", headers=headers).json()

    def fields(path, media):
        reference = document["paths"][path]["post"]["requestBody"]["content"][media]["schema"]
        return document["components"]["schemas"][reference["$ref"].rpartition("/")[2]]["properties"]

    assert "messages" in fields("/v1/chat/completions", "application/json")
    assert fields("/v1/audio/transcriptions", "multipart/form-data")["file"]["format"] == "binary"


def test_a_wrong_key_is_refused_in_openais_way(server):
    answer = server.request(
        "POST", "/v1/embeddings", json={}, headers={"Authorization": "Bearer a"}
    )
    assert (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")
