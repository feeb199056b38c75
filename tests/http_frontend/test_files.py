"""A file as the body of `infer`."""

import hashlib
import json
import random

import pytest

from tests.http_frontend.models import SCRIPTED, error_of, json_input
from tests.support.repository import gives, takes, write_model

FLAGS = []
DIGEST = """
import hashlib, json, numpy as np
def execute(requests):
    for request in requests:
        digest = hashlib.sha256(request.inputs["FILE"].item()).hexdigest()
        report = json.dumps([digest, request.parameters]).encode()
        request.respond({"OUT": np.array([[report]], object)})
"""


@pytest.fixture(scope="module")
def repository(repository):
    tensors = takes("FILE", "BYTES", [1]), takes("TOP", "INT32", [1], "optional: true")
    config = SCRIPTED, "max_batch_size: 4", *tensors, gives("OUT", "BYTES", [1])
    write_model(repository, "digest", *config, files={"script.py": DIGEST})
    return repository


def post(server, content_type=None, model="digest", **options):
    headers = {"Content-Type": content_type} if content_type else {}
    return server.request("POST", f"/v2/models/{model}/infer", headers=headers, **options)


def seen(response):
    assert response.ok, response.text
    return json.loads(response.json()["outputs"][0]["data"][0])


@pytest.mark.parametrize("size", [1, 5000, 3 << 20])
def test_a_file_arrives_whole_by_itself_or_in_a_form(server, size):
    content = b"\xff\xd8\r\n--" + random.Random(size).randbytes(size) + b"\r\n"
    digest = hashlib.sha256(content).hexdigest()
    assert seen(post(server, "image/jpeg", data=content)) == [digest, {}]
    form = post(server, files={"photo": ("é.jpg", content)}, data={"mode": "fast"})
    assert seen(form) == [digest, {"mode": "fast"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize(
    "content_type", [None, "text/plain", "application/octet-stream", "multipart/form-data"]
)
def test_json_stays_json_under_any_type(server, content_type, encoding):
    body = "\n " + json.dumps({"inputs": [json_input("FILE", "BYTES", ["a"], [1, 1])]})
    answer = post(server, content_type, data=body.encode(encoding))
    assert seen(answer)[0] == hashlib.sha256(b"a").hexdigest()
    assert "JSON" in error_of(post(server, content_type, data=body[:-1].encode(encoding)), 400)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": b"\xff\xd8"}, "give its Content-Type"),
        ({"data": b"\xff\xd8", "content_type": "application/json"}, "not valid JSON"),
        ({"data": b"\xff\xd8", "content_type": "image/jpeg", "model": "scores"}, "takes no file"),
        ({"files": {"a": b"1", "b": b"2"}}, "it holds 2"),
        ({"files": {"a": (None, "1")}}, "it holds 0"),
        ({"data": b"--x\r\n", "content_type": "multipart/form-data"}, "names no boundary"),
        ({"data": b"--x\r\n\r\na", "content_type": "multipart/form-data; boundary=x"}, "its last"),
        ({"data": b"nonsense", "content_type": "multipart/form-data; boundary=x"}, "not valid"),
    ],
)
def test_what_cannot_be_a_file_says_why(server, options, words):
    assert words in error_of(post(server, **options), 400)
