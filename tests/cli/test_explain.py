"""`tritoncore explain`, against a server whose models are each slow in a way of their own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scheduling.rig import TENSORS, instances, step
from tests.support.process import ServerProcess, free_ports
from tests.support.repository import parameter, write_model
from tritoncore.cli import main
from tritoncore.cli.explain import _since
from tritoncore.metrics import findings

SLEEPS = """
import time

def execute(requests):
    time.sleep(0.02)
    for request in requests:
        request.respond({"OUT": request.inputs["IN"]})
"""
BATCHING = "max_batch_size: 8 dynamic_batching {}"
NEEDS = 'rate_limiter { resources { name: "r" count: 1 } }'
MODELS = {
    "unbatched": ["max_batch_size: 8"],
    "varied": [BATCHING],
    "padded": [
        BATCHING,
        parameter("tritoncore.pad", "IN=0"),
        parameter("tritoncore.cut_back", "OUT"),
    ],
    "small": ["max_batch_size: 2 dynamic_batching {}"],
    "delayed": ["max_batch_size: 64 dynamic_batching { max_queue_delay_microseconds: 100000 }"],
    "limited": ["max_batch_size: 1", instances(2, NEEDS)],
    "single": ["max_batch_size: 1"],
    "unused": ["max_batch_size: 1"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, config in MODELS.items():
        write_model(
            folder, name, 'backend: "scripted"', *TENSORS, *config, files={"script.py": SLEEPS}
        )
    steps = step("single", {"IN": "IN"}, {"OUT": "x"}), step("delayed", {"IN": "x"}, {"OUT": "OUT"})
    scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }}"
    write_model(folder, "whole", "max_batch_size: 1", *TENSORS, scheduling)
    flags = "--rate-limit=execution_count", "--http-restricted-api=statistics:key=secret"
    with ServerProcess(folder, *flags, log_folder=tmp_path_factory.mktemp("logs")) as server:
        yield server


def send(server, model, count=24):
    def infer(number):
        length = 50 + number if model in ("varied", "padded") else 1
        tensor = {"name": "IN", "datatype": "INT32", "shape": [1, length], "data": [1] * length}
        assert server.request("POST", f"/v2/models/{model}/infer", json={"inputs": [tensor]}).ok

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(infer, range(count)))


def facts(server, path="/v2/explain"):
    return server.request("GET", path, headers={"key": "secret"}).json()["models"]


def explain(server, capsys, *arguments):
    assert main(["explain", "--url", server.http, "--header=key=secret", *arguments]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "phrases"),
    [
        ("unbatched", ["one at a time", "    dynamic_batching {}"]),
        ("varied", ["had different lengths", '"tritoncore.pad" value { string_value: "IN=0" }']),
        ("padded", ["Padding adds"]),
        ("small", ["they reached max_batch_size", "    max_batch_size: 4"]),
        ("delayed", ["no more requests were waiting", "wait out the queue delay"]),
        ("whole", ["Its slowest step is 'delayed'", "\nsingle, version 1"]),
    ],
)
def test_it_names_the_cause_and_the_cure(server, capsys, model, phrases):
    send(server, model, 4 if model == "whole" else 24)
    text = explain(server, capsys, model, "--watch=0")
    assert [phrase for phrase in [*phrases, "in the queue"] if phrase not in text] == [], text


def test_only_the_time_that_was_watched_is_described(server):
    send(server, "limited", 2)
    before = facts(server)
    send(server, "limited")
    models = {each["name"]: each for each in _since(before, facts(server), 0.4)}
    text = "\n".join(findings.explain(models["limited"], []))
    assert text.startswith("limited, version 1: 60.0 requests a second")
    assert "waited for the rate limiter" in text
    assert "--rate-limit-resource" in text
    assert findings.explain(models["unused"], []) == [
        "unused, version 1: 0 succeeded, 0 failed, 0 pending."
    ]


def test_the_same_facts_are_json_and_metrics(server, capsys):
    send(server, "padded")
    [model] = json.loads(explain(server, capsys, "padded", "--json", "--watch=10ms"))["models"]
    counts = model["counts"]
    assert counts["padding"] == server.metric("tritoncore_padding_total", model="padded") > 0
    limited = sum(count for name, count in counts.items() if name.startswith("limited_by_"))
    assert limited == counts["batches"] == server.metric("tritoncore_batches_total", model="padded")
    assert model["tuning"]["cap"] == server.metric("tritoncore_batch_cap", model="padded")


def test_failures_name_their_cause(server, capsys):
    for arguments, words in [
        (["--url", server.http], "This API is restricted"),
        (["--url", server.http, "--header=key=secret", "no/such"], "answered 404"),
        (["--url", f"127.0.0.1:{free_ports(1)[0]}"], "no tritoncore server answers"),
        (["--url", server.grpc], "give its HTTP port"),
    ]:
        assert main(["explain", *arguments]) == 1
        assert words in capsys.readouterr().err
