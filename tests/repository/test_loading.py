"""Start-up, the index, warm-up and backends."""

import asyncio
from contextlib import contextmanager
from importlib.metadata import EntryPoints
from types import SimpleNamespace

import numpy as np
import pytest

from tests.repository.harness import TENSORS, Adder, adder
from tests.support.repository import parameter, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore import plugins
from tritoncore.backend import Backend, Code, ServingError, hookimpl


def test_start_up_failures_are_all_reported(serve, models):
    adder(models, "first", "nonsense")
    write_model(models, "second", "max_batch_size: {")
    with pytest.raises(ServingError, match=r"(?s)'first'.*nonsense.*'second'.*config.pbtxt:1"):
        serve(model_control_mode="none")


@pytest.mark.parametrize("strict", [True, False])
def test_broken_model_says_why_and_counts_for_strict_readiness(serve, models, strict):
    adder(models, "sound", 1)
    adder(models, "broken", "nonsense")
    server = serve(model_control_mode="none", exit_on_error=False, strict_readiness=strict)
    assert (server.infer("sound"), server.ready) == (1, not strict)
    assert "nonsense" in server.index("broken")[0]["reason"]
    with pytest.raises(ServingError, match="nonsense"):
        server.infer("broken")


def test_unknown_start_up_model_and_missing_repository(serve, tmp_path):
    with pytest.raises(ServingError, match="folder named 'absent'"):
        serve(load_model=["absent"])
    with pytest.raises(ServingError, match=r"cannot read the model repository.*nowhere"):
        serve(model_repository=[str(tmp_path / "nowhere")])


def test_not_ready_until_start_up_loads_end(serve, models):
    adder(models, "quick", 1)
    slow = write_model(models, "slow", 'backend: "gated"', *TENSORS, files={"amount": "2"})
    gated = Adder()
    gate = gated.hold("load slow+2")
    server = serve(
        wait=False, model_control_mode="none", strict_readiness=False, backends={"gated": gated}
    )
    wait_until(lambda: server.is_ready("quick"))
    gated.wait_for("load slow+2")
    assert (server.ready, server.states(slow.name)) == (False, {"1": "LOADING"})
    gate.set()
    server.starting.result(TIMEOUT)
    assert server.ready


def test_loads_run_in_parallel_up_to_the_thread_count(serve, models):
    server = serve(model_load_thread_count=2)
    gates = {}
    for name in "abc":
        adder(models, name, 1)
        gates[name] = server.backend.hold(f"load {name}+1")
    loads = [server.spawn(server.engine.load_model(name)) for name in "abc"]
    wait_until(lambda: all(server.states(name) == {"1": "LOADING"} for name in "abc"))
    wait_until(lambda: len(server.backend.events) >= 2)
    assert len(server.backend.events) == 2
    for gate in gates.values():
        gate.set()
    assert [load.result(TIMEOUT) for load in loads] == [None] * 3


def test_model_may_load_one_that_is_queued_behind_it(serve, models):
    adder(models, "outer", 1)
    adder(models, "inner", 2)
    server = serve(model_load_thread_count=1)

    def load_inner():
        server.spawn(server.engine.load_model("inner"))
        wait_until(lambda: server.states("inner") == {"1": "LOADING"})
        services = server.backend.services
        asyncio.run_coroutine_threadsafe(services.load_model("inner"), services.loop).result(20)

    server.backend.before["load outer+1"] = load_inner
    server.load("outer")
    assert (server.infer("outer"), server.infer("inner")) == (1, 2)


