"""ModelInfer."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from urllib.parse import quote

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio

from tests.grpc_frontend.served import SERVICE, outputs_of, refused, request, unwrap, wrap
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore.tensors import DTYPES

NO_PROXY = [("grpc.enable_http_proxy", 0)]
PENDING = "nv_inference_pending_request_count"


def test_stock_clients(server):
    given = tritonclient.grpc.InferInput("IN", [2], "INT32")
    given.set_data_from_numpy(np.array([4, 5], np.int32))

    async def infer_async():
        Client = tritonclient.grpc.aio.InferenceServerClient
        async with Client(server.grpc, channel_args=NO_PROXY) as client:
            return await client.infer("echo", [given], request_id="r")

    with tritonclient.grpc.InferenceServerClient(server.grpc, channel_args=NO_PROXY) as client:
        results = client.infer("echo", [given], request_id="r"), asyncio.run(infer_async())
    for result in results:
        assert result.as_numpy("OUT").tolist() == [4, 5]
        assert (result.get_response().id, result.get_response().model_version) == ("r", "1")


@pytest.mark.parametrize("size", [16_000, 20_000, 600_000, 1_048_500, 1_100_000])
def test_repeated_large_calls_each_get_their_own_bytes(client, size):
    arrays = np.random.default_rng(size).integers(0, 256, (12, size), np.uint8)
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(
            lambda x: client.infer(request("mirror", inputs={"IN_UINT8": x})), arrays
        )
        assert [reply.raw_output_contents[0] for reply in replies] == list(map(bytes, arrays))


def test_every_datatype_as_raw_contents(client):
    inputs = {f"IN_{name}": np.array([1, 0], dtype) for name, dtype in DTYPES.items()}
    inputs["IN_BYTES"] = np.array([b"\xff", b""], object)
    response = client.infer(request("mirror", inputs=inputs))
    assert outputs_of(response) == {f"OUT{k[2:]}": array.tolist() for k, array in inputs.items()}


def test_typed_contents(client):
    samples = {
        "BOOL": ("bool", [True, False]),
        "INT8": ("int", [-128, 127]),
        "INT32": ("int", [-(2**31), 1]),
        "INT64": ("int64", [-(2**63), 1]),
        "UINT16": ("uint", [65535, 0]),
        "UINT64": ("uint64", [2**64 - 1, 0]),
        "FP32": ("fp32", [0.5, float("inf")]),
        "FP64": ("fp64", []),
        "BYTES": ("bytes", [b"a\0", b""]),
    }
    inputs = [
        {"name": f"IN_{name}", "datatype": name, "shape": [len(values)]}
        | {"contents": {f"{field}_contents": values}}
        for name, (field, values) in samples.items()
    ]
    outputs = [{"name": f"OUT_{name}"} for name in samples]
    response = client.call("ModelInfer", model_name="mirror", inputs=inputs, outputs=outputs)
    assert outputs_of(response) == {f"OUT_{name}": values for name, (_, values) in samples.items()}


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_message_above_grpcs_usual_limit(client, compression):
    array = np.arange(1_200_000, dtype=np.int32) % 7
    response = client.infer(request("echo", inputs={"IN": array}), compression=compression)
    assert response.raw_output_contents == [array.tobytes()]


def test_parameters_go_both_ways(client):
    own = {"flag": True, "number": -2, "share": 0.25, "text": "é"}
    response = client.infer(request("puppet", **own))
    assert unwrap(response.parameters).items() >= own.items()


def test_classification(client):
    scores = {"IN": np.array([[1, 3, 2]], np.float32)}
    wanted = [{"name": "OUT", "parameters": wrap({"classification": 2})}]
    response = client.infer(request("scores", inputs=scores, outputs=wanted))
    assert outputs_of(response) == {"OUT": [[b"3.000000:1:bee", b"2.000000:2:cat"]]}


def test_many_calls_at_once_each_get_their_own_answer(client):
    calls = [
        client.stub.ModelInfer.future(request("echo", inputs={"IN": np.int32([n])}), TIMEOUT)
        for n in range(1200)
    ]
    assert [outputs_of(call.result())["OUT"] for call in calls] == [[n] for n in range(1200)]


def test_refusals(client):
    with refused("NOT_FOUND", "absent"):
        client.infer(request("absent"))
    with refused("UNIMPLEMENTED", "ModelStreamInfer"):
        client.infer(request("talker"))
    with refused("INVALID_ARGUMENT", "not a valid ModelInferRequest"):
        client.channel.unary_unary(f"{SERVICE}ModelInfer")(b"\xff\xff", TIMEOUT)
    with refused("UNIMPLEMENTED"):
        client.channel.unary_unary(f"{SERVICE}Nothing")(b"", TIMEOUT)


def test_request_refused_while_decoding_is_counted_once(server, client):
    def failures():
        return server.metric("nv_inference_request_failure", model="echo")

    before, message = failures(), request("echo")
    message.raw_input_contents[0] = b"short"
    with refused("INVALID_ARGUMENT", "'IN' has 5 bytes"):
        client.infer(message)
    assert failures() == before + 1


@pytest.mark.parametrize("filler", ["x", "é\n%"])
def test_long_error_keeps_its_status_and_both_ends(client, filler):
    with pytest.raises(grpc.RpcError) as caught:
        client.infer(request("puppet", error=f"first {filler * 30_000} last"))
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    # nginx has 4 KiB for all the trailers.
    assert len(quote(caught.value.details(), safe=" []")) <= 3500
    assert f"first {filler}" in caught.value.details()
    assert caught.value.details().endswith(f"{filler} last")


def test_cancellation_drops_queued_work_and_reaches_running_work(server, client):
    def start(id):
        return client.stub.ModelInfer.future(request("puppet", id, gated=True), TIMEOUT)

    running = {id: start(id) for id in ("one", "two")}
    for id in running:
        client.wait_for("puppet", f"{id}.started")
    queued = start("queued")
    wait_until(lambda: server.metric(PENDING, model="puppet") == 1)
    queued.cancel()
    wait_until(lambda: server.metric(PENDING, model="puppet") == 0)
    for id, call in running.items():
        call.cancel()
        client.wait_for("puppet", f"{id}.cancelled")
    client.infer(request("puppet"))
    assert not client.file("puppet", "queued.started").exists()


def test_deadline_cancels_the_request(client):
    client.call("ServerLive")
    with refused("DEADLINE_EXCEEDED"):
        client.stub.ModelInfer(request("puppet", "late", gated=True), timeout=0.5)
    client.wait_for("puppet", "late.cancelled")


@pytest.fixture
def segment():
    memory = SharedMemory(f"tritoncore-test-{uuid.uuid4().hex}", create=True, size=64)
    yield memory
    memory.close()
    memory.unlink()


def test_shared_memory_beside_raw_contents(client, segment):
    def at(offset):
        place = {"shared_memory_byte_size": 2, "shared_memory_offset": offset}
        return wrap({"shared_memory_region": "io", **place})

    client.call("SystemSharedMemoryRegister", name="io", key=f"/{segment.name}", byte_size=64)
    assert client.call("SystemSharedMemoryStatus").regions["io"].byte_size == 64
    segment.buf[:2] = b"\1\2"
    fields = {
        "model_name": "mirror",
        "inputs": [
            {"name": "IN_INT8", "datatype": "INT8", "shape": [2], "parameters": at(0)},
            {"name": "IN_UINT8", "datatype": "UINT8", "shape": [2]},
        ],
        "raw_input_contents": [b"\3\4"],
        "outputs": [{"name": "OUT_UINT8", "parameters": at(8)}, {"name": "OUT_INT8"}],
    }
    response = client.call("ModelInfer", **fields)
    names = [output.name for output in response.outputs]
    contents = dict(zip(names, response.raw_output_contents, strict=True))
    assert contents == {"OUT_UINT8": b"", "OUT_INT8": b"\1\2"}
    assert segment.buf[7:11] == b"\0\3\4\0"

    client.call("SystemSharedMemoryUnregister", name="io")
    with refused("INVALID_ARGUMENT", "not registered"):
        client.call("ModelInfer", **fields)
