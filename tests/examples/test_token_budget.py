import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.onnx_backend.graphs import graph
from tests.support.repository import parameter, write_model

STRATEGY = Path(__file__).parents[2] / "examples/token_budget/batchstrategy.py"
# Each token is answered with the number of tokens in its batch.
COUNTER = """g (int64[n,m] input_ids) => (int64[n,m] tokens) {
    size = Size(input_ids)
    tokens = Add(input_ids, size)
}"""


def test_no_batch_passes_the_cap_unless_one_request_does(launch, tmp_path):
    batching = "max_batch_size: 64 dynamic_batching { max_queue_delay_microseconds: 1000000 }"
    cap = parameter("max_batch_tokens", 20)
    shutil.copy(STRATEGY, write_model(tmp_path, "m", batching, cap, files=graph(COUNTER)))
    server = launch(tmp_path)

    def tokens_in_its_batch(length):
        ids = {"name": "input_ids", "datatype": "INT64", "shape": [1, length], "data": [0] * length}
        answer = server.request("POST", "/v2/models/m/infer", json={"inputs": [ids]})
        return answer.json()["outputs"][0]["data"][0]

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(tokens_in_its_batch, [8] * 8)) == 16
    assert tokens_in_its_batch(30) == 30
