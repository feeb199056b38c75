"""Cases over the double that need no log of the driver's, so they also run on a real card.

They take a `server` that is a `TensorRtSession`.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.repository import gives, parameter, takes
from tests.tensorrt_backend.plans import GRAPHS, plan, rows, stateful_plan

PLACES = ["shared", "server"]


def load_stateful(server, strategy, *config):
    state = """state {
      input_name: "WAS" output_name: "NOW" data_type: TYPE_FP32 dims: [3]
      initial_state { name: "zeros" data_type: TYPE_FP32 dims: [3] zero_data: true }
    }"""
    return server.load_plan(
        stateful_plan(),
        "max_batch_size: 4",
        takes("X", "FP32", [3]),
        gives("Y", "FP32", [3]),
        f"sequence_batching {{ {strategy} {state} }}",
        *config,
    )


def follow_sequence(server, name, number, steps):
    was = 0 * rows(1)
    for step in range(steps):
        x = rows(1) + 100 * number + step
        flags = {"sequence_start": step == 0, "sequence_end": step == steps - 1}
        answer = server.infer(name, {"sequence_id": number, **flags}, X=x)
        np.testing.assert_array_equal(answer["Y"], was)
        was = 2 * x


@pytest.mark.parametrize("config", ["", GRAPHS], ids=["plain", "graphs"])
def test_overlapping_batches_of_images_keep_their_own_rows(server, config):
    width = 3 * 224 * 224
    name = server.load_plan(plan(shape=(-1, width)), config)
    with ThreadPoolExecutor(8) as clients:
        list(clients.map(lambda n: server.doubles(name, rows(n % 8 + 1, width) + n), range(24)))


def test_concurrent_ensembles_of_graphs_keep_their_own_rows(server):
    name = server.load_chain(*(server.load_plan(plan(), GRAPHS) for _ in range(2)))

    def check(number):
        values = rows(number % 3 + 1) + number
        np.testing.assert_array_equal(server.infer(name, X=values)["Y"], 4 * values)

    with ThreadPoolExecutor(6) as clients:
        list(clients.map(check, range(24)))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("strategy", ["direct {}", "oldest { max_candidate_sequences: 4 }"])
def test_sequences_that_come_and_go_keep_their_own_state(server, strategy, place):
    name = load_stateful(server, strategy, parameter("tritoncore.process", place))
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda n: follow_sequence(server, name, n, n % 4 + 2), range(1, 11)))


def test_an_output_whose_size_depends_on_the_data(server):
    name = server.load_plan(plan("positives", shape=(-1,)), GRAPHS)
    assert server.config(name)["max_batch_size"] == 0
    for values, kept in [([1, -2, 3], [1, 3]), ([-1, -1, -1], []), ([5] * 8, [5] * 8)]:
        assert server.infer(name, X=np.float32(values))["Y"].tolist() == kept
