"""Business logic scripting, and the server's other services."""

import asyncio
import json
import os
import threading
import time

import numpy as np
import psutil
import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import DECOUPLED, refused
from tests.support.waiting import wait_until
from tritoncore import Code


@pytest.fixture(scope="module", autouse=True)
def ones(module_lab):
    """Answers with as many ones as it is asked for. It waits to be cancelled if that is 0."""

    def execute(self, requests):
        (request,) = requests
        if kit.first(request) < 0:
            error = pb.TritonError("negative", pb.TritonError.INVALID_ARG)
            return [pb.InferenceResponse(error=error)]
        if kit.first(request) == 0:
            kit.wait_at(request.request_id(), unless=request.is_cancelled)
            kit.note(request.request_id(), "cancelled")
        tensors = [pb.Tensor("Y", np.ones(kit.first(request), np.int64))]
        return [pb.InferenceResponse(tensors, parameters=request.parameters())]

    return module_lab.load(execute, name="ones", keep=True)


@pytest.fixture(scope="module", autouse=True)
def counter(module_lab):
    """Once it has as many requests as they say, it counts to each of them in turn."""

    def execute(self, requests):
        self.waiting = [*getattr(self, "waiting", []), *requests]
        count, together = kit.given(requests[0])
        if len(self.waiting) < together:
            return
        requests, self.waiting = self.waiting, []
        for number in range(count):
            for request in requests:
                request.get_response_sender().send(kit.reply(number))
                kit.note(request.request_id() or "sent")
            if requests[0].is_cancelled():
                kit.note("cancelled", requests[0].request_id())
                break
        for request in requests:
            request.get_response_sender().send(flags=kit.FINAL)

    return module_lab.load(execute, DECOUPLED, name="counter", keep=True)


def test_an_error_keeps_its_code_and_a_hopeless_call_is_explained(lab):
    def execute(self, requests):
        model, value = requests[0].request_id(), kit.first(requests[0])
        return [kit.answer(kit.result(kit.call(model, value, 1).exec()))]

    model = lab.load(execute)
    with refused("negative", code=Code.INVALID_ARGUMENT):
        model(-1, id="ones")
    with refused("absent", code=Code.NOT_FOUND):
        model(1, id="absent")
    with refused("decoupled=True", code=Code.UNSUPPORTED):
        model(1, id="counter")
    with refused("deadlock"):
        model(1, id=model.name)
    assert model(2, id="ones") == [1, 1]


def test_a_response_can_be_passed_on_whole_with_its_parameters(lab):
    def execute(self, requests):
        return [kit.call("ones", 10_000, parameters={"k": np.int32(3)}).exec()]

    response = lab.load(execute).infer({"X": np.array([0])})
    assert (response.outputs["Y"].sum(), response.parameters) == (10_000, {"k": 3})


def test_calls_work_from_initialize_threads_and_the_models_own_event_loops(lab):
    def initialize(self, args):
        self.early = len(kit.result(kit.call("ones", 5).exec()))

    def execute(self, requests):
        from concurrent.futures import ThreadPoolExecutor

        async def gathered():
            responses = await asyncio.gather(*(kit.call("ones", n).async_exec() for n in (1, 2)))
            return [len(kit.result(response)) for response in responses]

        def work(size):
            if size % 2:
                return sum(asyncio.run(gathered())) - 3 + size
            return len(kit.result(kit.call("ones", size).exec()))

        with ThreadPoolExecutor(8) as pool:
            return [kit.reply(self.early, *asyncio.run(gathered()), *pool.map(work, range(1, 200)))]

    assert lab.load(initialize, execute)(0) == [5, 1, 2, *range(1, 200)]


def test_async_iteration_and_a_call_that_is_given_up(lab, ones):
    async def execute(self, requests):
        try:
            await asyncio.wait_for(kit.call("ones", 0, request_id="slow").async_exec(), 0.3)
        except asyncio.TimeoutError:  # noqa: UP041
            responses = await kit.call("counter", 100, 1).async_exec(decoupled=True)
            return [kit.reply(*[kit.result(r)[0] async for r in responses if r.output_tensors()])]

    assert lab.load(execute)(0) == list(range(100))
    assert ones.wait_for("slow", 2)[1] == "cancelled"