def test_retries(serve, models):
    adder(models, "flaky", 1)
    server = serve(model_load_retry_count=2)
    server.backend.before["load flaky+1"] = lambda: 1 / (len(server.backend.events) // 3)
    server.load("flaky")
    assert server.backend.events.count("load flaky+1") == 3


def test_failed_instance_rolls_back_in_reverse(serve, models):
    adder(models, "m", 1, 'instance_group { name: "g" count: 2 }')
    server = serve()
    server.backend.before["open g_1"] = lambda: 1 / 0
    with pytest.raises(ServingError, match="ZeroDivisionError"):
        server.load("m")
    assert server.backend.events[-2:] == ["close g_0", "unload m+1"]


def test_later_model_counts_for_readiness_only_once_it_has_served(serve, models):
    adder(models, "m", "nonsense", parameter("tritoncore.unload_before_reload", "true"))
    server = serve()
    with pytest.raises(ServingError, match="nonsense"):
        server.load("m")
    assert server.ready
    assert b'tritoncore_model_load_failed{model="m"} 1' in server.engine.metrics.render()
    (models / "m/1/amount").write_text("1")
    server.load("m")
    assert b"tritoncore_model_load_failed{" not in server.engine.metrics.render()
    (models / "m/1/amount").write_text("nonsense")
    with pytest.raises(ServingError, match="nonsense"):
        server.load("m")
    assert not server.ready
    server.unload("m")
    assert server.ready


def test_refusals_start_with_tritons_words(serve, models):
    def refusal(call, *arguments):
        with pytest.raises(ServingError) as raised:
            call(*arguments)
        return raised.value.message

    adder(models, "model", 1)
    adder(models, "garbled", 1, "{")
    server = serve(load_model=["model"])
    unknown, unread = "Request for unknown model: ", "failed to poll from model repository: "
    assert refusal(server.infer, "no").startswith(unknown + "'no' is not found")
    assert refusal(server.infer, "model", "3").startswith(
        unknown + "'model' version 3 is not found"
    )
    server.unload("model")
    assert refusal(server.infer, "model").startswith(unknown + "'model' has no available versions")
    assert refusal(server.infer, "model", "1").startswith(unknown + "'model' version 1 is not at")
    assert refusal(server.load, "garbled").startswith("failed to load 'garbled', " + unread)
    assert refusal(server.infer, "garbled").startswith(unknown + "'garbled' has no available")
    assert refusal(server.load, "Model") == (
        f"failed to load 'Model', {unread}no model repository has a folder named 'Model'; "
        "did you mean 'model'?"
    )
    for mode in ("none", "poll"):
        server = serve(model_control_mode=mode, exit_on_error=False)
        for action in (server.load, server.unload):
            assert refusal(action, "model").startswith(
                "explicit model load / unload is not allowed if polling is enabled"
            )


@pytest.mark.parametrize("name", ["__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", ".snapshot"])
def test_folders_that_tools_leave_are_not_models(serve, models, name):
    adder(models, "m", 1)
    (models / name / "m/1").mkdir(parents=True)
    server = serve(model_control_mode="none")
    assert (server.infer("m"), server.index(name)) == (1, [])


def test_plugin_that_exits_fails_only_its_load(serve, models):
    adder(models, "m", 1)
    server = serve()
    server.backend.before["load m+1"] = lambda: exit(3)
    with pytest.raises(ServingError, match="SystemExit"):
        server.load("m")


def test_unknown_version_lists_those_loaded(serve, models):
    adder(models, "m", 1, "version_policy { all {} }", versions=(2, 10))
    server = serve(load_model=["m"])
    assert server.infer("m", "002") == 1
    with pytest.raises(ServingError, match="2, 10") as refusal:
        server.infer("m", "3")
    assert refusal.value.code is Code.NOT_FOUND


def warmup(data, extra=""):
    given = f'inputs {{ key: "IN" value {{ data_type: TYPE_INT32 dims: [1] {data} }} }}'
    return f'model_warmup {{ name: "first" {extra} {given} }}'


def test_each_instance_is_warmed(serve, models):
    sample = warmup('input_data_file: "seven"', "batch_size: 3 count: 2")
    group = 'instance_group { name: "g" count: 2 }'
    folder = adder(models, "m", 1, "max_batch_size: 4", group, sample)
    (folder / "warmup").mkdir()
    (folder / "warmup/seven").write_bytes(np.int32(7).tobytes())
    server = serve(load_model=["m"])
    for name in ("g_0", "g_1"):
        seen = [[row["IN"].tolist() for row in batch] for batch in server.backend.batches[name]]
        assert seen == [[[[7]]] * 3] * 2


def test_failed_warm_up_fails_the_load(serve, models):
    adder(models, "m", 1, warmup("random_data: true", "batch_size: 1"))
    server = serve()
    server.backend.before["execute m+1"] = lambda: 1 / 0
    with pytest.raises(ServingError, match="warm-up sample 'first' failed"):
        server.load("m")
    assert server.backend.events[-1] == "unload m+1"


@pytest.mark.parametrize(
    ("backend", "advice"),
    [
        ("onnxruntime", "pip install ./plugins/onnx"),
        ("pytorch", "pip install ./plugins/pytorch"),
        ("tensorflow", "ONNX.*model.py"),
        ("mystery", "installed backends are: adder"),
    ],
)
def test_missing_backend(serve, models, monkeypatch, backend, advice):
    monkeypatch.setattr(plugins, "entry_points", lambda **which: EntryPoints())
    write_model(models, "m", f'backend: "{backend}"', *TENSORS)
    with pytest.raises(ServingError, match=advice):
        serve().load("m")


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (SimpleNamespace(API_VERSION=99), "version 99 of the plugin API"),
        (SimpleNamespace(), "add `API_VERSION = 1`"),
        (SimpleNamespace(API_VERSION=1), "no hook tritoncore_instance"),
        (
            SimpleNamespace(API_VERSION=1, tritoncore_instance=hookimpl(lambda gadget: None)),
            "gadget",
        ),
        (
            SimpleNamespace(API_VERSION=1, tritoncore_instance=hookimpl(lambda instance: 5)),
            "must return a context manager",
        ),
    ],
)
def test_plugin_that_does_not_fit_is_refused(serve, models, plugin, reason):
    write_model(models, "m", 'backend: "odd"', *TENSORS)
    with pytest.raises(ServingError, match=reason):
        serve(backends={"odd": plugin}).load("m")


