"""The models that these tests serve, and ways to talk to them."""

import http.client
import json
import socket

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT
from tritoncore.tensors import DTYPES

JSON_LENGTH = "Inference-Header-Content-Length"
SCRIPTED = 'backend: "scripted"'

REPORT = """
import json, numpy as np
def execute(requests):
    for request in requests:
        report = json.dumps(request.parameters).encode()
        request.respond({"OUT": np.array([report], object)})
"""
ZEROS = """
import numpy as np
def execute(requests):
    for request in requests:
        request.respond({"OUT": np.zeros(request.inputs["IN"][0], np.uint8)})
"""
# Holds each request until it is cancelled, or the file "open" appears beside the script.
GATED = """
import time
folder = instance.model.directory
def execute(requests):
    for request in requests:
        (folder / "started").touch()
        while not (folder / "open").exists() and not request.cancelled:
            time.sleep(0.005)
        if request.cancelled:
            (folder / "cancelled").touch()
        request.respond({"OUT": request.inputs["IN"]})
"""
# Sends COUNT responses of SIZE letters, and notes how far it got. SIZE 0 fails after the first.
TALKER = """
import numpy as np
from tritoncore.backend import Code, ServingError
folder = instance.model.directory
def execute(requests):
    for request in requests:
        count, size = int(request.inputs["COUNT"][0]), int(request.inputs["SIZE"][0])
        if count < 0:
            raise ServingError("too few", Code.INVALID_ARGUMENT)
        for number in range(count):
            if request.cancelled:
                (folder / "cancelled").touch()
                break
            if number and not size:
                raise ServingError('no "size"\\n\\ndata: forged')
            request.send({"N": np.array([number], "i4"), "TEXT": np.array([b"a" * size], object)})
            with (folder / "sent").open("ab") as sent:
                sent.write(b".")
        request.respond()
"""


def write_repository(folder):
    tensors = [takes(f"IN_{name}", name, [-1], "optional: true") for name in DTYPES]
    tensors += [gives(f"OUT_{name}", name, [-1]) for name in DTYPES]
    write_model(folder, "mirror", SCRIPTED, *tensors)
    scores = write_model(
        folder,
        "scores",
        SCRIPTED,
        "max_batch_size: 4",
        takes("IN", "FP32", [-1]),
        gives("OUT", "FP32", [-1], 'label_filename: "labels.txt"'),
    )
    (scores / "labels.txt").write_text("ash\nbirch\ncedar\n")
    write_model(folder, "text", SCRIPTED, takes("IN", "BYTES", [1]), gives("OUT", "BYTES", [1]))
    write_model(folder, "blob", SCRIPTED, takes("IN", "UINT8", [-1]), gives("OUT", "UINT8", [-1]))
    number = takes("IN", "INT32", [1])
    for name, script, output in (("report", REPORT, "BYTES"), ("gated", GATED, "INT32")):
        files = {"script.py": script}
        write_model(folder, name, SCRIPTED, number, gives("OUT", output, [1]), files=files)
    zeros = gives("OUT", "UINT8", [-1])
    write_model(folder, "zeros", SCRIPTED, number, zeros, files={"script.py": ZEROS})
    write_model(
        folder,
        "talker",
        SCRIPTED,
        "model_transaction_policy { decoupled: true }",
        *(takes(name, "INT32", [1]) for name in ("COUNT", "SIZE")),
        gives("N", "INT32", [1]),
        gives("TEXT", "BYTES", [1]),
        files={"script.py": TALKER},
    )
    return folder


def json_input(name, datatype, data, shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


ONE = {"inputs": [json_input("IN", "INT32", [1])]}


def infer(server, model, document, **options):
    return server.request("POST", f"/v2/models/{model}/infer", data=json.dumps(document), **options)


def error_of(response, status):
    assert response.status_code == status, response.text[:500]
    return response.json()["error"]


def post_bytes(path, body, *headers):
    """A whole request, as it goes over the wire."""
    lines = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def raw_request(body, *headers):
    return post_bytes("/v2/models/blob/infer", body, f"{JSON_LENGTH}: 0", *headers)


class Wire:
    """A connection whose every byte the test chooses."""

    def __init__(self, server, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", server.ports["http"]), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def head(self):
        status = int(self.file.readline().split()[1])
        return status, http.client.parse_headers(self.file)

    def response(self):
        """The status, and the body less any JSON that comes before binary data."""
        status, headers = self.head()
        body = self.file.read(int(headers["Content-Length"]))
        return status, body[int(headers.get(JSON_LENGTH, 0)) :]