@pytest.mark.parametrize("way", ["cancel", "drop"])
def test_an_unread_iterator_holds_back_its_model_until_it_is_given_up(lab, counter, way):
    def execute(self, requests):
        way = requests[0].request_id()
        responses = kit.call("counter", 10**9, 1, request_id=way).exec(decoupled=True)
        next(responses)
        kit.wait_at("go")
        if way == "cancel":
            responses.cancel()
            return [list(responses)[-1]]
        return [kit.reply(0)]

    model = lab.load(execute)
    call = model.submit(0, id=way)
    counter.wait_for(way, 16)
    time.sleep(0.2)
    assert len(counter.notes(way)) <= 17
    model.open("go")
    if way == "cancel":
        with refused(code=Code.CANCELLED):
            call.result()
    wait_until(lambda: way in counter.notes("cancelled"))


def test_streams_that_are_written_together_can_be_read_in_turn(lab):
    def execute(self, requests):
        streams = [kit.call("counter", 100, 3).exec(decoupled=True) for _ in range(3)]
        values = [kit.result(r)[0] for stream in streams for r in stream if r.output_tensors()]
        return [kit.reply(*values)]

    assert lab.load(execute).submit(0).result(30) == list(range(100)) * 3


@pytest.mark.parametrize("caller", ["main", "thread"])
def test_cancelling_a_request_cancels_its_call(lab, ones, caller):
    def execute(self, requests):
        (request,) = requests

        def work():
            request.get_response_sender().send(kit.reply(0))
            kit.call("ones", 0, request_id=request.request_id()).exec()

        if request.request_id() == "main":
            work()
        else:
            threading.Thread(target=work).start()

    stream = lab.load(execute, DECOUPLED).stream(0, id=caller)
    next(stream)
    ones.wait_for(caller)
    stream.close()
    assert ones.wait_for(caller, 2)[1] == "cancelled"


def test_a_dead_workers_calls_are_cancelled(lab, ones):
    def execute(self, requests):
        kit.note("pid", os.getpid())
        kit.call("ones", 0, request_id="orphan").exec()

    model = lab.load(execute)
    call = model.submit(0)
    ones.wait_for("orphan")
    psutil.Process(int(model.notes("pid")[0])).kill()
    with refused("SIGKILL"):
        call.result()
    assert ones.wait_for("orphan", 2)[1] == "cancelled"


def test_discarded_results_reuse_the_same_memory(lab):
    def execute(self, requests):
        results = (kit.result(kit.call("ones", 100_000).exec()) for _ in range(100))
        return [kit.reply(len({array.ctypes.data for array in results}))]

    assert lab.load(execute)(0)[0] <= 3


def test_a_model_loads_another_from_a_config_and_files(lab):
    def execute(self, requests):
        config = {
            "backend": "python",
            "input": [{"name": "X", "data_type": "TYPE_INT64", "dims": [1]}],
            "output": [{"name": "Y", "data_type": "TYPE_INT64", "dims": [1]}],
        }
        code = (kit.HERE / "child.txt").read_bytes()
        pb.load_model("child", json.dumps(config), {"file:1/model.py": code})
        response = kit.call("child", 4).exec()
        pb.unload_model("child")
        try:
            pb.load_model("absent")
        except pb.TritonModelException as error:
            return [
                kit.reply(*kit.result(response), pb.is_model_ready("child"), "absent" in str(error))
            ]

    child = """
import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", -requests[0].inputs()[0].as_numpy())])]
"""
    assert lab.load(execute, files={"child.txt": child})(0) == [-4, False, True]


def test_custom_metrics_outlast_a_crash_and_go_with_the_model(lab):
    def initialize(self, args):
        kinds = pb.MetricFamily
        self.parcels = kinds("parcels_total", "Parcels", kinds.COUNTER).Metric({"depot": 'a"b'})
        self.weights = kinds("weight", "Weight", kinds.HISTOGRAM).Metric({}, buckets=[1, 10])
        kinds("fleeting", "Dropped at once", kinds.GAUGE).Metric({}).set(1)

    def execute(self, requests):
        if kit.first(requests[0]) < 0:
            os._exit(1)
        self.parcels.increment(1)
        self.weights.observe(5)
        return [kit.reply(self.parcels.value())]

    model = lab.load(initialize, execute)
    assert model(0) == [1]
    with refused("code 1"):
        model(-1)
    assert model(0) == [2]
    page = lab.server.metrics()
    assert 'parcels_total{depot="a\\"b"} 2' in page
    assert 'weight_bucket{le="10"} 2' in page.replace('"10.0"', '"10"')
    assert "fleeting" not in page
    lab.unload_all()
    wait_until(lambda: "parcels_total" not in lab.server.metrics())
