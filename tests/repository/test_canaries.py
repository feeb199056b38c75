"""`tritoncore.traffic`: splitting requests between versions."""

from collections import Counter

import pytest

from tests.repository.harness import adder, pipeline
from tests.support.repository import parameter
from tests.support.waiting import TIMEOUT
from tritoncore.backend import ServingError

SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 60000000 oldest { max_candidate_sequences: 64 } }"  # noqa: E501


def split(models, traffic, *config):
    """Each version answers with its own number. Only the config is written again."""
    lines = parameter("tritoncore.traffic", traffic), *config
    for version in (1, 2):
        if not (models / "m" / str(version)).exists():
            adder(models, "m", version, versions=[version])
    adder(models, "m", 0, *lines, versions=[])


def answers(server, count, name="m", version=""):
    return Counter(server.infer(name, version) for _ in range(count))


@pytest.mark.parametrize("traffic", ["1:90,2:10", " 2 : 10%, 1 : 90.0% ,"])
def test_only_requests_without_a_version_are_split(serve, models, traffic):
    split(models, traffic)
    server = serve(load_model=["m"])
    assert answers(server, 200) == pytest.approx({1: 180, 2: 20}, abs=2)
    assert answers(server, 100, version="-1") == pytest.approx({1: 90, 2: 10}, abs=2)
    assert answers(server, 20, version="2") == {2: 20}
    assert server.call(server.engine.model, "m").version == "1"


def test_an_ensembles_steps_are_split(serve, models):
    split(models, "1:50,2:50")
    pipeline(models, "p", "m")
    assert answers(serve(load_model=["p"]), 100, "p") == pytest.approx({1: 50, 2: 50}, abs=2)


def test_a_rollback_reloads_nothing_and_loses_nothing(serve, models):
    split(models, "1:0,2:100")
    server = serve(load_model=["m"])
    running = server.backend.hold("execute m+2")
    under_way = [server.send("m") for _ in range(5)]
    split(models, "1:100")
    server.load("m")
    assert answers(server, 20) == {1: 20}
    running.set()
    assert [each.result(TIMEOUT) for each in under_way] == [2] * 5
    changes = [event for event in server.backend.events if not event.startswith("execute")]
    assert changes == ["load m+1", "open m_0", "load m+2", "open m_0"]
    config = server.call(server.engine.model, "m").config
    assert config.parameters["tritoncore.traffic"].string_value == "1:100"


@pytest.mark.parametrize("name", ["m", "p"])
def test_a_sequence_stays_on_its_version_through_a_change(serve, models, name):
    split(models, "1:50,2:50", SEQUENCES)
    pipeline(models, "p", "m")
    server = serve(load_model=["p"])
    first = {n: server.infer(name, sequence_id=n, sequence_start=True) for n in range(1, 31)}
    assert set(first.values()) == {1, 2}
    split(models, "1:100", SEQUENCES)
    server.load("m")
    assert {n: server.infer(name, sequence_id=n) for n in first} == first
    for n in first:
        assert server.infer(name, sequence_id=n, sequence_start=True) == 1
        assert server.infer(name, sequence_id=n, sequence_end=True) == 1
    for n in (n for n, version in first.items() if version == 2):
        server.infer("m", "2", sequence_id=n, sequence_end=True)


@pytest.mark.parametrize(
    ("traffic", "words"),
    [
        *(
            (text, "add up to 100")
            for text in ("2:10", "", "1:50,1:50", "1:110,2:-10", "1=90,2=10", "1:nan", "1:2:3")
        ),
        ("1:90,3:10", r"names version 3, but the folder has \[1, 2\]"),
    ],
)
def test_a_bad_split_is_refused_and_the_old_one_holds(serve, models, traffic, words):
    split(models, "1:100")
    server = serve(load_model=["m"])
    split(models, traffic)
    with pytest.raises(ServingError, match=words):
        server.load("m")
    assert answers(server, 10) == {1: 10}
