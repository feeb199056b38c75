"""`pb_utils` in the processes that a model starts."""

import json
import os
import sys
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client

import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import DECOUPLED, model_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets")

JOBS = """
import asyncio, itertools
import triton_python_backend_utils as pb
import kit

def call(model, value):
    pb.Logger.log_info(f"a child asks for {value}")
    assert pb.is_model_ready(model) and pb.get_model_dir() == str(kit.HERE)
    assert kit.call("absent", 1).exec().has_error()

    async def later():
        return await kit.call(model, value).async_exec()

    now, then = kit.call(model, *[value] * 10_000).exec(), asyncio.run(later())
    return int(kit.result(now)[-1] + kit.result(then)[0])

def read(model, count):
    stream = kit.call(model, 0).exec(decoupled=True)
    return sum(int(kit.result(each)[0]) for each in itertools.islice(stream, count))
"""


def pooled(lab, method):
    def execute(self, requests):
        import multiprocessing

        import jobs

        job, model, method = requests[0].request_id().split()
        with multiprocessing.get_context(method).Pool(2) as pool:
            work = [(model, int(value)) for value in kit.given(requests[0])]
            return [kit.reply(*pool.starmap(getattr(jobs, job), work))]

    model = lab.load(files={**model_files(execute), "jobs.py": JOBS})
    return lambda job, callee, *values: model(*values, id=f"{job} {callee.name} {method}")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pools_workers_call_models_and_log(lab, caplog, method):
    def execute(self, requests):
        return [kit.answer(-kit.given(request)) for request in requests]

    assert pooled(lab, method)("call", lab.load(execute), 1, 2, 3) == [-2, -4, -6]
    assert "a child asks for 3" in caplog.messages


def test_a_stream_is_read_in_a_child_and_cancelled_when_dropped(lab):
    def execute(self, requests):
        sender, number = requests[0].get_response_sender(), 0
        while not sender.is_cancelled():
            sender.send(kit.reply(number := number + 1))
        sender.send(flags=kit.FINAL)
        kit.note("ended")

    endless = lab.load(execute, DECOUPLED)
    assert pooled(lab, "fork")("read", endless, 4, 100) == [10, 5050]
    endless.wait_for("ended", 2)


def test_a_fork_counts_in_its_parents_metric_but_cannot_answer_for_it(lab):
    def initialize(self, args):
        self.family = pb.MetricFamily("forks", "", pb.MetricFamily.COUNTER)
        self.metric = self.family.Metric()

    def execute(self, requests):
        if (child := os.fork()) == 0:
            self.metric.increment(2)
            del self.metric, self.family
            try:
                requests[0].get_response_sender().send(kit.reply(-1))
            except pb.TritonModelException as error:
                kit.note("refusal", error)
            os._exit(0)
        os.waitpid(child, 0)
        return [kit.reply(self.metric.value())]

    model = lab.load(initialize, execute)
    assert model(0) + model(0) == [2, 4]
    assert "cannot be used in a fork" in model.notes("refusal")[0]


def test_a_process_without_the_key_is_not_served(lab):
    def execute(self, requests):
        raise ValueError(json.loads(os.environ["TRITONCORE_WORKER"])[0][1:])

    with pytest.raises(Exception, match="tritoncore-") as told:
        lab.load(execute)(0)
    address = "\0" + told.value.message.split("ValueError: ")[1].split()[0]
    with pytest.raises(AuthenticationError):
        Client(address, "AF_UNIX", authkey=b"another")
