"""The benchmarks' own client counts right answers, and stops at any other."""

import pytest

from benchmarks.repository import BATCHING, add_python_model, scratch, tensors
from benchmarks.servers import serve
from benchmarks.varied import PROTOCOLS, BadAnswer, Varied

# Shorter than a run, so that each connection starts its header blocks again.
POOL = 200


@pytest.fixture(scope="module", params=["direct", "aio"])
def server(request):
    with scratch() as repository:
        add_python_model(repository, "identity", "identity", BATCHING, tensors("-1"))
        source = add_python_model(repository, "wrong", "identity", BATCHING, tensors()) / "model.py"
        source.write_text(source.read_text().replace('"y", x', '"y", x + 1'))
        with serve(repository, f"--grpc-transport={request.param}") as running:
            yield running


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("concurrency", [1, 10])
def test_it_sends_what_the_server_counts(server, protocol, concurrency):
    before = server.successes("identity")
    found = Varied("identity", protocol, concurrency, pool_size=POOL).send(server, 250)
    assert server.successes("identity") - before == 250
    assert 0 < found.p50_us <= found.p99_us


def test_it_goes_on_past_the_flow_control_windows(server):
    before = server.successes("identity")
    Varied("identity", "grpc", 64, shapes=((1, 4000),), pool_size=POOL).send(server, 2000)
    assert server.successes("identity") - before == 2000


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("model", "complaint"), [("absent", "absent"), ("wrong", "wrong answer")])
def test_it_stops_at_an_error_or_a_wrong_answer(server, protocol, model, complaint):
    with pytest.raises(BadAnswer, match=complaint):
        Varied(model, protocol, pool_size=POOL).measure(server, 0.05)
