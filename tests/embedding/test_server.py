import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import wait_until
from tritoncore import Code, Server, ServingError

COUNT = """
import numpy as np

def execute(requests):
    for request in requests:
        for number in range(request.inputs["IN"].item()):
            if request.cancelled:
                break
            request.send({"OUT": np.array([number])})
        request.respond()
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    backend = 'backend: "scripted"'
    numbers = takes("IN", "INT64", [-1]), gives("OUT", "INT64", [-1])
    write_model(folder, "same", backend, *numbers)
    write_model(folder, "text", backend, takes("IN", "BYTES", [-1]), gives("OUT", "BYTES", [-1]))
    decoupled = "model_transaction_policy { decoupled: true }"
    write_model(folder, "count", backend, *numbers, decoupled, files={"script.py": COUNT})
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository) as running:
        yield running


def test_many_threads_infer_at_once(server):
    def call(number):
        return server.infer("same", {"IN": np.array([number])}).outputs["OUT"].item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(200))) == list(range(200))


def test_text_is_taken_as_str_or_bytes(server):
    outputs = server.infer("text", {"IN": ["żółw", b"a\0"]}).outputs
    assert outputs["OUT"].tolist() == ["żółw".encode(), b"a\0"]


def test_failures_raise_with_their_code(server):
    for model, code in (("absent", Code.NOT_FOUND), ("count", Code.UNSUPPORTED)):
        with pytest.raises(ServingError, match=model) as caught:
            server.infer(model, {"IN": [1]})
        assert caught.value.code is code


def test_a_stream_is_read_to_its_end_or_cancelled_by_closing(server):
    endless = server.stream("count", {"IN": [10**12]})
    assert next(endless).outputs["OUT"] == [0]
    endless.close()
    responses = server.stream("count", {"IN": [200]})
    assert [each.outputs["OUT"].item() for each in responses] == list(range(200))


def test_asyncio(repository):
    async def main():
        async with Server(repository) as server:
            calls = [server.infer_async("same", {"IN": [n]}, id=str(n)) for n in range(3)]
            ids = [response.id for response in await asyncio.gather(*calls)]
            stream = server.stream_async("count", {"IN": [100]})
            return ids, [each.outputs["OUT"].item() async for each in stream]

    assert asyncio.run(main()) == (["0", "1", "2"], list(range(100)))


def test_it_opens_no_port_and_leaves_no_thread(repository):
    def listening():
        return [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]

    threads, ports = set(threading.enumerate()), listening()
    with Server(repository) as server:
        assert server.is_model_ready("same")
        assert listening() == ports
    wait_until(lambda: set(threading.enumerate()) <= threads, timeout=10)
    with pytest.raises(ServingError, match="not running"):
        server.infer("same", {"IN": [1]})


def test_a_failed_start_raises_with_the_reason(tmp_path):
    write_model(tmp_path, "odd", 'backend: "scripted"', "max_batch_size: {")
    with pytest.raises(ServingError, match="odd"), Server(tmp_path):
        pass


@pytest.mark.parametrize("order", [1, -1])
def test_beside_tritonclient_in_either_order(order):
    imports = ["import tritonclient.grpc", "from tritoncore import Server"][::order]
    use = "with Server('examples/quickstart') as s: print(s.model_config('softmax')['backend'])"
    done = subprocess.run(
        [sys.executable, "-c", "\n".join([*imports, use])], capture_output=True, text=True
    )
    assert done.stdout == "onnxruntime\n", done.stderr


def test_options_take_any_whole_number_and_refuse_the_rest(server):
    options = {"timeout_us": 6e7, "priority": np.int64(1), "model_version": 1}
    assert server.infer("same", {"IN": [1]}, **options).model_version == "1"
    for name, value in (("timeout_us", 0.5), ("priority", "1"), ("sequence_id", None)):
        with pytest.raises(ServingError, match=f"{name} is .* whole number"):
            server.infer("same", {"IN": [1]}, **{name: value})
