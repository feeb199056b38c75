"""Replacing and unloading a model that is in use."""

import gc
import json
import queue
import threading
import weakref
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest

from tests.repository.harness import TENSORS, adder, pipeline
from tests.support.repository import parameter, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.backend import Code, InferRequest, ServingError, hookimpl


def test_old_copy_serves_until_the_switch_and_finishes_its_requests(serve, models):
    adder(models, "m", 1)
    server = serve(load_model=["m"])
    adder(models, "m", 2)
    loading = server.backend.hold("load m+2")
    load = server.spawn(server.engine.load_model("m"))
    server.backend.wait_for("load m+2")
    assert (server.infer("m"), server.ready) == (1, True)

    running = server.backend.hold("execute m+1")
    old = [server.send("m"), server.send("m")]
    loading.set()
    load.result(TIMEOUT)
    assert server.infer("m") == 2
    assert "unload m+1" not in server.backend.events
    running.set()
    assert [answer.result(TIMEOUT) for answer in old] == [1, 1]
    server.backend.wait_for("unload m+1")


@pytest.mark.parametrize("version", [1, 2])
def test_refused_copy_leaves_model_and_server_ready(serve, models, version):
    adder(models, "m", 1)
    server = serve(load_model=["m"])
    adder(models, "m", "nonsense", versions=[version])
    with pytest.raises(ServingError, match="nonsense"):
        server.load("m")
    assert (server.infer("m"), server.ready, server.states("m")["1"]) == (1, True, "READY")
    assert "nonsense" in server.index("m")[-1]["reason"]


def test_what_did_not_change_is_not_replaced(serve, models):
    folder = adder(models, "m", 1, "version_policy { all {} }")
    server = serve(load_model=["m"])
    before = list(server.backend.events)
    server.load("m")
    (folder / "config.pbtxt").write_text((folder / "config.pbtxt").read_text() + "# a remark\n")
    server.load("m")
    assert server.backend.events == before
    adder(models, "m", 2, "version_policy { all {} }", versions=[2])
    server.load("m")
    assert [e for e in server.backend.events if "load" in e] == ["load m+1", "load m+2"]


def test_instance_count_adds_and_removes_only_the_difference(serve, models):
    def resize(count):
        adder(models, "m", 1, f'instance_group {{ name: "g" count: {count} }}', versions=())
        server.backend.events.clear()
        server.load("m")
        return server.call(server.engine.model, "m").config.instance_group[0].count

    adder(models, "m", 1, 'instance_group { name: "g" count: 2 }')
    server = serve(load_model=["m"])
    assert (resize(3), server.backend.events) == (3, ["open g_2"])
    assert resize(1) == 1
    wait_until(lambda: sorted(server.backend.events) == ["close g_1", "close g_2"])
    server.backend.before["open g_2"] = lambda: 1 / 0
    with pytest.raises(ServingError):
        resize(3)
    assert sorted(server.backend.events) == ["close g_1", "open g_1", "open g_2"]
    assert server.infer("m") == 1


def test_live_sequence_finishes_on_its_copy(serve, models):
    config = "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    adder(models, "m", 1, config)
    server = serve(load_model=["m"])
    assert server.infer("m", sequence_id=7, sequence_start=True) == 1
    adder(models, "m", 2, config, versions=[2])
    server.load("m")
    assert server.infer("m", sequence_id=8, sequence_start=True, sequence_end=True) == 2
    assert server.states("m") == {"1": "UNLOADING", "2": "READY"}
    assert server.infer("m", sequence_id=7, sequence_end=True) == 1
    wait_until(lambda: server.states("m")["1"] == "UNAVAILABLE")


def test_shutdown_does_not_wait_out_an_abandoned_sequence(serve, models):
    config = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    adder(models, "m", 1, config)
    server = serve(load_model=["m"], model_drain_timeout_secs=600, exit_timeout_secs=2)
    server.infer("m", sequence_id=7, sequence_start=True)
    adder(models, "m", 2, config)
    server.load("m")
    server.stop()
    assert {"unload m+1", "unload m+2"} <= set(server.backend.events)


def test_draining_has_a_deadline(serve, models):
    adder(models, "m", 1)
    server = serve(load_model=["m"], model_drain_timeout_secs=0.05)
    server.backend.hold("execute m+1")
    answers = [server.send("m"), server.send("m")]
    server.unload("m")
    assert all(isinstance(answer.exception(TIMEOUT), ServingError) for answer in answers)


