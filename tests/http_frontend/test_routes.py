"""Inference, generation, shared memory and control, as clients use them."""

import base64
import gzip
import json
import os
import random
import uuid
from email.utils import parsedate_to_datetime
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.http_frontend.models import (
    JSON_LENGTH,
    ONE,
    Wire,
    error_of,
    infer,
    json_input,
    post_bytes,
)
from tests.support.waiting import wait_until
from tritoncore.tensors import DTYPES

FLAGS = [
    "--model-control-mode=explicit",
    "--load-model=*",
    "--load-on-demand",
    "--allow-client-shm",
    "--http-header-forward-pattern=^x-",
]
REGIONS = "/v2/systemsharedmemory"


@pytest.fixture(scope="module", params=["direct", "uvicorn"])
def transport(request):
    return request.param


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.http) as opened:
        yield opened


def post(server, path, document=None):
    return server.request("POST", path, json=document)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BF16"}))
def test_tritonclient_round_trip(client, datatype, binary):
    values = ["żółw", "", '"\n'] if datatype == "BYTES" else [1, 0, 100]
    array = np.array(values, DTYPES[datatype])
    tensor = triton.InferInput(f"IN_{datatype}", [3], datatype).set_data_from_numpy(array, binary)
    wanted = triton.InferRequestedOutput(f"OUT_{datatype}", binary)
    result = client.infer("mirror", [tensor], outputs=[wanted], request_id="é")
    back = result.as_numpy(f"OUT_{datatype}").tolist()
    assert [v.decode() if isinstance(v, bytes) else v for v in back] == array.tolist()
    assert result.get_response()["id"] == "é"


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("size", [4, 150_000, 1_500_000])
def test_binary_tensors_of_every_size(client, size, compression):
    array = np.arange(size, dtype=np.float32).reshape(1, -1) % 7
    tensor = triton.InferInput("IN", [1, size], "FP32").set_data_from_numpy(array)
    result = client.infer(
        "scores",
        [tensor],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert np.array_equal(result.as_numpy("OUT"), array)


def test_many_strings(client):
    array = np.array([b"%d" % n for n in range(60_000)], object)
    tensor = triton.InferInput("IN_BYTES", [60_000], "BYTES").set_data_from_numpy(array)
    result = client.infer("mirror", [tensor], outputs=[triton.InferRequestedOutput("OUT_BYTES")])
    assert np.array_equal(result.as_numpy("OUT_BYTES"), array)


def test_large_json_goes_through_a_child_that_may_die(server):
    values = [*range(100_000), float("inf")]
    document = {"inputs": [json_input("IN", "FP32", values, [1, len(values)])]}
    assert infer(server, "scores", document).json()["outputs"][0]["data"] == values
    (child,) = psutil.Process(server.process.pid).children()
    child.kill()
    wait_until(lambda: not child.is_running())
    values[-1] = "x"
    assert "element 100000 of input 'IN'" in error_of(infer(server, "scores", document), 400)


def test_classification_by_a_model_that_is_loaded_on_demand(server, client):
    client.unload_model("scores")
    document = {
        "inputs": [json_input("IN", "FP32", [1, 3, 2, 4], [1, 4])],
        "outputs": [{"name": "OUT", "parameters": {"classification": 2}}],
    }
    (output,) = infer(server, "scores", document).json()["outputs"]
    assert (output["shape"], output["data"]) == ([1, 2], ["4.000000:3", "3.000000:1:birch"])


def test_raw_request_for_a_string(server):
    path = "/v2/models/text/infer"
    response = server.request("POST", path, data=b"\xff\0", headers={JSON_LENGTH: "0"})
    assert response.content[int(response.headers[JSON_LENGTH]) :] == b"\2\0\0\0\xff\0"


def test_bytes_that_are_not_text_are_refused_as_json(client):
    tensor = triton.InferInput("IN", [1], "BYTES").set_data_from_numpy(np.array([b"\xff"], object))
    with pytest.raises(InferenceServerException, match=r"'OUT' .* 'binary_data'"):
        client.infer("text", [tensor], outputs=[triton.InferRequestedOutput("OUT", False)])


def test_forwarded_header_beats_the_clients_parameter(server, transport):
    document = ONE | {"parameters": {"x-tenant": "mine", "own": 1}}
    response = infer(server, "report", document, headers={"X-Tenant": "42", "Other": "no"})
    seen = json.loads(response.json()["outputs"][0]["data"][0])
    # An ASGI server keeps only the lower-case name.
    spelt = {"X-Tenant": "42"} if transport == "direct" else {}
    assert seen == {"x-tenant": "42", "own": 1} | spelt


def test_repeated_header_lines_are_joined(server):
    with Wire(server) as wire:
        body = json.dumps(ONE).encode()
        wire.send(post_bytes("/v2/models/report/infer", body, "x-a: 1 ", "x-a: 2"))
        (output,) = json.loads(wire.response()[1])["outputs"]
    assert json.loads(output["data"][0]) == {"x-a": "1, 2"}


@pytest.mark.parametrize(
    ("offer", "compressible", "coding"),
    [("gzip", False, "gzip"), ("gzip, deflate", False, None), ("gzip, deflate", True, "gzip")],
)
def test_a_polite_offer_of_gzip_is_taken_only_where_it_helps(server, offer, compressible, coding):
    body = bytes(1 << 20) if compressible else random.Random(0).randbytes(1 << 20)
    headers = {JSON_LENGTH: "0", "Accept-Encoding": offer}
    response = server.request("POST", "/v2/models/blob/infer", data=body, headers=headers)
    assert (response.headers.get("Content-Encoding"), response.content[-len(body) :]) == (
        coding,
        body,
    )
    assert parsedate_to_datetime(response.headers["Date"]).tzname() == "UTC"


def test_x_gzip_is_gzip(server):
    body, headers = gzip.compress(b"abc"), {JSON_LENGTH: "0", "Content-Encoding": "x-gzip"}
    response = server.request("POST", "/v2/models/blob/infer", data=body, headers=headers)
    assert response.content.endswith(b"abc")


@pytest.mark.parametrize("body", [b"null", b"{}\0", b'{"ready": null}', "{}".encode("utf-16")])
def test_index_takes_an_empty_request_in_any_form(server, body):
    assert server.request("POST", "/v2/repository/index", data=body).ok


def test_generate_keeps_no_field_from_the_model(server):
    fields = {"timeout": 30, "priority": "high", "triton_a": 1, "binary_data_output": 3, "id": "7"}
    structured = {"stop": [13, "é"], "format": {"type": "json"}}
    document = {"IN": 1, "unset": None, "parameters": structured} | fields
    seen = json.loads(post(server, "/v2/models/report/generate", document).json()["OUT"])
    assert {name: json.loads(seen.pop(name)) for name in structured} == structured
    assert seen == fields


def test_an_error_as_the_first_response_is_an_event_with_its_own_status(server):
    response = post(server, "/v2/models/talker/generate_stream", {"COUNT": -1, "SIZE": 1})
    assert (response.status_code, response.text) == (400, 'data: {"error":"too few"}\n\n')
    refused = post(server, "/v2/models/talker/generate_stream", {"COUNT": 1})
    assert "SIZE" in error_of(refused, 400)


def test_each_refusal_counts_once(server):
    def failures():
        return server.metric("nv_inference_request_failure", model="report")

    before = failures()
    error_of(infer(server, "report", {"inputs": 3}), 400)
    error_of(infer(server, "report", {"inputs": []}), 400)
    error_of(infer(server, "report", ONE, headers={"Content-Encoding": "br"}), 415)
    error_of(infer(server, "report", ONE, headers={JSON_LENGTH: "-1"}), 400)
    error_of(post(server, "/v2/models/report/generate", {"IN": "x"}), 400)
    assert failures() == before + 5


def test_unknown_paths_methods_and_models(server):
    assert "Not Found" in error_of(server.request("GET", "/v2/nothing"), 404)
    wrong = server.request("GET", "/v2/models/text/infer")
    assert (wrong.status_code, wrong.headers["Allow"]) == (405, "POST")
    assert '"é\n' in error_of(server.request("GET", "/v2/models/%22%C3%A9%0A/config"), 404)
    assert server.request("HEAD", "/v2/health/live").status_code == 200


def test_generate(server, client):
    client.unload_model("text")
    answer = post(server, "/v2/models/text/versions/1/generate", {"IN": "é", "id": "7"}).json()
    assert answer == {"id": "7", "model_name": "text", "model_version": "1", "OUT": "é"}
    assert post(server, "/v2/models/scores/generate", {"IN": [1, 2]}).json()["OUT"] == [1, 2]


def test_generate_takes_one_response_from_a_decoupled_model(server):
    path = "/v2/models/talker/generate"
    assert post(server, path, {"COUNT": 1, "SIZE": 2}).json()["TEXT"] == "aa"
    for count in (0, 500):
        assert "generate_stream" in error_of(post(server, path, {"COUNT": count, "SIZE": 1}), 400)


def events(server, count, size):
    response = post(server, "/v2/models/talker/generate_stream", {"COUNT": count, "SIZE": size})
    assert response.headers["Content-Type"].startswith("text/event-stream")
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]


