"""Where a model runs, and that its backend cannot tell."""

import asyncio
import os
import threading
import time

import numpy as np
import psutil
import pytest

from tests.ipc import kit
from tests.ipc.hosted import IN_SERVER, OWN, HostLab
from tests.python_backend.lab import DECOUPLED, STRINGS, many_strings, refused
from tests.support.repository import gives, parameter, takes, write_model
from tests.support.waiting import is_gone, wait_until
from tritoncore import Code, ServingError
from tritoncore.backend import InferRequest
from tritoncore.testing import BackendContract

instance = None
"""A script is given its InstanceContext under this name."""

EVERYWHERE = pytest.mark.parametrize("place", ["", IN_SERVER], ids=["hosted", "in the server"])


def telling_pid():
    def execute(requests):
        for request in requests:
            request.respond(kit.values(os.getpid()))

    return execute


class TestAHostedBackend(BackendContract):
    def write_model(self, folder):
        signature = "max_batch_size: 4", takes("X", "INT64", [1]), gives("Y", "INT64", [1])
        script = "def execute(batch): batch.run(lambda inputs: {'Y': -inputs['X']})"
        files = {"script.py": script}
        write_model(folder.parent, folder.name, 'backend: "scripted"', OWN, *signature, files=files)

    def sample(self, seed):
        return {"X": np.array([[seed]])}, {"Y": np.array([[-seed]])}


def test_models_share_a_host_unless_they_ask_otherwise(lab):
    places = "", "", OWN, OWN, IN_SERVER
    first, second, *others = (lab.load(telling_pid(), place)(0)[0] for place in places)
    assert first == second
    assert len({first, *others}) == 4 and others[-1] == os.getpid()


def test_a_host_ends_with_its_last_model(lab):
    def close():
        kit.note("closed")

    first, last = (lab.load(telling_pid(), close, keep=True) for _ in range(2))
    (pid,) = first(0)
    lab.server.unload_model(first.name)
    first.wait_for("closed")
    assert last(0) == [pid]
    lab.server.unload_model(last.name)
    wait_until(lambda: is_gone(pid))
    assert len(last.notes("closed")) == 1


def test_a_third_partys_backend_stays_in_the_server_by_default(tmp_path):
    with HostLab(tmp_path, backend_config={}) as lab:
        assert lab.load(telling_pid())(0) == [os.getpid()]
        assert lab.load(telling_pid(), OWN)(0) != [os.getpid()]


def test_a_place_that_does_not_exist_is_refused(tmp_path):
    with HostLab(tmp_path, backend_config={"scripted": {"tritoncore.process": "mine"}}) as lab:
        with refused("--backend-config tritoncore.process is 'mine'"):
            lab.load(telling_pid())
        with refused("'tritoncore.process' cannot be 'far'", "shared, own or server"):
            lab.load(telling_pid(), parameter("tritoncore.process", "far"))


def test_a_failed_load_is_explained_and_spares_the_host(lab):
    neighbour, broken = lab.load(telling_pid()), lab.write(telling_pid())
    pid = neighbour(0)
    broken.open("broken")
    with refused("the disk is gone"):
        lab.server.load_model(broken.name)
    assert neighbour(0) == pid


@EVERYWHERE
def test_a_request_keeps_its_fields_and_a_response_its_own(lab, place):
    def execute(requests):
        (request,) = requests
        if request.id == "bad":
            raise ServingError("not that one", Code.INVALID_ARGUMENT)
        if request.id != "silent":
            fields = request.rows, request.timeout_us, request.parameters["number"]
            request.respond(kit.values(*fields), {"id": request.id})

    model = lab.load(execute, place)
    given = {"X": np.array([0])}
    response = model.infer(given, id="é", timeout_us=10**8, parameters={"number": 7})
    assert (response.outputs["Y"].tolist(), response.parameters) == ([1, 10**8, 7], {"id": "é"})
    with refused("not that one", code=Code.INVALID_ARGUMENT):
        model(0, id="bad")
    with refused("gave no response"):
        model(0, id="silent")


