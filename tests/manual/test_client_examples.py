"""What the examples of Triton's client library rely on, down to the words that they match."""

from importlib import import_module

import numpy as np
import pytest
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from tests.support.repository import write_model

UNKNOWN = "^(\\[.*?\\] )?Request for unknown model"


@pytest.fixture(scope="module")
def server(launch_for_module, tmp_path_factory):
    a, b, total = (helper.make_tensor_value_info(n, TensorProto.INT32, ["n", 16]) for n in "ABC")
    graph = helper.make_graph([helper.make_node("Add", ["A", "B"], ["C"])], "add", [a, b], [total])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    models = tmp_path_factory.mktemp("models")
    for name in ("simple", "other"):
        files = {"model.onnx": model.SerializeToString()}
        write_model(models, name, "max_batch_size: 8", files=files)
    return launch_for_module(models, "--model-control-mode=explicit", "--load-model=*")


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    library = import_module(f"tritonclient.{request.param}")
    with library.InferenceServerClient(getattr(server, request.param)) as client:
        row = np.arange(16, dtype=np.int32)[None]
        client.inputs = [
            library.InferInput(name, [1, 16], "INT32").set_data_from_numpy(row) for name in "AB"
        ]
        client.form = {"as_json": True} if request.param == "grpc" else {}
        client.load_model("simple")
        yield client


def test_health_metadata_and_inference(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("simple")
    assert client.get_server_metadata(**client.form)["name"] == "triton"
    assert client.get_model_metadata("simple", **client.form)["name"] == "simple"
    result = client.infer("simple", client.inputs, headers={"test": "1"})
    assert result.as_numpy("C").tolist() == [list(range(0, 32, 2))]
    assert len(client.get_inference_statistics("simple", **client.form)["model_stats"]) == 1


def test_model_control(client):
    with pytest.raises(InferenceServerException, match="failed to load"):
        client.load_model("simple", config='"parameters": {')
    client.load_model("simple", config='{"max_batch_size":"16"}')
    config = client.get_model_config("simple", **client.form)
    assert config.get("config", config)["max_batch_size"] == 16
    client.unload_model("simple")
    assert not client.is_model_ready("simple")
    with pytest.raises(InferenceServerException, match="failed to poll from model repository"):
        client.load_model("absent")


@pytest.mark.parametrize(("name", "version"), [("absent", ""), ("simple", "3"), ("other", "")])
def test_every_route_refuses_an_unknown_model_in_tritons_words(server, client, name, version):
    client.unload_model("other")
    calls = [
        lambda: client.infer(name, client.inputs, version),
        lambda: client.get_model_metadata(name, version),
        lambda: client.get_model_config(name, version),
        lambda: client.get_inference_statistics(name, version),
        *([] if version else [lambda: client.get_trace_settings(name)]),
    ]
    for call in calls:
        with pytest.raises(InferenceServerException, match=UNKNOWN):
            call()
    path = f"/v2/models/{name}" + f"/versions/{version}" * bool(version)
    for route in ("generate", "generate_stream"):
        error = server.request("POST", f"{path}/{route}", json={}).json()["error"]
        assert error.startswith("Request for unknown model")
