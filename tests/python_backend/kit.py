"""Shortcuts for the tests' models. It is copied beside each model.py."""

import os
import time
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
HERE = Path(__file__).parent


def given(request):
    return pb.get_input_tensor_by_name(request, "X").as_numpy()


def first(request):
    return int(given(request).flat[0])


def reply(*values):
    return answer(np.array(values, np.int64))


def answer(array):
    return pb.InferenceResponse([pb.Tensor("Y", array)])


def result(response):
    if response.has_error():
        raise pb.TritonModelException(response.error())
    return pb.get_output_tensor_by_name(response, "Y").as_numpy()


def call(model, *values, **options):
    inputs = [pb.Tensor("X", np.array(values, np.int64))]
    return pb.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=["Y"], **options
    )


def note(topic, text=""):
    with (HERE / f"{topic}.notes").open("a") as notes:
        notes.write(f"{text}\n")


def is_open(gate):
    return (HERE / f"{gate}.gate").exists()


def wait_at(gate, unless=lambda: False):
    note(gate, os.getpid())
    while not is_open(gate) and not unless():
        time.sleep(0.005)
