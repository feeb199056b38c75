import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.metrics.records import new_metrics, samples, values
from tritoncore.errors import ServingError


@pytest.fixture
def metrics():
    return new_metrics()


def test_each_kind_reaches_the_page_under_its_own_name(metrics):
    metrics.family("parcels", "Sent\nout", "counter").metric({"to": 'a"b'}).increment(2.5)
    metrics.family("depth", "", "gauge").metric({}).set(-math.inf)
    weights = metrics.family("weight", "", "histogram").metric({}, [1, 10])
    for weight in (1, 5, 50):
        weights.observe(weight)
    assert samples(metrics, "parcels") == [({"to": 'a"b'}, 2.5)]
    assert values(metrics, "depth") == [-math.inf]
    assert values(metrics, "weight_bucket", "le") == {"1": 1, "10": 2, "+Inf": 3}
    assert values(metrics, "weight_sum") == [56]
    assert b"# HELP parcels Sent\\nout\n# TYPE parcels counter\n" in metrics.render()


def test_series_is_shared_until_its_last_handle_closes(metrics):
    families = [metrics.family("parcels", "", "counter") for _ in range(2)]
    first = families[0].metric({"a": "1", "b": "2"})
    second = families[1].metric({"b": "2", "a": "1", "c": ""})
    first.increment(1)
    for closing in (first, first, families[0], families[0]):
        closing.close()
    assert second.value() == 1
    assert values(metrics, "parcels") == [1]
    families[1].close()
    assert metrics.render() == b""
    with pytest.raises(ServingError, match="closed"):
        second.increment(1)
    assert metrics.family("parcels", "", "gauge").metric({}).value() == 0


def test_threads_lose_no_increment(metrics):
    def work(_):
        counter = metrics.family("parcels", "", "counter").metric({})
        for _ in range(2000):
            counter.increment(1)
        metrics.render()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
    assert values(metrics, "parcels") == [16000]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("two words", "gauge", "not a metric name"),
        ("line\n", "gauge", "not a metric name"),
        ("nv_inference_count", "counter", "server's own"),
        ("nv_gpu_utilization", "gauge", "server's own"),
        ("weight", "gauge", "already exists as a histogram"),
        ("weight_sum", "gauge", "clashes"),
        ("fine", "summary", "kind"),
    ],
)
def test_family_that_would_spoil_the_page_is_refused(metrics, name, kind, message):
    metrics.family("weight", "", "histogram")
    with pytest.raises(ServingError, match=message):
        metrics.family(name, "", kind)


@pytest.mark.parametrize(
    ("kind", "misuse", "message"),
    [
        ("counter", lambda family: family.metric({}).increment(-1), "only go up"),
        ("counter", lambda family: family.metric({}).increment(math.nan), "only go up"),
        ("counter", lambda family: family.metric({}).set(1), "does not support set"),
        ("gauge", lambda family: family.metric({}).observe(1), "does not support observe"),
        ("gauge", lambda family: family.metric({}, [1]), "cannot have buckets"),
        ("gauge", lambda family: family.metric({"a-b": ""}), "label named"),
        ("gauge", lambda family: family.metric({"a": 1}), "must be a string"),
        ("histogram", lambda family: family.metric({}), "needs buckets"),
        ("histogram", lambda family: family.metric({}, [1, 1]), "increasing"),
        ("histogram", lambda family: family.metric({"le": "1"}, [1]), "label named"),
        ("histogram", lambda family: family.metric({}, [1]).value(), "does not support value"),
    ],
)
def test_misuse_is_refused(metrics, kind, misuse, message):
    with pytest.raises(ServingError, match=message):
        misuse(metrics.family("parcels", "", kind))
