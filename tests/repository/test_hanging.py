"""Loads and instances that hang: each can be ended or replaced, and holds up nothing else."""

import numpy as np
import pytest

from tests.repository.harness import TENSORS, Adder, adder, pipeline
from tests.repository.test_loading import warmup
from tests.support.repository import write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.backend import InferRequest, ServingError
from tritoncore.repository import backend_model, progress

WARMED = warmup("zero_data: true", "batch_size: 1")
GROUP = 'instance_group { name: "g" }'
STAGES = ["load m+1", "open g_0", "execute m+1"]


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECS", 0)
    monkeypatch.setattr(backend_model, "STUCK_SECS", 0)


def hang(server, event, name="m"):
    """Returns the load, and the gate that lets it go on."""
    seen = server.backend.events.count(event)
    gate = server.backend.hold(event)
    load = server.spawn(server.engine.load_model(name))
    server.backend.wait_for(event, seen + 1)
    del server.backend.before[event]
    return load, gate


@pytest.mark.parametrize("stage", STAGES)
def test_unload_ends_a_load_and_frees_its_slot(serve, models, stage):
    adder(models, "m", 1, GROUP, WARMED)
    adder(models, "other", 2)
    server = serve(model_load_thread_count=1)
    load, gate = hang(server, stage)
    queued = server.spawn(server.engine.load_model("m"))
    other = server.spawn(server.engine.load_model("other"))
    wait_until(lambda: len(server.engine.repository._catalog.entry("m", "").loads) == 2)
    server.unload("m")
    for each in (load, queued):
        with pytest.raises(ServingError, match="ended, as the model is being unloaded"):
            each.result(TIMEOUT)
    other.result(TIMEOUT)
    gate.set()
    server.backend.wait_for("unload m+1")
    assert (server.is_ready("m"), server.states("m"), server.ready) == (False, {None: None}, True)


@pytest.mark.parametrize("stage", STAGES)
def test_load_of_corrected_files_takes_over(serve, models, stage):
    adder(models, "m", 1, GROUP, WARMED)
    server = serve()
    load, gate = hang(server, stage)
    adder(models, "m", 2, GROUP, WARMED)
    server.load("m")
    with pytest.raises(ServingError, match="files have changed"):
        load.result(TIMEOUT)
    gate.set()
    server.backend.wait_for("unload m+1")
    assert (server.infer("m"), server.index("m")[0].get("reason")) == (2, None)


def test_load_of_the_same_files_waits_its_turn(serve, models):
    adder(models, "m", 1)
    server = serve()
    first, gate = hang(server, "load m+1")
    (models / "m/1/downloaded").touch()
    second = server.spawn(server.engine.load_model("m"))
    adder(models, "other", 2)
    server.load("other")
    gate.set()
    assert (first.result(TIMEOUT), second.result(TIMEOUT)) == (None, None)


