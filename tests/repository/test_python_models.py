"""The repository with the real Python backend, in a real server."""

import pytest

from tests.repository.harness import pipeline
from tests.support.repository import gives, takes, write_model
from tests.support.waiting import wait_until

TENSORS = takes("IN", "INT32", [1]), gives("OUT", "INT32", [1])
SCRIPT = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        {initialize}

    def execute(self, requests):
        {execute}
        value = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value + {amount})])]
"""
CALL = (
    "import numpy; given = [pb_utils.Tensor('IN', numpy.zeros(1, 'i4'))]; "
    "answer = pb_utils.InferenceRequest(model_name='{}', inputs=given, "
    "requested_output_names=['OUT']).exec(); "
    "assert not answer.has_error(), answer.error().message()"
)


def script(amount, initialize="pass", execute="pass"):
    return SCRIPT.format(amount=amount, initialize=initialize, execute=execute)


@pytest.fixture(scope="module")
def server(launch_for_module, tmp_path_factory):
    models, backends = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("backends")
    (backends / "custom").mkdir()
    (backends / "custom/model.py").write_text(script(5))
    write_model(models, "on_custom", 'backend: "custom"', *TENSORS)
    write_model(models, "by_runtime", 'backend: "custom" runtime: "model.py"', *TENSORS)
    scripts = {
        "helper": script(1),
        "needy": script(2, initialize="pb_utils.load_model('helper')"),
        "vain": script(0, initialize="pb_utils.load_model('vain')"),
        "shy": script(0, initialize="pb_utils.unload_model('shy')"),
        "hen": script(0, initialize="pb_utils.load_model('egg')"),
        "egg": script(0, initialize="pb_utils.load_model('hen')"),
        "part": script(0, initialize="pb_utils.load_model('whole')"),
        "asker": script(4, initialize=CALL.format("called")),
        "called": script(0),
        "echoing": script(0, initialize=CALL.format("echoing")),
        "quitter": script(3, execute="pb_utils.unload_model('quitter')"),
    }
    for name, text in scripts.items():
        write_model(models, name, 'backend: "python"', *TENSORS, files={"model.py": text})
    pipeline(models, "whole", "part")
    flags = "--model-control-mode=explicit", "--model-load-thread-count=1", "--load-on-demand=true"
    return launch_for_module(models, *flags, f"--backend-directory={backends}")


def load_and_infer(server, name):
    loaded = server.request("POST", f"/v2/repository/models/{name}/load")
    assert loaded.ok, loaded.text
    inputs = [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [0]}]
    answer = server.request("POST", f"/v2/models/{name}/infer", json={"inputs": inputs})
    assert answer.ok, answer.text
    return answer.json()["outputs"][0]["data"][0]


@pytest.mark.parametrize("name", ["on_custom", "by_runtime"])
def test_python_based_backend(server, name):
    assert load_and_infer(server, name) == 5


def test_model_loads_another_from_initialize(server):
    assert load_and_infer(server, "needy") == 2
    assert server.request("GET", "/v2/models/helper/ready").ok


def test_model_unloads_itself_from_execute(server):
    assert load_and_infer(server, "quitter") == 3
    gone = {"name": "quitter", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    wait_until(lambda: gone in server.request("POST", "/v2/repository/index").json())


@pytest.mark.parametrize(
    ("name", "cycle"),
    [
        ("vain", "vain -> vain"),
        ("echoing", "echoing -> echoing"),
        ("shy", "shy -> shy"),
        ("hen", "egg -> hen -> egg"),
        ("part", "whole -> part -> whole"),
        ("whole", "part -> whole -> part"),
    ],
)
def test_a_load_that_would_wait_for_itself_fails(server, name, cycle):
    assert cycle in server.request("POST", f"/v2/repository/models/{name}/load").json()["error"]


def test_model_calls_one_that_loads_on_demand_from_initialize(server):
    assert load_and_infer(server, "asker") == 4
