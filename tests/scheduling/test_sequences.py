import random

import numpy as np
import pytest

from tests.scheduling.rig import DECOUPLED, instances, row, value_of
from tests.support.repository import parameter
from tests.support.waiting import wait_until
from tritoncore import Code, ServingError

START, END = {"sequence_start": True}, {"sequence_end": True}
READY = """control_input {
  name: "READY" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0, 1] }
}"""


def batching(*parts, idle_us=60_000_000):
    return f"sequence_batching {{ max_sequence_idle_microseconds: {idle_us} {' '.join(parts)} }}"


def state(dims, initial):
    return f"""state {{
      input_name: "PAST" output_name: "PRESENT" data_type: TYPE_INT32 dims: {dims}
      initial_state {{ name: "first" data_type: TYPE_INT32 {initial} }}
    }}"""


GROWING = state([-1], "dims: [0] zero_data: true")


def remember(requests):
    def model(inputs):
        present = np.concatenate([inputs["PAST"], inputs["IN"]], axis=1)
        return {"PRESENT": present, "OUT": present.sum(axis=1, keepdims=True, dtype=np.int32)}

    requests.run(model)


@pytest.mark.parametrize("strategy", ["direct {}", "oldest { max_candidate_sequences: 3 }"])
@pytest.mark.parametrize("seed", range(4))
def test_growing_state_stays_with_its_sequence_through_random_interleavings(rig, strategy, seed):
    rig.model("m", instances(2), batching(strategy, GROWING), max_batch=3, run=remember)
    rig.start()
    chance = random.Random(seed)
    left = {key: chance.randint(1, 8) for key in [*range(1, 9), "a", "b"]}
    totals, expected = {}, []
    while left:
        key, value = chance.choice(list(left)), chance.randint(1, 99)
        left[key] -= 1
        flags = {"sequence_start": key not in totals, "sequence_end": not left[key]}
        totals[key] = totals.get(key, 0) + value
        expected.append((rig.send("m", value, sequence_id=key, **flags), totals[key]))
        if not left[key]:
            del left[key]
    assert [reader.values() for reader, _ in expected] == [[total] for _, total in expected]
    assert all(list(reader.responses[0].outputs) == ["OUT"] for reader, _ in expected)


def test_initial_state_comes_from_a_file_and_again_at_each_start(rig):
    folder = rig.model("m", batching(state([-1], 'dims: [2] data_file: "seed"')), run=remember)
    (folder / "initial_state").mkdir()
    (folder / "initial_state/seed").write_bytes(row(100, 200).tobytes())
    rig.start()
    flags = START, {}, START | END
    assert [rig.send("m", 1, sequence_id=1, **f).values() for f in flags] == [[301], [302], [301]]


def test_direct_keeps_each_sequence_in_its_row(rig):
    seen = []

    def run(requests):
        seen.append([int(request.inputs["READY"].item()) for request in requests])
        requests.scatter({"OUT": requests.gather()["IN"]})

    rig.model("m", batching("direct {}", READY), max_batch=3, run=run)
    rig.start()
    for key in (1, 2, 3):
        assert rig.send(
            "m", key, sequence_id=key, **START | (END if key == 3 else {})
        ).values() == [key]
    assert seen == [[1], [0, 1], [0, 0, 1]]
    assert rig.metric("nv_inference_count", "m") == 3


def test_a_late_request_is_told_of_the_idle_timeout_and_the_start_flag(rig):
    rig.model("m", batching(idle_us=1000))
    rig.start()
    rig.send("m", 1, sequence_id=1, **START).values()
    assert rig.send("m", 2, sequence_id=2, **START | END).values() == [2]
    with pytest.raises(ServingError, match=r"max_sequence_idle_microseconds.*START"):
        rig.send("m", 1, sequence_id=1)


def test_a_lost_instance_fails_its_own_sequences_only(rig):
    rig.model("m", instances(2), batching(GROWING), run=remember)
    rig.start()
    for key in (1, 2):
        rig.send("m", 10, sequence_id=key, **START).values()
    backlog = rig.send("m", 5, sequence_id=3, **START | END)
    health = rig.contexts["m"][0].health
    health.down("crashed")
    outcomes = []
    for key in (1, 2):
        try:
            outcomes.append(rig.send("m", 1, sequence_id=key).values())
        except ServingError as error:
            outcomes.append("lost its state" in error.message)
    assert sorted(outcomes, key=str) == [True, [11]]
    health.up()
    assert backlog.values() == [5]


def test_cancelling_a_request_ends_what_follows_it_up_to_the_next_start(rig):
    rig.model("m", batching(GROWING), run=remember)
    rig.start()
    rig.occupy("m", sequence_id=1, **START)
    kept, cancelled, dependent = (rig.send("m", n, sequence_id=1) for n in (1, 2, 3))
    fresh = rig.send("m", 4, sequence_id=1, **START | END)
    cancelled.cancel()
    assert (cancelled.error().code, dependent.error().code) == (Code.CANCELLED, Code.CANCELLED)
    rig.open_all()
    assert (kept.values(), fresh.values(), rig.pending("m")) == ([1], [4], 0)


def test_iterative_requests_share_batches_until_each_is_done(rig):
    left = {}

    def run(requests):
        for request in requests:
            number = left.pop(request.sequence_id, value_of(request))
            if number > 1:
                left[request.sequence_id] = number - 1
                request.send({"OUT": row(number)})
                request.reschedule()
            else:
                request.respond({"OUT": row(number)})

    rig.model("m", DECOUPLED, batching("iterative_sequence: true oldest {}"), max_batch=2, run=run)
    rig.start()
    long, short = rig.occupy("m", 4), rig.send("m", 2)
    rig.open_all()
    assert (long.values(), short.values()) == ([4, 3, 2, 1], [2, 1])
    assert [sorted(batch) for batch in rig.batches["m"]] == [[4], [2, 4], [2, 4], [4]]


def test_a_live_sequence_finishes_on_the_copy_that_began_it(rig):
    rig.model("m", batching(GROWING), run=remember)
    rig.start(model_control_mode="explicit", load_model=["m"])
    rig.send("m", 10, sequence_id=1, **START).values()
    rig.model("m", batching(GROWING), parameter("edition", 2))
    loading = rig.on_loop(lambda engine: engine.loop.create_task(engine.load_model("m")))
    wait_until(lambda: "edition" in rig.server.model_config("m")["parameters"])
    assert rig.send("m", 1, sequence_id=2, **START | END).values() == [1]
    assert rig.send("m", 1, sequence_id=1, **END).values() == [11]
    wait_until(loading.done)


def test_an_id_that_is_not_text_is_refused_and_takes_no_slot(rig):
    control = "control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING }"
    rig.model("m", batching(f'control_input {{ name: "ID" {control} }}'))
    rig.start()
    with pytest.raises(ServingError, match="does not fit"):
        rig.send("m", 1, sequence_id="\ud800", **START)
    assert rig.send("m", 1, sequence_id="é", **START | END).values() == [1]


def test_a_late_output_does_not_reach_the_state_of_a_sequence_that_began_again(rig):
    rig.model("m", instances(2), batching(GROWING), run=remember)
    rig.start()
    late = rig.occupy("m", 100, sequence_id=1, **START)
    again = rig.send("m", 1, sequence_id=1, **START)
    late.call.execution.instance.down("lost")
    assert again.values() == [1]
    rig.open_all()
    late.values()
    assert rig.send("m", 1, sequence_id=1, **END).values() == [2]