def test_unload_before_reload_holds_one_copy_and_loses_no_request(serve, models):
    option = parameter("tritoncore.unload_before_reload", "true")
    adder(models, "m", 1, option)
    server = serve(load_model=["m"])
    adder(models, "m", 2, option)
    loading = server.backend.hold("load m+2")
    server.spawn(server.engine.load_model("m"))
    server.backend.wait_for("load m+2")
    assert server.backend.events[-2:] == ["unload m+1", "load m+2"]
    waiting = server.send("m")
    loading.set()
    assert waiting.result(TIMEOUT) == 2


def test_no_request_fails_through_many_reloads_and_old_copies_are_freed(serve, models):
    adder(models, "m", 0)
    server = serve(load_model=["m"])
    answers, copies, done = [], [], threading.Event()

    def traffic():
        while not done.is_set():
            answers.append(server.send("m").exception(TIMEOUT))

    sender = threading.Thread(target=traffic)
    sender.start()
    try:
        for amount in range(1, 21):
            copies.append(weakref.ref(server.call(server.engine.model, "m")))
            adder(models, "m", amount)
            server.load("m")
            assert server.infer("m") == amount
    finally:
        done.set()
        sender.join()
    assert set(answers) == {None}
    wait_until(lambda: gc.collect() >= 0 and not any(copy() for copy in copies), timeout=10)


def test_config_override_lasts_until_the_next_plain_load(serve, models):
    adder(models, "m", 1)
    server = serve(load_model=["m"])
    tensor = {"data_type": "TYPE_INT32", "dims": [1]}
    config = {
        "backend": "adder",
        "max_batch_size": 5,
        "input": [{"name": "IN", **tensor}],
        "output": [{"name": "OUT", **tensor}],
    }
    server.load("m", json.dumps(config))
    assert server.call(server.engine.model, "m").config.max_batch_size == 5
    server.load("m")
    assert server.call(server.engine.model, "m").config.max_batch_size == 0


def test_load_on_demand_and_unload_when_idle(serve, models):
    adder(models, "resident", 1)
    adder(models, "guest", 2)
    adder(models, "broken", 3)
    server = serve(load_model=["resident"], load_on_demand=True, unload_idle_secs=0.2)
    assert [a.result(TIMEOUT) for a in [server.send("guest"), server.send("guest")]] == [2, 2]
    assert server.backend.events.count("load guest+2") == 1
    server.backend.wait_for("unload guest+2")
    assert server.is_ready("resident")
    assert server.infer("guest") == 2

    server.backend.before["load broken+3"] = lambda: 1 / 0
    for _ in range(2):
        with pytest.raises(ServingError, match="ZeroDivisionError"):
            server.infer("broken")
    assert (server.backend.events.count("load broken+3"), server.ready) == (1, True)
    with pytest.raises(ServingError, match="unknown model"):
        server.infer("absent")


def test_load_and_unload_cycles_leave_nothing_behind(serve, models):
    def census_after(cycles):
        for _ in range(cycles):
            server.load("whole")
            assert server.infer("whole") == 1
            server.unload("whole")
            server.unload("m")
        server.backend.batches.clear()
        gc.collect()
        return len(gc.get_objects()), threading.active_count()

    adder(models, "m", 1)
    pipeline(models, "whole", "m")
    server = serve()
    # A leak shows in every round. What other tests have left running shows only in some.
    rounds = pairwise(census_after(20) for _ in range(10))
    assert any(
        later_objects - objects < 20 and later_threads <= threads
        for (objects, threads), (later_objects, later_threads) in rounds
    )


class Heavy:
    """A backend whose objects stand for memory that an unload must give back."""

    API_VERSION = 1

    def __init__(self):
        self.alive = weakref.WeakSet()

    def _allocate(self):
        self.alive.add(weights := Heavy())
        return weights

    def execute(self, requests):
        requests[0].respond({"OUT": requests[0].inputs["IN"]})

    @hookimpl
    @contextmanager
    def tritoncore_model(self, model):
        yield self._allocate()

    @hookimpl
    @contextmanager
    def tritoncore_instance(self, instance):
        yield self._allocate()