def test_stream_is_complete_and_in_order(server):
    assert [event["N"] for event in events(server, 300, 1)] == list(range(300))
    assert [len(event["TEXT"]) for event in events(server, 2, 3 << 20)] == [3 << 20] * 2
    assert events(server, 0, 1) == []


def test_late_error_is_one_event(server):
    first, last = events(server, 2, 0)
    assert (first["N"], last["error"].endswith('no "size"\n\ndata: forged')) == (0, True)


def test_metadata_config_and_statistics(client):
    assert client.get_server_metadata()["name"] == "triton"
    assert client.get_model_metadata("scores")["versions"] == ["1"]
    assert client.get_model_config("scores", "1")["input"][0]["dims"] == [-1]
    assert [s["name"] for s in client.get_inference_statistics("text")["model_stats"]] == ["text"]
    assert len(client.get_inference_statistics()["model_stats"]) > 1


def test_log_and_trace_settings(client):
    assert client.update_log_settings({"log_warning": False})["log_warning"] is False
    assert client.update_log_settings({"log_warning": True}) == client.get_log_settings()
    assert client.update_trace_settings("text", {"trace_rate": "7"})["trace_rate"] == "7"
    assert client.get_trace_settings()["trace_rate"] != "7"


def test_upload_and_unload(server, client):
    config = json.dumps(client.get_model_config("report") | {"name": "sent"})
    script = (server.repository / "report/1/script.py").read_bytes()
    client.load_model("sent", config=config, files={"file:1/script.py": script + b"#" * 400_000})
    assert infer(server, "sent", ONE).json()["outputs"][0]["data"] == ["{}"]
    client.unload_model("sent")
    assert not client.is_model_ready("sent")
    ready = post(server, "/v2/repository/index", {"ready": True}).json()
    assert {"sent", "text"} & {model["name"] for model in ready} == {"text"}


