import numpy as np

from tests.scheduling.rig import row
from tests.support.repository import gives, parameter, takes
from tritoncore import ServingError

CACHED = "response_cache { enable: true }"


def test_the_least_recently_used_response_goes_first(rig):
    rig.model("m", CACHED)
    rig.start(response_cache_bytes=10_000)
    for value in (1, 2, 1, 3, 1, 2):
        assert rig.send("m", {"IN": np.full((1, 1000), value, np.int32)}).values() == [value]
    assert rig.started("m") == [1, 2, 3, 2]


def test_shapes_and_parameters_are_part_of_the_key(rig):
    tensors = takes("IN", "INT32", [-1, -1]), gives("OUT", "INT32", [-1, -1])
    rig.model("m", CACHED, max_batch=0, tensors=tensors)
    rig.start(response_cache_bytes=10_000)
    for shape, parameters in [((2, 3), {}), ((3, 2), {}), ((2, 3), {"a": 1})] * 2:
        response = rig.server.infer("m", {"IN": np.ones(shape, "i4")}, parameters=parameters)
        assert response.outputs["OUT"].shape == shape
    assert len(rig.started("m")) == 3


def test_errors_are_not_kept(rig):
    rig.model("m", CACHED, run=lambda requests: requests[0].fail(ServingError("no")))
    rig.start(response_cache_bytes=10_000)
    assert [rig.send("m", 1).error().message for _ in range(2)] == ["no", "no"]
    assert rig.started("m") == [1, 1]


def test_a_large_request_is_cached_and_its_first_caller_cannot_change_the_entry(rig):
    rig.model("m", CACHED)
    rig.start(response_cache_bytes=1 << 20)
    for _ in range(2):
        array = np.ones((1, 100_000), np.int32)
        assert rig.send("m", {"IN": array}).values() == [1]
        array[:] = 0
    assert rig.started("m") == [1]


def cached_ensemble(rig, *step_config):
    rig.model("step", *step_config)
    rig.chain("inner", "step")
    rig.chain("whole", "inner")
    with (rig.folder / "whole/config.pbtxt").open("a") as config:
        config.write("\n" + CACHED)
    rig.start(response_cache_bytes=10_000, model_control_mode="explicit", load_model=["whole"])


def test_an_ensembles_entries_go_when_a_step_is_replaced(rig):
    cached_ensemble(rig)
    assert [rig.send("whole", 1).values() for _ in range(2)] == [[1], [1]]
    rig.model("step", parameter("edition", 2), run=lambda r: r[0].respond({"OUT": row(2)}))
    rig.server.load_model("step")
    assert (rig.send("whole", 1).values(), rig.started("step")) == ([2], [1, 1])


def test_a_sequence_through_an_ensemble_is_not_cached(rig):
    cached_ensemble(rig, "sequence_batching {}")
    for first in (True, False):
        rig.send("whole", 1, sequence_id=1, sequence_start=first, sequence_end=not first).values()
    assert rig.started("step") == [1, 1]