def test_unload_frees_a_model_without_the_garbage_collector(serve, models, request):
    write_model(models, "m", 'backend: "heavy"', *TENSORS)
    heavy = Heavy()
    server = serve(load_model=["m"], backends={"heavy": heavy})
    assert (server.infer("m"), len(heavy.alive)) == (0, 2)
    gc.disable()
    request.addfinalizer(gc.enable)
    server.unload("m")
    wait_until(lambda: not heavy.alive, "the model's memory", timeout=10)


STATEFUL = "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
UNLOADS_FIRST = parameter("tritoncore.unload_before_reload", "true")


def test_a_sequence_stays_on_its_version_when_a_higher_one_joins_it(serve, models):
    config = STATEFUL, "version_policy { all {} }"
    adder(models, "m", 1, *config)
    server = serve(load_model=["m"])
    assert server.infer("m", sequence_id=1, sequence_start=True) == 1
    adder(models, "m", 2, *config, versions=[2])
    server.load("m")
    with pytest.raises(ServingError, match="START"):
        server.infer("m", "2", sequence_id=1)
    assert server.infer("m", sequence_id=1, sequence_end=True) == 1


def test_a_sequence_that_begins_again_stays_on_the_new_copy(serve, models):
    adder(models, "m", 1, STATEFUL)
    server = serve(load_model=["m"], exit_timeout_secs=0.5)
    server.infer("m", sequence_id=1, sequence_start=True)
    adder(models, "m", 2, STATEFUL)
    server.load("m")
    assert [server.infer("m", sequence_id=1, sequence_start=s) for s in (True, False)] == [2, 2]


def test_a_sequence_through_an_ensemble_outlives_a_change_of_the_pinned_version(serve, models):
    adder(models, "m", 1, STATEFUL)
    pipeline(models, "whole", ("m", 1))
    server = serve(load_model=["whole"])
    server.infer("whole", sequence_id=1, sequence_start=True)
    adder(models, "m", 2, STATEFUL, versions=[2])
    pipeline(models, "whole", ("m", 2))
    server.load("whole")
    assert server.infer("whole", sequence_id=2, sequence_start=True, sequence_end=True) == 2
    assert server.infer("whole", sequence_id=1, sequence_end=True) == 1


def test_an_ensemble_waits_for_steps_that_unload_before_they_reload(serve, models):
    for name in "ab":
        adder(models, name, 1, UNLOADS_FIRST)
    pipeline(models, "whole", "a", "b")
    server = serve(load_model=["whole"])
    loading = server.backend.hold("load a+10")
    for name in "ab":
        adder(models, name, 10, UNLOADS_FIRST)
    server.spawn(server.engine.load_model("a"))
    server.backend.wait_for("load a+10")
    server.load("b")
    request = InferRequest("whole", {"IN": np.zeros(1, np.int32)})
    ended = queue.SimpleQueue()
    server.call(server.call(server.engine.submit, request, ended.put).cancel)
    assert ended.get(timeout=TIMEOUT).error.code is Code.CANCELLED
    waiting = server.send("whole")
    loading.set()
    assert waiting.result(TIMEOUT) == 20


def test_shutdown_serves_a_request_that_waits_for_its_model(serve, models):
    adder(models, "m", 1)
    server = serve(load_on_demand=True)
    server.backend.before["load m+1"] = lambda: wait_until(lambda: server.engine._refusing)
    waiting = server.send("m")
    server.stop()
    assert waiting.result(0) == 1


def test_shutdown_ends_a_request_whose_model_does_not_come(serve, models):
    adder(models, "m", 1)
    server = serve(load_on_demand=True, exit_timeout_secs=0.2)
    server.backend.before["load m+1"] = (gate := threading.Event()).wait
    waiting = server.send("m")
    server.stop()
    gate.set()
    assert waiting.exception(0).code is Code.UNAVAILABLE


def test_loads_on_demand_keep_to_the_thread_count(serve, models):
    for name in "ab":
        adder(models, name, 1)
    server = serve(load_on_demand=True, model_load_thread_count=1)
    gate = server.backend.hold("load a+1")
    first = server.send("a")
    server.backend.wait_for("load a+1")
    second = server.send("b")
    wait_until(lambda: server.states("b") == {"1": "LOADING"})
    with pytest.raises(TimeoutError):
        second.result(0.2)
    gate.set()
    assert (first.result(TIMEOUT), second.result(TIMEOUT)) == (1, 1)