def test_young_load_is_left_to_finish(serve, models, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECS", TIMEOUT)
    adder(models, "m", 1)
    server = serve()
    load, gate = hang(server, "load m+1")
    unload = server.spawn(server.engine.unload_model("m"))
    wait_until(lambda: len(server.engine.repository._catalog.entry("m", "").operations) == 2)
    gate.set()
    assert (load.result(TIMEOUT), unload.result(TIMEOUT)) == (None, None)
    assert not server.is_ready("m")


def test_instance_that_hangs_as_it_is_added_is_given_up(serve, models):
    adder(models, "m", 1, GROUP)
    server = serve(load_model=["m"])
    write_model(models, "m", 'backend: "adder"', *TENSORS, 'instance_group { name: "g" count: 2 }')
    load, gate = hang(server, "open g_1")
    assert server.infer("m") == 1
    write_model(models, "m", 'backend: "adder"', *TENSORS, GROUP)
    server.load("m")
    with pytest.raises(ServingError, match="ended"):
        load.result(TIMEOUT)
    gate.set()
    server.backend.wait_for("close g_1")
    assert server.infer("m") == 1


def test_ensemble_that_waits_for_a_step_can_be_unloaded(serve, models):
    adder(models, "m", 1)
    pipeline(models, "whole", "m")
    server = serve()
    load, _ = hang(server, "load m+1", "whole")
    server.unload("whole", dependents=True)
    with pytest.raises(ServingError, match="ended"):
        load.result(TIMEOUT)
    wait_until(lambda: server.states("m") == {None: None})


@pytest.mark.parametrize("mode", ["explicit", "poll"])
def test_start_up_goes_on_once_a_model_that_hangs_is_corrected(serve, models, mode):
    write_model(models, "m", 'backend: "gated"', *TENSORS, files={"amount": "1"})
    gated = Adder()
    gate = gated.hold("load m+1")
    settings = {"load_model": ["m"]} if mode == "explicit" else {"repository_poll_secs": 0.02}
    server = serve(wait=False, model_control_mode=mode, backends={"gated": gated}, **settings)
    server.backend.gates.append(gate)
    gated.wait_for("load m+1")
    (models / "m/1/amount").write_text("22")
    if mode == "explicit":
        server.load("m")
    server.starting.result(TIMEOUT)
    assert (server.ready, server.infer("m")) == (True, 22)


@pytest.mark.parametrize("stage", STAGES)
def test_long_load_is_logged_with_its_stack(serve, models, monkeypatch, caplog, stage):
    monkeypatch.setattr(progress, "LONG_SECS", 0.02)
    adder(models, "m", 1, GROUP, WARMED)
    hang(serve(), stage)
    wait_until(lambda: "gate.wait(TIMEOUT)" in caplog.text)
    assert "model 'm' has been loading for" in caplog.text


def test_load_replaces_only_the_instance_that_is_stuck(serve, models):
    adder(models, "m", 1, GROUP)
    server = serve(load_model=["m"])
    server.backend.hold("execute m+1")
    request = InferRequest("m", {"IN": np.zeros(1, np.int32)})
    call = server.call(server.engine.submit, request, lambda response: None)
    server.backend.wait_for("execute m+1")
    del server.backend.before["execute m+1"]
    queued = server.send("m")
    server.load("m")
    assert server.backend.events.count("open g_0") == 1
    server.call(call.cancel)
    server.load("m")
    assert (queued.result(TIMEOUT), server.infer("m")) == (1, 1)
    assert [server.backend.events.count(each) for each in ("load m+1", "open g_0")] == [1, 2]


@pytest.mark.parametrize("stage", ["load caller+1", "execute caller+1"])
@pytest.mark.parametrize("callee", ["m", "whole"])
def test_call_during_a_load_waits_for_a_model_on_its_way(serve, models, stage, callee):
    gated, answers = Adder(), []
    write_model(models, "caller", 'backend: "gated"', *TENSORS, WARMED, files={"amount": "1"})
    adder(models, "m", 5)
    pipeline(models, "whole", "m")

    def call():
        request = InferRequest(callee, {"IN": np.zeros(1, np.int32)})
        gated.services.loop.call_soon_threadsafe(gated.services.submit, request, answers.append)
        wait_until(lambda: answers, timeout=10)

    gate = gated.hold("nothing")
    gated.before[stage] = lambda: (gate.wait(TIMEOUT), call())
    server = serve(model_load_thread_count=1, backends={"gated": gated})
    caller = server.spawn(server.engine.load_model("caller"))
    gated.wait_for("load caller+1")
    queued = server.spawn(server.engine.load_model(callee))
    wait_until(lambda: server.states("m") == {"1": "LOADING"})
    with pytest.raises(ServingError, match="still loading"):
        server.infer(callee)
    gate.set()
    assert (caller.result(TIMEOUT), queued.result(TIMEOUT)) == (None, None)
    assert answers[0].outputs["OUT"].tolist() == [5]
