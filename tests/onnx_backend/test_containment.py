"""Graphs and files that would end or stall a server that ran them in its own process."""

import platform
import shutil

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.onnx_backend.graphs import graph, parse, with_external_weights
from tests.support.process import is_healthy
from tests.support.repository import parameter, write_model
from tests.support.waiting import wait_until
from tritoncore_onnx import signature

DIVIDE = "g (int64[1] x, int64[1] by) => (int64[1] y) { y = Div(x, by) }"
NEGATE = "g (float[1] x) => (float[1] y) { y = Neg(x) }"
UNTIL_TEN = """g (float[SIZE] x) => (float[SIZE] y) <bool yes = {1}, float ten = {10}> {
    y = Loop("", yes, x) <body = step (int64 i, bool on, float[SIZE] sum)
                                   => (bool again, float[SIZE] next) {
        next = Add(sum, x)
        most = ReduceMax<keepdims=0>(next)
        again = Less(most, ten)
    }>
}"""
RANGE = """g (int64[1] x) => (int64[n] y) <int64 zero = {0}, int64 one = {1}> {
    end = Squeeze(x)
    y = Range(zero, end, one)
}"""
WEIGHTED = "g (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
ONE_INSTANCE = "instance_group { count: 1 }"


@pytest.fixture(scope="module")
def server(launch_for_module, tmp_path_factory):
    return launch_for_module(tmp_path_factory.mktemp("models"), "--model-control-mode=explicit")


def serve(server, name, *config, text=None):
    write_model(server.repository, name, *config, files=text and graph(text))
    response = server.request("POST", f"/v2/repository/models/{name}/load")
    assert response.ok, response.text


def infer(server, model, dtype=np.float32, timeout=None, **inputs):
    arrays = {name: np.array(values, dtype) for name, values in inputs.items()}
    given = [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]
    with triton.InferenceServerClient(server.grpc) as client:
        return client.infer(model, given, client_timeout=timeout).as_numpy("y").tolist()


def hosts(server):
    return {child.pid for child in psutil.Process(server.process.pid).children()}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps this division")
def test_a_division_that_traps_fails_only_its_request(server):
    serve(server, "divide", text=DIVIDE)
    serve(server, "neighbour", text=NEGATE)
    with pytest.raises(InferenceServerException, match=r"'divide' was killed by SIGFPE"):
        infer(server, "divide", np.int64, x=[-(2**63)], by=[-1])
    assert infer(server, "neighbour", x=[1]) == [-1]
    assert infer(server, "divide", np.int64, x=[6], by=[3]) == [2]
    assert "SIGFPE (signal 8) while executing the model 'divide'" in server.log()
    wait_until(lambda: is_healthy(server.http))


def test_an_endless_loop_stops_when_its_caller_leaves(server):
    serve(server, "endless", ONE_INSTANCE, text=UNTIL_TEN.replace("SIZE", "1"))
    before = hosts(server)
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        infer(server, "endless", timeout=0.5, x=[0])
    assert infer(server, "endless", x=[4]) == [12]
    assert before <= hosts(server)


def test_an_endless_loop_stops_at_the_timeout(server):
    timeout = parameter("tritoncore.execute_timeout_secs", "1")
    serve(server, "timed", ONE_INSTANCE, timeout, text=UNTIL_TEN.replace("SIZE", "1"))
    before = hosts(server)
    with pytest.raises(InferenceServerException, match="timeout of 1 s"):
        infer(server, "timed", x=[0])
    assert infer(server, "timed", x=[4]) == [12]
    assert before <= hosts(server) and is_healthy(server.http, "live")


def test_a_huge_output_meets_the_memory_limit(server):
    serve(server, "range", parameter("tritoncore.memory_limit_bytes", str(200 << 20)), text=RANGE)
    with pytest.raises(InferenceServerException, match="memory_limit_bytes"):
        infer(server, "range", np.int64, x=[2**26])
    assert infer(server, "range", np.int64, x=[3]) == [0, 1, 2]


@pytest.mark.parametrize("nested", [False, True], ids=["main graph", "subgraph"])
def test_writing_over_the_weights_changes_nothing_until_a_load(server, nested):
    name = f"table{int(nested)}"
    lookup = "<float[1] t = {0}> { NAME = Gather(t, x) }"
    branch = f"b () => (float[1] z) {lookup.replace('NAME', 'z')}"
    body = f"{{ yes = Equal(x, x) y = If(yes) <then_branch = {branch}, else_branch = {branch}> }}"
    text = f"g (int64[1] x) => (float[1] y) {body if nested else lookup.replace('NAME', 'y')}"
    folder = server.repository / name / "1"
    folder.mkdir(parents=True)

    def save(value):
        model = parse(text)
        holders = [each.g for each in model.graph.node[1].attribute] if nested else [model.graph]
        for holder in holders:
            table = onnx.numpy_helper.from_array(np.full(100_000, value, np.float32), "t")
            holder.initializer[0].CopyFrom(table)
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")

    save(1)
    serve(server, name)
    (folder / "weights").write_bytes(b"")
    assert infer(server, name, np.int64, x=[99_999]) == [1]
    save(2)
    assert infer(server, name, np.int64, x=[99_999]) == [1]
    serve(server, name)
    assert infer(server, name, np.int64, x=[99_999]) == [2]


def test_a_graph_and_its_weights_may_link_into_different_folders(server, tmp_path):
    with_external_weights(WEIGHTED, tmp_path / "model.onnx")
    folder = write_model(server.repository, "linked") / "1"
    for number, name in enumerate(["model.onnx", "weights.bin"]):
        (tmp_path / str(number)).mkdir()
        (folder / name).symlink_to(shutil.move(tmp_path / name, tmp_path / str(number) / "blob"))
    serve(server, "linked")
    assert infer(server, "linked", x=[1, 10]) == [2, 30]


def test_files_that_have_no_real_path_are_used(server, tmp_path):
    """As in another container's /proc/PID/root."""
    with_external_weights(WEIGHTED, tmp_path / "model.onnx")
    folder = write_model(server.repository, "pathless") / "1"
    with (tmp_path / "model.onnx").open() as model, (tmp_path / "weights.bin").open() as weights:
        for file in (model, weights):
            path = tmp_path / file.name
            (folder / path.name).symlink_to(f"/proc/{psutil.Process().pid}/fd/{file.fileno()}")
            path.unlink()
        serve(server, "pathless")
    assert infer(server, "pathless", x=[1, 10]) == [2, 30]


@pytest.mark.parametrize(
    ("location", "words"),
    [("../other", "outside its folder"), ("/other", "outside its folder"), ("gone", "be read")],
)
def test_weights_that_are_missing_or_outside_the_folder_are_named(server, location, words):
    path = server.repository / "astray/1/model.onnx"
    with_external_weights(WEIGHTED, path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    error = server.request("POST", "/v2/repository/models/astray/load").json()["error"]
    assert words in error and location in error


def test_a_batching_trial_that_would_never_end_is_given_up(load, monkeypatch):
    monkeypatch.setattr(signature, "TRIAL_SECS", 0.1)
    assert load(graph=UNTIL_TEN.replace("SIZE", "?")).config.max_batch_size == 0
