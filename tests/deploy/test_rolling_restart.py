"""Two replicas under load, behind a real HAProxy and scraped by a real Prometheus."""

import json
import math
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import requests
import tritonclient.grpc as grpcclient
import yaml

from tests.support.process import ServerProcess, free_ports
from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
SLOW_ECHO = """
import time

def execute(requests):
    time.sleep(0.02)
    for request in requests:
        request.respond({"OUT": request.inputs["IN"]})
"""
LONG = """
import time

def execute(requests):
    (instance.model.directory / "started").touch()
    time.sleep(requests[0].inputs["IN"].item())
    requests[0].respond({"OUT": requests[0].inputs["IN"]})
"""
THREE_WORDS = """
import time

def execute(requests):
    for request in requests:
        for _ in range(3):
            time.sleep(0.02)
            request.send({"OUT": request.inputs["IN"]})
        request.respond()
"""
# Like a Kubernetes Service, it picks a replica for each connection and reads nothing of it.
TCP_BALANCER = """
defaults
    mode tcp
    retries 0
    timeout connect 5s
    timeout check 5s
    timeout client 5m
    timeout server 5m

listen http
    bind "${LISTEN_HTTP}"
    option httpchk GET /v2/health/ready
    default-server check inter 500ms fall 1 rise 2
    server a "${A_HTTP}"
    server b "${B_HTTP}"

listen grpc
    bind "${LISTEN_GRPC}"
    server a "${A_GRPC}" track http/a
    server b "${B_GRPC}" track http/b
"""


class Replica:
    """A server that comes back on the same ports."""

    def __init__(self, repository, tmp_path_factory):
        self._repository, self._folders = repository, tmp_path_factory
        self.ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
        self._running = ExitStack()

    def start(self, *flags):
        flags = [*flags]
        flags += [f"--{name}-port={port}" for name, port in self.ports.items()]
        flags += ["--exit-delay-secs=3", "--cache-config=local,size=1000000"]
        server = ServerProcess(self._repository, *flags, log_folder=self._folders.mktemp("log"))
        server.http, server.metrics = self.address("http"), self.address("metrics")
        self.server = self._running.enter_context(server)

    def stop(self):
        self._running.close()

    def address(self, name):
        return f"127.0.0.1:{self.ports[name]}"

    def successes(self, model):
        return self.server.metric("nv_inference_request_success", model=model)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name, script, setting in [
        ("by_http", SLOW_ECHO, "dynamic_batching {} response_cache { enable: true }"),
        ("by_grpc", SLOW_ECHO, "dynamic_batching {}"),
        ("long", LONG, ""),
        ("streamed", THREE_WORDS, "model_transaction_policy { decoupled: true }"),
    ]:
        tensors = takes("IN", "INT32", [1]), gives("OUT", "INT32", [1])
        config = 'backend: "scripted" max_batch_size: 8', *tensors, setting
        write_model(repository, name, *config, files={"script.py": script})
    with ExitStack() as stack:
        both = {name: Replica(repository, tmp_path_factory) for name in "AB"}
        for replica in both.values():
            stack.callback(replica.stop)
            replica.start()
        yield both


def start_haproxy(daemon, replicas, config):
    addresses = {
        f"LISTEN_{name}": f"127.0.0.1:{port}"
        for name, port in zip(("HTTP", "GRPC"), free_ports(2), strict=True)
    }
    for name, replica in replicas.items():
        addresses |= {f"{name}_{kind.upper()}": replica.address(kind) for kind in ("http", "grpc")}
    daemon("haproxy", "-db", "-n", "200", "-f", config, env=os.environ | addresses)
    wait_until(lambda: answers(f"http://{addresses['LISTEN_HTTP']}/v2/health/ready"), "HAProxy")
    return addresses["LISTEN_HTTP"], addresses["LISTEN_GRPC"]


@pytest.fixture(scope="module")
def proxy(daemon, replicas):
    return start_haproxy(daemon, replicas, DEPLOY / "haproxy.cfg")


