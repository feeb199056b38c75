import numpy as np

from tests.support.repository import gives, takes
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
