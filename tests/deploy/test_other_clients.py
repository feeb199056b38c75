"""The gRPC port, to two HTTP/2 stacks that share no code with grpcio's or the tests' own."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.grpc_frontend.served import SERVICE, Client, request, write_models
from tests.grpc_frontend.toy import prefixed
from tests.support.process import ServerProcess

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ["@grpc/grpc-js@1", "@grpc/proto-loader@0.8"]


@pytest.fixture(scope="module", params=["direct", "aio"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flag = f"--grpc-transport={request.param}"
    with ServerProcess(write_models(folder / "models"), flag, log_folder=folder) as running:
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def node_modules(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    install = ["install", "--ignore-scripts", "--no-audit", "--no-fund", f"--prefix={folder}"]
    subprocess.check_call([program("npm"), *install, *PACKAGES])
    return folder / "node_modules"


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--window-bits=7", "--connection-window-bits=16"],
        ["--padding=200"],
        ["--header-table-size=0", "--encoder-header-table-size=0"],
        ["--no-content-length", "--header=authorization: Bearer " + "aB3" * 1500],
    ],
    ids=["plain", "small windows", "padding", "no tables", "long token"],
)
@pytest.mark.parametrize("count", [2, 50_000])
def test_nghttp(program, server, tmp_path, flags, count):
    if "--padding=200" in flags and "--grpc-transport=aio" in server.process.args:
        pytest.skip("grpcio takes no padded frames")
    values = np.arange(count, dtype=np.int32)
    body = tmp_path / "body"
    body.write_bytes(prefixed(request("echo", "id", {"IN": values}).SerializeToString()))
    headers = ["--header=content-type: application/grpc", "--header=te: trailers"]
    url = f"http://{server.grpc}{SERVICE}ModelInfer"
    command = [program("nghttp"), "--timeout=30", f"--data={body}", *headers, *flags, url]

    answer = subprocess.check_output(command)
    assert answer == prefixed(answer[5:])
    response = service_pb2.ModelInferResponse.FromString(answer[5:])
    assert (response.id, response.raw_output_contents) == ("id", [values.tobytes()])

    trace = subprocess.check_output([*command, "--multiply=20", "--verbose", "--null-out"])
    assert trace.count(b"grpc-status: 0") == 20


def test_grpc_js(program, server, node_modules):
    script = Path(__file__).with_name("client.js")
    proto = ROOT / "frontends/tritoncore_frontends/kserve/grpc/inference.proto"
    output = subprocess.check_output(
        [program("node"), script, server.grpc, proto, ROOT / "core"],
        env=os.environ | {"NODE_PATH": str(node_modules)},
        timeout=120,
    )
    assert json.loads(output) == {
        "many": [*range(500)],
        "large": True,
        "zipped": [7, 7],
        "error": ["INVALID_ARGUMENT", "é 100%"],
        "late": "DEADLINE_EXCEEDED",
        "streamed": [*range(300)],
    }
    with Client(server) as client:
        client.wait_for("puppet", "late.cancelled")