@pytest.fixture(scope="module")
def query(daemon, replicas, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("prometheus"), free_ports(1)
    targets = [
        {"targets": [replica.address("metrics")], "labels": {"namespace": "serving", "pod": name}}
        for name, replica in replicas.items()
    ]
    job = {"job_name": "tritoncore", "scrape_interval": "1s", "static_configs": targets}
    (folder / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    daemon(
        "prometheus",
        f"--config.file={folder / 'config.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    wait_until(lambda: answers(f"http://127.0.0.1:{port}/-/ready"), "Prometheus")

    def values(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query"
        answer = requests.get(url, {"query": expression}, timeout=TIMEOUT).json()
        assert answer["status"] == "success", (expression, answer)
        found = [float(series["value"][1]) for series in answer["data"]["result"]]
        return [value for value in found if not math.isnan(value)]

    return values


def answers(url):
    with suppress(requests.ConnectionError):
        return requests.get(url, timeout=TIMEOUT).ok


def call_http(address, numbers):
    with requests.Session() as session:
        for number in numbers:
            # Each value comes twice, for the cache.
            tensor = {"name": "IN", "datatype": "INT32", "shape": [1, 1], "data": [number // 2]}
            url = f"http://{address}/v2/models/by_http/infer"
            response = session.post(url, json={"inputs": [tensor]}, timeout=TIMEOUT)
            assert response.ok, response.text
            assert response.json()["outputs"][0]["data"] == tensor["data"]


def call_grpc(address, numbers):
    with grpcclient.InferenceServerClient(address) as client:
        for number in numbers:
            tensor = grpcclient.InferInput("IN", [1, 1], "INT32")
            tensor.set_data_from_numpy(np.array([[number]], np.int32))
            result = client.infer("by_grpc", [tensor], client_timeout=TIMEOUT)
            assert result.as_numpy("OUT").item() == number


def call_stream(address, numbers):
    with requests.Session() as session:
        for number in numbers:
            url = f"http://{address}/v2/models/streamed/generate_stream"
            response = session.post(url, json={"IN": number}, timeout=TIMEOUT)
            events = [json.loads(line[5:]) for line in response.text.split("\n") if line]
            assert [np.ravel(event["OUT"]).item() for event in events] == [number] * 3


@contextmanager
def load(proxy):
    """Clients that never retry, on connections that they keep. Raises the first failure."""
    http, grpc = proxy
    done, sent = threading.Event(), Counter()

    def numbers(client):
        for number in count(client * 10**7):
            if done.is_set():
                return
            sent[client] += 1
            yield number

    callers = [(call_http, http), (call_grpc, grpc), (call_stream, http)] * 3
    with ThreadPoolExecutor(len(callers)) as pool:
        running = [
            pool.submit(call, address, numbers(client))
            for client, (call, address) in enumerate(callers)
        ]
        try:
            yield
        finally:
            done.set()
            for client in running:
                client.result()
    print(f"{sent.total()} requests, none lost")


def wait_for_traffic(replica):
    for model in ("by_http", "by_grpc", "streamed"):
        wait_until(lambda model=model: replica.successes(model) >= 10, f"requests for {model}")


def test_rolling_restart_loses_no_request(replicas, proxy):
    with load(proxy):
        for replica in replicas.values():
            wait_for_traffic(replica)
            old = replica.server.process
            replica.stop()
            assert old.returncode == 0
            replica.start()
            wait_for_traffic(replica)


@pytest.mark.parametrize("transport", ["direct", "uvicorn"])
def test_rolling_restart_behind_a_tcp_balancer(daemon, replicas, tmp_path, transport):
    flag = f"--http-transport={transport}"
    first, second = replicas.values()
    second.stop()
    first.stop()
    first.start(flag)
    (tmp_path / "haproxy.cfg").write_text(TCP_BALANCER)
    addresses = start_haproxy(daemon, replicas, tmp_path / "haproxy.cfg")
    time.sleep(1)  # For its checks to find that the second is not there.
    with load(addresses):
        for old, new in ((first, second), (second, first)):
            wait_for_traffic(old)
            new.start(flag)
            # A long request keeps the old one open while it refuses all others.
            long = {"name": "IN", "datatype": "INT32", "shape": [1, 1], "data": [6]}
            with ThreadPoolExecutor(1) as pool:
                route = "/v2/models/long/infer"
                held = pool.submit(old.server.request, "POST", route, json={"inputs": [long]})
                wait_until((Path(old.server.repository) / "long/1/started").exists)
                old.stop()
            (Path(old.server.repository) / "long/1/started").unlink()
            assert (held.result().status_code, old.server.process.returncode) == (200, 0)
            wait_for_traffic(new)
    second.start()


def test_every_dashboard_query_that_needs_no_gpu_returns_data(proxy, query):
    dashboard = (DEPLOY / "grafana-dashboard.json").read_text()
    for variable, value in {"$job": "tritoncore", "$model": ".*", "$__rate_interval": "1m"}.items():
        dashboard = dashboard.replace(variable, value)
    panels = json.loads(dashboard)["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(expressions) > 20
    with load(proxy):
        wait_until(lambda: sum(query("count_over_time(up[1m])")) >= 8, "a few scrapes")
        assert query("min_over_time(up[1m])") == [1, 1]
        assert [each for each in expressions if not query(each) and "nv_gpu_" not in each] == []


def test_autoscaling_query_sees_each_replicas_load(proxy, query):
    (rule,) = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    expression = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    expression = expression.replace("<<.LabelMatchers>>", 'namespace="serving",pod=~"A|B"')
    with load(proxy):
        wait_until(lambda: [value > 0 for value in query(expression)] == [True, True], "the load")
    assert query(rule["seriesQuery"])
