"""Shortcuts for the tests' hosted models. Each has a copy, and so gates of its own."""

import os
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def first(request):
    return int(request.inputs["X"].flat[0])


def values(*numbers):
    return {"Y": np.array(numbers, np.int64)}


def note(topic, text=""):
    with (HERE / f"{topic}.notes").open("a") as notes:
        notes.write(f"{text}\n")


def is_open(gate):
    return (HERE / f"{gate}.gate").exists()


def wait_at(gate, unless=lambda: False):
    note(gate, os.getpid())
    while not is_open(gate) and not unless():
        time.sleep(0.005)