def test_an_output_that_is_no_tensor_fails_its_request(lab):
    def execute(requests):
        requests[0].respond({"Y": [1, 2]})

    with refused("'Y'", "NumPy array"):
        lab.load(execute)(0)


@pytest.mark.parametrize("count", [5_000, 3_000_000])
def test_large_tensors_cross_in_shared_memory_that_is_used_again(lab, count):
    def execute(requests):
        requests.run(lambda inputs: {"Y": inputs["X"] + 1})

    model = lab.load(execute)
    for number in range(8):
        sent = np.arange(count) + number
        np.testing.assert_array_equal(model.infer({"X": sent}).outputs["Y"], sent + 1)
    maps = psutil.Process(int(*model.notes("opened"))).memory_maps()
    shared = sum(each.rss for each in maps if "tritoncore-tensors" in each.path)
    assert sent.nbytes <= shared <= 6 * max(sent.nbytes, 1 << 16)


@pytest.mark.parametrize("policy", ["", DECOUPLED], ids=["ordinary", "decoupled"])
def test_many_strings_cross_whole(lab, policy):
    def execute(requests):
        requests[0].respond({"Y": requests[0].inputs["X"].T})

    model = lab.load(execute, policy, signature=STRINGS)
    for sent in many_strings():
        (response,) = lab.server.stream(model.name, {"X": sent})
        np.testing.assert_array_equal(response.outputs["Y"], sent.T, strict=True)


@EVERYWHERE
def test_a_stream_waits_for_its_reader_and_ends_when_that_leaves(lab, place):
    def execute(requests):
        (request,) = requests
        for number in range(1000):
            if request.cancelled:
                break
            request.send(kit.values(number))
            kit.note("sent")
        request.respond()
        kit.note("ended")

    model = lab.load(execute, DECOUPLED, place)
    stream = model.stream(0)
    assert [int(next(stream)[0]) for _ in range(20)] == list(range(20))
    model.wait_for("sent", 22)
    stream.close()
    model.wait_for("ended")
    assert len(model.notes("sent")) < 30


@EVERYWHERE
def test_an_async_execute_calls_another_model(lab, place):
    async def execute(requests):
        (request,) = requests
        answer = asyncio.get_running_loop().create_future()
        call = InferRequest(request.id, dict(request.inputs))
        instance.model.backend.services.submit(call, answer.set_result, parents=requests)
        request.respond((await answer).outputs)

    callee = lab.load(telling_pid(), OWN)
    assert lab.load(execute, place)(0, id=callee.name) == callee(0)


@EVERYWHERE
def test_metrics_logs_and_readiness_reach_the_server(lab, caplog, place):
    def execute(requests):
        family = instance.model.backend.services.metric_family("apples", "Eaten.", "counter")
        threading.current_thread().held = family, (metric := family.metric({"kind": "red"}))
        metric.increment(3)
        instance.model.logger.warning("100% eaten")
        instance.health.set_ready(False, "it is full")
        requests[0].respond(kit.values(metric.value()))

    def close():
        for each in threading.current_thread().held[::-1]:
            each.close()

    model = lab.load(execute, close, place)
    assert model(0) == [3]
    assert 'apples{kind="red"} 3' in lab.server.metrics()
    assert (f"tritoncore.model.{model.name}", 30, "100% eaten") in caplog.record_tuples
    assert not model.is_ready()


def test_a_backend_that_holds_the_gil_holds_up_nothing_else(lab):
    def execute(requests):
        import ctypes

        kit.note("held", os.getpid())
        ctypes.PyDLL(None).sleep(600)
        time.sleep(600)

    hog, other = lab.load(execute, OWN), lab.load(telling_pid())
    held = hog.submit(0)
    (pid,) = hog.wait_for("held")
    assert other(0) != [int(pid)]
    psutil.Process(int(pid)).kill()
    with refused("SIGKILL"):
        held.result()