@pytest.mark.parametrize("parameters", [{"file:1/a": "?"}, {"config": {}}, {"confg": "{}"}])
def test_bad_load_parameter_is_named(server, parameters):
    response = post(server, "/v2/repository/models/text/load", {"parameters": parameters})
    assert next(iter(parameters)) in error_of(response, 400)


def test_metrics_port_serves_nothing_else(server):
    assert requests.get(f"http://{server.metrics}/v2/health/live").status_code == 404
    page = requests.get(f"http://{server.metrics}/metrics")
    assert (page.headers["Content-Encoding"], "nv_inference_count" in page.text) == ("gzip", True)


@pytest.fixture
def segment(server):
    if not Path("/dev/shm").is_dir():
        pytest.skip("needs /dev/shm")
    path = Path(f"/dev/shm/tritoncore-test-{uuid.uuid4().hex}")
    path.write_bytes(b"skip" + b"abcd" + bytes(12 << 20))
    document = {"key": f"/{path.name}", "offset": 4, "byte_size": 12 << 20}
    assert post(server, f"{REGIONS}/region/io/register", document).ok
    yield path
    path.unlink()
    post(server, f"{REGIONS}/unregister")


def through_region(server, size, output_offset, output_size):
    def at(offset, byte_size):
        names = ("shared_memory_region", "shared_memory_offset", "shared_memory_byte_size")
        return {"parameters": dict(zip(names, ("io", offset, byte_size), strict=True))}

    document = {
        "inputs": [{"name": "IN", "datatype": "UINT8", "shape": [size]} | at(0, size)],
        "outputs": [{"name": "OUT"} | at(output_offset, output_size)],
    }
    return infer(server, "blob", document)


@pytest.mark.parametrize("size", [4, 5 << 20])
def test_shared_memory_in_and_out(server, segment, size):
    (output,) = through_region(server, size, size + 1, size + 9).json()["outputs"]
    assert output["parameters"] == {"shared_memory_region": "io", "shared_memory_byte_size": size}
    assert segment.read_bytes()[4 + size :][:6] == b"\0abcd\0"


def test_spans_are_checked(server, segment):
    assert "'OUT' takes 4 bytes" in error_of(through_region(server, 4, 8, 3), 400)
    assert "ends at byte" in error_of(through_region(server, 4, 12 << 20, 4), 400)
    assert "0 or more" in error_of(through_region(server, 4, -4, 4), 400)


def test_region_that_shrinks_fails_only_its_request(server, segment):
    os.truncate(segment, 0)
    assert "region 'io'" in error_of(through_region(server, 4, 8, 4), 400)


def test_unregistering_closes_the_object(server, segment):
    def is_open():
        return str(segment) in [
            file.path for file in psutil.Process(server.process.pid).open_files()
        ]

    assert through_region(server, 4, 8, 4).ok
    assert is_open()
    post(server, f"{REGIONS}/region/io/unregister")
    wait_until(lambda: not is_open(), timeout=5)
    error_of(server.request("GET", f"{REGIONS}/region/io/status"), 404)


@pytest.mark.parametrize("key", ["/../x", "/a/b", "", "/a\0", "/tritoncore-test-absent"])
def test_bad_key(server, key):
    response = post(server, f"{REGIONS}/region/r/register", {"key": key, "byte_size": 1})
    assert "region 'r'" in error_of(response, 400)


def test_cuda_regions_can_be_listed_and_cleared_without_a_gpu(server, client):
    client.unregister_cuda_shared_memory()
    assert client.get_cuda_shared_memory_status() == []
    document = {"raw_handle": {"b64": base64.b64encode(b"x").decode()}, "device_id": 0}
    response = post(server, "/v2/cudasharedmemory/region/r/register", document | {"byte_size": 1})
    assert "region 'r'" in error_of(response, 400)
