"""Poll mode, one poll at a time."""

import shutil

import pytest

from tests.repository.harness import adder, pipeline
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.repository.polling import Poller


@pytest.fixture
def server(serve, models):
    adder(models, "m", 1)
    server = serve(model_control_mode="poll", repository_poll_secs=0)
    repository = server.engine.repository
    poller = Poller(repository._catalog, repository._locator, repository._loader)

    def poll(times=2):
        for _ in range(times):
            server.spawn(poller.poll()).result(TIMEOUT)
            wait_until(lambda: not any(entry.operations for entry in repository._catalog))

    server.poll = poll
    return server


def test_files_that_are_still_growing_are_left_alone(server, models):
    for partial in ("1", "12", "123"):
        adder(models, "m", partial, versions=[2])
        server.poll(1)
        assert server.states("m") == {"1": "READY"}
    server.poll(1)
    assert server.infer("m") == 123


def test_broken_model_is_tried_once_for_each_change(server, models):
    server.backend.before["load m+2"] = lambda: 1 / 0
    adder(models, "m", 2)
    server.poll(4)
    assert (server.backend.events.count("load m+2"), server.infer("m")) == (1, 1)
    adder(models, "m", 3)
    server.poll()
    assert server.infer("m") == 3


def test_unreadable_repository_unloads_nothing(server, models):
    models.rename(models.with_name("away"))
    server.poll(3)
    assert server.infer("m") == 1


def test_removing_a_broken_model_restores_readiness(server, models):
    folder = adder(models, "broken", "nonsense")
    server.poll()
    assert not server.ready
    shutil.rmtree(folder)
    server.poll()
    assert server.ready


def test_ensemble_loads_once_its_step_arrives(server, models):
    pipeline(models, "whole", "m", "late")
    server.poll(3)
    assert "late" in server.index("whole")[0]["reason"]
    adder(models, "late", 10)
    server.poll(3)
    assert server.infer("whole") == 11


def test_polls_by_the_clock(serve, models):
    server = serve(model_control_mode="poll", repository_poll_secs=0.02)
    folder = adder(models, "m", 1)
    wait_until(lambda: server.is_ready("m"))
    shutil.rmtree(folder)
    wait_until(lambda: not server.is_ready("m"))
