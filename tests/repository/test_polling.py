"""Poll mode, one poll at a time."""

import itertools
import shutil

import pytest

from tests.repository.harness import adder, pipeline
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.repository import progress


@pytest.fixture
def server(serve, models):
    adder(models, "m", 1)
    server = serve(model_control_mode="poll", repository_poll_secs=0)
    poller = server.engine.repository._poller

    def poll(times=2, wait=True):
        for _ in range(times):
            server.spawn(poller.poll()).result(TIMEOUT)
            if wait:
                wait_until(lambda: not poller._following)
                wait_until(lambda: not any(entry.operations for entry in poller._catalog))

    poll(1)
    server.poll = poll
    server.loads = lambda: sum(event.startswith("load m+") for event in server.backend.events)
    return server


def append(path):
    with path.open("a") as file:
        file.write("line\n")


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


def test_unreadable_repository_holds_up_no_other(serve, models, tmp_path):
    adder(tmp_path / "other", "kept", 2)
    folders = [str(tmp_path / "other"), str(models)]
    adder(models, "m", 1)
    server = serve(model_repository=folders, model_control_mode="poll", repository_poll_secs=0.02)
    adder(models, "m", 3)
    wait_until(lambda: server.infer("m") == 3)
    (tmp_path / "other").rename(tmp_path / "away")
    adder(models, "m", 4)
    wait_until(lambda: server.infer("m") == 4)
    assert server.infer("kept") == 2


def test_unmounted_volume_unloads_nothing(server, models, caplog):
    models.rename(models.with_name("away"))
    models.mkdir()
    server.poll(3)
    assert server.infer("m") == 1
    assert "has become empty" in caplog.text
    models.with_name("away").replace(models)
    server.poll(3)
    assert server.loads() == 1


def test_emptied_repository_unloads_nothing_until_it_has_a_model(server, models):
    adder(models, "second", 2)
    server.poll()
    for name in ("m", "second"):
        shutil.rmtree(models / name)
    server.poll(3)
    assert (server.infer("m"), server.infer("second")) == (1, 2)
    adder(models, "third", 3)
    server.poll()
    assert [server.is_ready(name) for name in ("m", "second", "third")] == [False, False, True]


def test_new_model_that_fails_leaves_the_server_ready(server, models):
    adder(models, "broken", "nonsense")
    server.poll()
    assert (server.ready, server.states("broken")) == (True, {"1": "UNAVAILABLE"})


def test_what_editors_desktops_and_loggers_leave_is_no_change(server, models):
    for name in (
        *(".amount.swp", "amount~", "4913", "#amount#", ".#amount", ".DS_Store", "._amount"),
        *("Thumbs.db", ".nfs0001", ".ipynb_checkpoints/amount", ".git/index", "run.log.2026-01-01"),
    ):
        for path in (models / "m" / name, models / "m/1" / name):
            path.parent.mkdir(exist_ok=True)
            path.touch()
    server.poll(3)
    assert server.loads() == 1
    (models / "m/.env").touch()
    server.poll()
    assert server.loads() == 2


@pytest.mark.parametrize("event", ["load m+2", "unload m+2"])
@pytest.mark.parametrize("how", ["append", "rewrite", "numbered"])
def test_what_a_model_writes_as_it_loads_or_closes_stops_reloading_it(server, models, event, how):
    numbers = itertools.count()
    server.backend.before[event] = {
        "append": lambda: append(models / "m/notes.txt"),
        "rewrite": lambda: (models / "m/1/state.json").write_text(str(next(numbers) % 10)),
        "numbered": lambda: append(models / f"m/run-{next(numbers)}.txt"),
    }[how]
    adder(models, "m", 2)
    server.poll()
    (models / "m/extra").touch()
    server.poll(10)
    loads = server.loads()
    server.poll(4)
    assert server.loads() == loads
    adder(models, "m", 3)
    server.poll()
    assert server.infer("m") == 3


def test_file_that_is_corrected_during_a_load_is_not_missed(server, models):
    server.backend.before["load m+2"] = lambda: (models / "m/1/amount").write_text("3")
    adder(models, "m", 2)
    server.poll(4)
    assert server.infer("m") == 3


def test_what_a_model_writes_as_it_answers_neither_reloads_it_nor_hides_a_change(server, models):
    def traffic(polls):
        for _ in range(polls):
            answer = server.infer("m")
            server.poll(1)
        return answer

    for amount in (1, 2):
        server.backend.before[f"execute m+{amount}"] = lambda: append(models / "m/1/audit.txt")
    for _ in range(3):
        traffic(3)
        server.poll(3)
    assert server.loads() == 1
    (models / "m/1/amount").write_text("2")
    assert (traffic(4), server.loads()) == (2, 2)


def test_file_that_never_rests_hides_no_change(server, models):
    (models / "m/1/amount").write_text("2")
    for _ in range(4):
        append(models / "m/heartbeat")
        server.poll(1)
    assert server.infer("m") == 2


def test_weights_that_are_still_growing_hold_up_other_changes_under_traffic(server, models):
    (models / "m/1/amount").write_text("2")
    with (models / "m/1/weights.bin").open("wb") as weights:
        for size in range(1, 6):
            weights.truncate(size << 21)
            assert server.infer("m") == 1
            server.poll(1)
    server.poll(1)
    assert server.infer("m") == 2


def test_corrected_files_end_a_load_that_hangs(server, models, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECS", 0)
    server.backend.hold("load m+2")
    adder(models, "m", 2)
    server.poll(wait=False)
    server.backend.wait_for("load m+2")
    (models / "m/1/downloaded").touch()
    server.poll(3, wait=False)
    assert server.loads() == 2
    (models / "m/1/amount").write_text("3")
    server.poll(wait=False)
    wait_until(lambda: server.infer("m") == 3)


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
