"""Requests of different lengths in one batch, and requests that are too large for one."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.scheduling.rig import DECOUPLED, echo, instances, row, value_of
from tests.scheduling.simulation import Simulation
from tests.support.repository import gives, parameter, takes
from tests.support.waiting import wait_until
from tritoncore import Code, ServingError

BATCHING = "dynamic_batching {}"
PAD, CUT = parameter("tritoncore.pad", "IN=-7"), parameter("tritoncore.cut_back", "OUT")
SPLIT = parameter("tritoncore.split_requests", "true")
PADDED = {"has_lengths": True, "is_padded": True}


def on_a_cpu(tokens):
    return 2 + 0.1 * tokens + 0.05 * max(tokens - 512, 0)


def on_a_gpu(tokens):
    return 8 + 0.002 * tokens


@pytest.mark.parametrize(("model", "least_rate"), [(on_a_cpu, 120), (on_a_gpu, 1300)])
@pytest.mark.parametrize("seed", range(2))
def test_log_normal_lengths_are_padded_little_and_none_starves(model, least_rate, seed):
    counts = Counter()
    simulation = Simulation.tuned(model, seed=seed, counts=counts, **PADDED)
    simulation.draw_length = lambda: min(int(simulation.chance.lognormvariate(3.8, 0.8)) + 1, 512)
    found = simulation.callers(128, 10 if model is on_a_cpu else 3)
    assert found.rate > least_rate
    assert counts["padding"] < 0.25 * counts["work"]
    # Each batch has the oldest request that was waiting.
    heads = [batch[0].n for batch in simulation.batches]
    assert heads == sorted(heads)
    assert all(batch[0].n == min(item.n for item in batch) for batch in simulation.batches)


@pytest.mark.parametrize("seed", range(3))
def test_each_caller_gets_what_it_would_have_got_alone(rig, seed):
    def model(inputs):
        shapes.append(inputs["IN"].shape)
        return {"OUT": inputs["IN"] * 2, "SUM": (inputs["IN"] + 7).sum(1, np.int32)[:, None]}

    shapes, chance = [], random.Random(seed)
    total = gives("SUM", "INT32", [1])
    rig.model("m", BATCHING, PAD, CUT, total, max_batch=8, run=lambda batch: batch.run(model))
    rig.start()
    rig.occupy("m")
    sent = [
        np.full((chance.randint(1, 3), chance.choice([1, 20, 21, 23, 90, 100])), n, np.int32)
        for n in range(1, 30)
    ]
    readers = [rig.send("m", {"IN": array}) for array in sent]
    rig.open_all()
    for array, reader in zip(sent, readers, strict=True):
        outputs = reader.read().outputs
        assert outputs["OUT"].tolist() == (2 * array).tolist()
        assert outputs["SUM"].tolist() == (array + 7).sum(1, keepdims=True).tolist()
    work = sum(array.size for array in sent) + 1
    assert work < sum(rows * length for rows, length in shapes) <= 1.25 * work
    assert len(shapes) < 16


def test_strings_and_inner_axes_are_padded_and_a_retry_is_not(rig):
    def run(requests):
        seen.append([request.inputs["TEXT"].tolist() for request in requests])
        if len(requests) > 1:
            raise ServingError("no")
        echo(requests)

    seen = []
    config = parameter("tritoncore.pad", "TEXT=<pad>"), parameter("tritoncore.retry_singly", "1")
    rig.model("m", BATCHING, takes("TEXT", "STRING", [1, -1]), *config, max_batch=2, run=run)
    rig.start()

    def inputs(value, count):
        return {"IN": row(value), "TEXT": np.full((1, 1, count), b"a", object)}

    rig.close("m", 0)
    rig.send("m", inputs(0, 1))
    wait_until(lambda: rig.started("m"))
    readers = [rig.send("m", inputs(count, count)) for count in (3, 4)]
    rig.open_all()
    assert [reader.values() for reader in readers] == [[3], [4]]
    short, long = [[[b"a"] * 3]], [[[b"a"] * 4]]
    assert seen[1:] == [[[[[b"a"] * 3 + [b"<pad>"]]], long], [short], [long]]


def test_an_output_that_does_not_follow_its_input_is_an_error(rig):
    def run(requests):
        for request in requests:
            request.respond({"OUT": row(1, 2)})

    rig.model("m", BATCHING, PAD, CUT, max_batch=2, run=run)
    rig.start()
    rig.occupy("m")
    short, _ = (rig.send("m", {"IN": row(*[1] * count)}) for count in (9, 10))
    rig.open_all()
    assert "does not follow 'IN', padded to 10" in short.error().message


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ([BATCHING, parameter("tritoncore.pad", "INN=0")], "names no input 'INN'"),
        ([BATCHING, parameter("tritoncore.pad", "IN")], "'' is not a value of TYPE_INT32"),
        ([BATCHING, parameter("tritoncore.pad", "IN=9999999999")], "is not a value"),
        ([BATCHING, takes("X", "FP32", [2]), parameter("tritoncore.pad", "X=0")], "dims \\[2\\]"),
        ([BATCHING, PAD, parameter("tritoncore.cut_back", "OUT=X")], "follows no padded input"),
        ([BATCHING, CUT], "follows no padded input"),
        ([PAD, CUT], "only batches are padded"),
        ([SPLIT, DECOUPLED], "cannot be split"),
        ([SPLIT, "sequence_batching {}"], "cannot be split"),
    ],
)
def test_mistakes_fail_the_load(rig, config, words):
    rig.model("m", *config, max_batch=4)
    rig.start(model_control_mode="explicit")
    with pytest.raises(ServingError, match=words):
        rig.server.load_model("m")


def test_an_output_that_may_keep_its_padding_is_warned_about(rig, caplog):
    rig.model("m", BATCHING, PAD, max_batch=4)
    rig.start()
    assert "may get padding in the output 'OUT'" in caplog.text


STRATEGY = """
from tritoncore.backend import hookimpl