class Recording(Adder):
    @hookimpl
    @contextmanager
    def tritoncore_backend(self, backend):
        self.events.append((backend.name, dict(backend.config)))
        yield Backend()
        self.events.append("shut down")


def test_python_based_backend_gets_a_context_of_its_own(serve, models, tmp_path):
    (tmp_path / "backends/custom").mkdir(parents=True)
    (tmp_path / "backends/custom/model.py").touch()
    for name in "ab":
        write_model(models, name, 'backend: "custom"', *TENSORS, files={"amount": "1"})
    python = Recording()
    server = serve(
        load_model=["*"],
        backends={"python": python},
        backend_directory=str(tmp_path / "backends"),
        backend_config={"": {"x": "all", "y": "all"}, "custom": {"y": "own"}},
    )
    server.stop()
    assert python.events[0] == ("custom", {"x": "all", "y": "own", "min-compute-capability": "6.0"})
    assert (python.events[-1], python.events.count("shut down")) == ("shut down", 1)


PAIRS = """
from tritoncore.backend import hookimpl

@hookimpl
def tritoncore_batch_rule(model):
    return lambda batch, request: len(batch) < 2
"""


@pytest.mark.parametrize("file", ["batchstrategy.py", "1/batchstrategy.py", "rules/pairs.py"])
def test_batch_strategy(serve, models, file):
    named = [parameter("TRITON_BATCH_STRATEGY_PATH", file)] if "pairs" in file else []
    folder = adder(models, "m", 1, "max_batch_size: 8 dynamic_batching {}", *named)
    (folder / "rules").mkdir()
    (folder / file).write_text(PAIRS)
    server = serve(load_model=["m"])
    gate = server.backend.hold("execute m+1")
    answers = [server.send("m", value=[[0]])]
    server.backend.wait_for("execute m+1")
    answers += [server.send("m", value=[[0]]) for _ in range(5)]
    gate.set()
    assert [answer.result(TIMEOUT) for answer in answers] == [1] * 6
    (batches,) = server.backend.batches.values()
    assert [len(batch) for batch in batches] == [1, 2, 2, 1]
