"""Ensembles and their steps, and several repositories."""

import pytest

from tests.repository.harness import adder, pipeline
from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.backend import ServingError


def test_nested_ensembles_load_with_one_loading_slot(serve, models):
    adder(models, "z", 1)
    pipeline(models, "b", "z", "z")
    pipeline(models, "a", "b", "z")
    server = serve(model_control_mode="none", model_load_thread_count=1)
    assert (server.infer("a"), server.backend.events.count("load z+1")) == (3, 1)


def test_unload_with_dependents_spares_what_others_need(serve, models):
    for name in ("private", "shared", "asked"):
        adder(models, name, 1)
    pipeline(models, "one", "private", "shared", "asked")
    pipeline(models, "two", "shared")
    server = serve(load_model=["one", "two", "asked"])
    gate = server.backend.hold("execute shared+1")
    answer = server.send("one")
    server.unload("one", dependents=True)
    gate.set()
    assert answer.result(TIMEOUT) == 3
    server.backend.wait_for("unload private+1")
    assert (server.infer("two"), server.infer("asked")) == (1, 1)


def test_ensemble_keeps_the_version_that_it_pins(serve, models):
    adder(models, "step", 1)
    pipeline(models, "pinned", ("step", 1))
    pipeline(models, "floating", "step")
    server = serve(load_model=["*"])
    adder(models, "step", 2, versions=[2])
    server.load("step")
    assert [server.infer(name) for name in ("pinned", "floating", "step")] == [1, 2, 2]
    pipeline(models, "pinned", ("step", 2))
    server.load("pinned")
    server.backend.wait_for("unload step+1")
    assert server.infer("pinned") == 2


def test_ensemble_follows_its_step_down_and_up(serve, models):
    adder(models, "step", 1)
    pipeline(models, "inner", "step")
    pipeline(models, "outer", "inner")
    server = serve(load_model=["outer"])
    server.unload("step")
    assert not server.is_ready("outer")
    assert "'step'" in server.index("outer")[0]["reason"]
    server.load("step")
    assert server.infer("outer") == 1


def test_wiring_is_checked_against_the_loaded_step(serve, models):
    tensors = takes("OTHER", "INT32", [1]), gives("OUT", "INT32", [1])
    write_model(models, "step", 'backend: "adder"', *tensors, files={"amount": "1"})
    pipeline(models, "whole", "step")
    with pytest.raises(ServingError, match="OTHER"):
        serve().load("whole")


def test_broken_or_missing_step_is_named(serve, models):
    adder(models, "step", "nonsense")
    pipeline(models, "whole", "step")
    pipeline(models, "hollow", "absent")
    server = serve()
    with pytest.raises(ServingError, match=r"step 'step'.*nonsense"):
        server.load("whole")
    with pytest.raises(ServingError, match="step 'absent'"):
        server.load("hollow")


@pytest.mark.parametrize("settings", [{"model_control_mode": "none"}, {"load_model": ["a"]}])
def test_cycle_is_refused(serve, models, settings):
    pipeline(models, "a", "b")
    pipeline(models, "b", "c")
    pipeline(models, "c", "a")
    with pytest.raises(ServingError, match="contains itself"):
        serve(**settings)


def test_ensemble_is_decoupled_while_a_step_is(serve, models):
    def decoupled():
        return server.call(server.engine.model, "outer").decoupled

    adder(models, "step", 1, "model_transaction_policy { decoupled: true }")
    pipeline(models, "inner", "step")
    pipeline(models, "outer", "inner")
    server = serve(load_model=["outer"])
    assert decoupled()
    adder(models, "step", 1)
    server.load("step")
    wait_until(lambda: not decoupled())


@pytest.fixture
def two_teams(tmp_path):
    for amount, team in enumerate(("red", "blue"), start=1):
        adder(tmp_path / team, "step", amount)
        pipeline(tmp_path / team, team, "step", "common")
    adder(tmp_path / "red", "common", 10)
    return [str(tmp_path / "red"), str(tmp_path / "blue")]


def test_name_in_two_repositories_is_refused(serve, two_teams):
    server = serve(model_repository=two_teams)
    server.load("common")
    with pytest.raises(ServingError, match=r"red.*blue.*--model-namespacing"):
        server.load("step")


@pytest.mark.parametrize(
    "settings", [{"model_control_mode": "none"}, {"load_model": ["red", "blue"]}]
)
def test_namespaces(serve, two_teams, settings):
    server = serve(model_repository=two_teams, model_namespacing=True, **settings)
    assert [server.infer(name) for name in ("red", "blue", "common")] == [11, 12, 10]
    with pytest.raises(ServingError, match="ambiguous"):
        server.infer("step")