@hookimpl
def tritoncore_batch_measure(model):
    return lambda request: (request.parameters["voice"], 10)
"""


def test_a_measure_keeps_requests_with_different_keys_apart(rig):
    rig.model("m", BATCHING, max_batch=4)
    (rig.folder / "m/batchstrategy.py").write_text(STRATEGY)
    rig.start()
    rig.occupy("m", parameters={"voice": 0})
    readers = [rig.send("m", n, parameters={"voice": n % 2}) for n in range(1, 6)]
    with pytest.raises(ServingError, match=r"could not measure the request: .*voice"):
        rig.send("m", 9)
    rig.open_all()
    assert all(reader.values() for reader in readers)
    assert rig.batches["m"] == [[0], [1, 3, 5], [2, 4]]
    assert rig.on_loop(lambda engine: engine.runtime.budget.held) == 0


def many(count):
    return {"IN": np.arange(count, dtype=np.int32).reshape(-1, 1)}


@pytest.mark.parametrize("config", ["", BATCHING, instances(3)])
def test_a_large_request_is_split_and_joined_and_counts_once(rig, config):
    rig.model("m", SPLIT, config, max_batch=4)
    rig.start()
    assert rig.send("m", many(41)).read().outputs["OUT"].tolist() == many(41)["IN"].tolist()
    assert rig.metric("nv_inference_request_success", "m") == 1
    assert rig.metric("nv_inference_count", "m") == 41


def test_other_requests_get_in_between(rig):
    rig.model("m", SPLIT, max_batch=4)
    rig.start()
    rig.close("m", 0)
    large, small = rig.send("m", many(20)), rig.send("m", 99)
    rig.open_all()
    assert (large.values(), small.values()) == ([0], [99])
    assert rig.started("m") == [0, 4, 99, 8, 12, 16]


@pytest.mark.parametrize("reason", ["BACKEND", "CANCELED", "REJECTED"])
def test_a_split_request_that_ends_early_leaves_nothing(rig, reason):
    def run(requests):
        if value_of(requests[0]) == 0:
            raise ServingError("no", Code.INVALID_ARGUMENT)
        echo(requests)

    size = 1 if reason == "REJECTED" else 0
    queue = f"dynamic_batching {{ default_queue_policy {{ max_queue_size: {size} }} }}"
    rig.model("m", SPLIT, queue, max_batch=4, run=run)
    rig.start()
    rig.occupy("m", 50)
    if reason == "REJECTED":
        with pytest.raises(ServingError, match="Exceeds maximum queue size"):
            rig.send("m", many(40))
    else:
        reader = rig.send("m", many(40))
        if reason == "CANCELED":
            reader.cancel()
        rig.open_all()
        assert reader.error().code is (Code.CANCELLED if "CAN" in reason else Code.INVALID_ARGUMENT)
    rig.open_all()
    wait_until(lambda: rig.on_loop(lambda engine: engine.runtime.budget.held) == 0)
    assert (rig.pending("m"), rig.metric("nv_inference_request_failure", "m", reason)) == (0, 1)
    assert len(rig.started("m")) <= 3
