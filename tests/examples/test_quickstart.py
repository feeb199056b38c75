from pathlib import Path

import numpy as np
import pytest

QUICKSTART = Path(__file__).parents[2] / "examples/quickstart"


@pytest.fixture(scope="module")
def infer(launch_for_module):
    server = launch_for_module(QUICKSTART)

    def infer(model, **rows):
        inputs = [
            {"name": name, "datatype": "FP32", "shape": [1, len(row)], "data": row}
            for name, row in rows.items()
        ]
        answer = server.request("POST", f"/v2/models/{model}/infer", json={"inputs": inputs})
        return {output["name"]: output["data"] for output in answer.json()["outputs"]}

    return infer


def test_softmax(infer):
    powers = np.exp([1, 2, 3])
    assert infer("softmax", logits=[1, 2, 3])["probabilities"] == pytest.approx(
        powers / sum(powers)
    )


def test_add_sub(infer):
    answer = infer("add_sub", a=[1, 2, 3, 4], b=[1, 1, 1, 1])
    assert answer == {"sum": [2, 3, 4, 5], "difference": [0, 1, 2, 3]}
