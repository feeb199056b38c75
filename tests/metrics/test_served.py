"""A real server's metrics, statistics and spans, with a local OTLP collector."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import wait_until

otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")

TENSORS = takes("IN", "INT32", [1]), gives("OUT", "INT32", [1])
CALLER = "00f067aa0ba902b7"
TELLS_ITS_SPAN = """
def execute(requests):
    for request in requests:
        if request.inputs["IN"].item() < 0:
            raise ValueError("negative")
        context = {"span": request.trace_parent, "state": request.trace_state}
        request.respond({"OUT": request.inputs["IN"]}, context)
"""
ANSWERS_LATER = """
import threading

def execute(requests):
    for request in requests:
        request.send({"OUT": request.inputs["IN"]})
        threading.Timer(0.1, request.respond).start()
"""


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in otlp.ExportTraceServiceRequest.FromString(body).resource_spans:
                server.resource = attributes(batch.resource)
                server.spans += [span for scope in batch.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(collector, launch_for_module, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_model(
        models, "echo", 'backend: "scripted"', *TENSORS, files={"script.py": TELLS_ITS_SPAN}
    )
    write_model(models, "counted", 'backend: "scripted" response_cache { enable: true }', *TENSORS)
    decoupled = 'backend: "scripted" model_transaction_policy { decoupled: true }'
    write_model(models, "stream", decoupled, *TENSORS, files={"script.py": ANSWERS_LATER})
    steps = """ensemble_scheduling { step { model_name: "echo" model_version: -1
        input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "OUT" } } }"""
    write_model(models, "chain", 'platform: "ensemble"', *TENSORS, steps)
    settings = [
        "mode=opentelemetry",
        "level=TIMESTAMPS",
        "rate=0",
        f"opentelemetry,url=http://127.0.0.1:{collector.server_port}/v1/traces",
        "opentelemetry,resource=team=blue",
        "opentelemetry,bsp_schedule_delay=20",
    ]
    flags = [f"--trace-config={setting}" for setting in settings]
    return launch_for_module(models, "--cache-config=local,size=100000", *flags)


def attributes(message):
    return {
        each.key: each.value.string_value or each.value.int_value for each in message.attributes
    }


def traceparent(trace, flags="01"):
    return {"traceparent": f"00-{trace:032x}-{CALLER}-{flags}"}


def infer(server, model, value=1, headers=None):
    body = {
        "id": "r",
        "inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [value]}],
    }
    return server.request("POST", f"/v2/models/{model}/infer", json=body, headers=headers)


def spans_of(collector, trace, root):
    def arrived():
        found = [span for span in collector.spans if int.from_bytes(span.trace_id) == trace]
        return any(span.name == root for span in found) and found

    return wait_until(arrived, "the spans")


def test_ensembles_spans_hang_from_the_callers(server, collector):
    assert infer(server, "chain", headers=traceparent(1)).ok
    spans = spans_of(collector, 1, "chain")
    names = {span.span_id.hex(): span.name for span in spans} | {CALLER: "caller"}
    edges = {(names[span.parent_span_id.hex()], span.name) for span in spans}
    assert edges - {("chain", "compute")} == {
        ("caller", "InferRequest"),
        ("InferRequest", "chain"),
        ("chain", "echo"),
        ("echo", "compute"),
    }
    request = next(span for span in spans if span.name == "InferRequest")
    assert attributes(request)["triton.request_id"] == "r"
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    assert collector.resource["service.name"] == "triton-inference-server"
    assert collector.resource["team"] == "blue"


def test_model_is_given_its_span_over_grpc(server, collector):
    tensor = grpcclient.InferInput("IN", [1], "INT32").set_data_from_numpy(np.ones(1, np.int32))
    with grpcclient.InferenceServerClient(server.grpc) as client:
        response = client.infer("echo", [tensor], headers=traceparent(2)).get_response()
    span = next(span for span in spans_of(collector, 2, "echo") if span.name == "echo")
    assert response.parameters["span"].string_param == f"00-{2:032x}-{span.span_id.hex()}-01"


def test_failure_marks_the_span(server, collector):
    assert not infer(server, "echo", -1, traceparent(3)).ok
    assert all("negative" in span.status.message for span in spans_of(collector, 3, "echo"))


def test_at_rate_zero_only_sampled_callers_are_traced(server):
    assert infer(server, "echo").json()["parameters"]["span"] == ""


@pytest.mark.parametrize("model", ["echo", "chain"])
def test_a_model_gets_its_callers_context_sampled_or_not(server, collector, model):
    trace = 40 + len(model)
    unsampled = traceparent(trace, flags="00") | {"tracestate": "a=1,b=2"}
    given = infer(server, model, headers=unsampled).json()["parameters"]
    assert given == {"span": unsampled["traceparent"], "state": "a=1,b=2"}
    given = infer(server, model, headers=unsampled | traceparent(trace)).json()["parameters"]
    spans = spans_of(collector, trace, model)
    assert {span.trace_state for span in spans} == {given["state"]} == {"a=1,b=2"}
    assert [span.name for span in spans].count("InferRequest") == 1


def test_each_request_counts_once_by_outcome(server):
    assert [infer(server, "counted", value).ok for value in (1, 1, "text")] == [True, True, False]
    for name, expected in {
        "nv_inference_request_success": 2,
        "nv_inference_request_failure": 1,
        "nv_inference_exec_count": 1,
        "nv_cache_num_hits_per_model": 1,
        "nv_inference_pending_request_count": 0,
        "tritoncore_unfinished_requests": 0,
    }.items():
        assert server.metric(name, model="counted") == expected, name
    assert server.metric("tritoncore_instance_idle_seconds_total", model="counted") > 0
    assert server.metric("nv_model_load_duration_secs", model="counted") > 0
    assert server.metric("nv_cpu_memory_total_bytes") > 0
    with grpcclient.InferenceServerClient(server.grpc) as client:
        (stats,) = client.get_inference_statistics("counted").model_stats
    assert (stats.inference_stats.success.count, stats.inference_stats.fail.count) == (2, 1)


def test_streams_duration_runs_to_its_last_response(server):
    assert server.request("POST", "/v2/models/stream/generate_stream", json={"IN": 1}).ok
    duration = server.metric("nv_inference_request_duration_us", model="stream")
    first = server.metric("nv_inference_first_response_histogram_ms_sum", model="stream")
    assert 0 < first * 1000 < duration >= 100_000


def test_every_kind_of_models_stages_fit_inside_its_requests(server):
    assert infer(server, "chain").ok
    assert server.request("POST", "/v2/models/stream/generate_stream", json={"IN": 1}).ok
    for model in server.request("GET", "/v2/models/stats").json()["model_stats"]:
        times = {stage: each["ns"] for stage, each in model["inference_stats"].items()}
        stages = [ns for stage, ns in times.items() if stage.startswith(("queue", "compute"))]
        assert min(stages) >= 0, model
        assert sum(stages) <= times["success"], model
