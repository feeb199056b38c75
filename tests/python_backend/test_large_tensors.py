"""Tensors that are too large to copy on the server's loop."""

import os
import signal
import threading

import numpy as np
import psutil
import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import DECOUPLED, STRINGS, many_strings
from tests.support.waiting import TIMEOUT, wait_until

LARGE = np.arange(1 << 20)


@pytest.fixture
def copy_gate(monkeypatch):
    """Holds each copy on its thread until `opened` is set."""
    reached, opened, copy = threading.Event(), threading.Event(), np.copyto

    def gated_copy(*arguments):
        reached.set()
        assert opened.wait(TIMEOUT)
        copy(*arguments)

    monkeypatch.setattr(np, "copyto", gated_copy)
    yield reached, opened
    opened.set()


def total():
    def execute(self, requests):
        return [kit.reply(kit.given(request).sum(), os.getpid()) for request in requests]

    return execute


def send_large(lab, model):
    return lab.pool.submit(lambda: model.infer({"X": LARGE}).outputs["Y"].tolist())


def test_other_models_answer_during_the_copy(lab, copy_gate):
    reached, opened = copy_gate
    model, other = lab.load(total()), lab.load(total())
    answer = send_large(lab, model)
    assert reached.wait(TIMEOUT)
    assert other(1, 2)[0] == 3
    assert not answer.done()
    opened.set()
    assert answer.result()[0] == LARGE.sum()


def test_a_batch_goes_to_the_next_worker_if_its_own_dies_during_the_copy(lab, copy_gate):
    reached, opened = copy_gate
    model = lab.load(total())
    old = model(0)[1]
    answer = send_large(lab, model)
    assert reached.wait(TIMEOUT)
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(old))
    opened.set()
    value, new = answer.result()
    assert (value, new != old) == (LARGE.sum(), True)


def test_large_and_small_responses_of_a_call_keep_their_order(lab):
    def produce():
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for number in range(12):
                sender.send(kit.answer(np.full(1 if number % 3 else 1 << 20, number)))
            sender.send(flags=kit.FINAL)

        return execute

    def execute(self, requests):
        responses = kit.call("producer", 0).exec(decoupled=True)
        arrays = [kit.result(each) for each in responses if each.output_tensors()]
        return [kit.reply(*[array.mean() for array in arrays])]

    lab.load(produce(), "model_transaction_policy { decoupled: true }", name="producer")
    assert lab.load(execute)(0) == list(range(12))


def test_many_strings_cross_in_requests_streams_and_calls(lab):
    def turn():
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            sender.send(kit.answer(kit.given(requests[0]).T))
            sender.send(flags=kit.FINAL)

        return execute

    def execute(self, requests):
        (request,) = requests
        call = pb.InferenceRequest(model_name=request.request_id(), inputs=request.inputs())
        return [next(call.exec(decoupled=True))]

    callee = lab.load(turn(), DECOUPLED, signature=STRINGS)
    caller = lab.load(execute, signature=STRINGS)
    for sent in many_strings():
        answer = caller.infer({"X": sent}, id=callee.name).outputs["Y"]
        np.testing.assert_array_equal(answer, sent.T, strict=True)
