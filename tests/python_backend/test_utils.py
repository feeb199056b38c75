"""triton_python_backend_utils outside a server."""

import asyncio
import gc
import json
import re
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from triton_python_backend_utils.testing import FakeServer, sender_of

MANUAL = Path(__file__).parents[2] / "docs" / "python-models.md"


def test_the_manuals_model_passes_the_manuals_unit_test(tmp_path):
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", MANUAL.read_text(), re.S):
        (tmp_path / name).write_text(code)
    command = [sys.executable, "-m", "pytest", "-q", "test_model.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("dtype", [bool, np.uint64, np.int8, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_dlpack_keeps_the_type_and_shares_the_memory(dtype, shape):
    array = np.ones(shape, dtype)
    for source in (pb.Tensor("A", array), pb.Tensor("A", array).to_dlpack(), array):
        shared = pb.Tensor.from_dlpack("B", source).as_numpy()
        assert (shared.dtype, shared.shape) == (array.dtype, shape)
        assert np.shares_memory(shared, array) or not array.size


def test_dlpack_follows_strides_and_returns_the_memory_when_done():
    array = np.arange(6).reshape(2, 3).copy()
    alive, capsule = weakref.ref(array), array.T.__dlpack__()
    view = pb.Tensor.from_dlpack("T", capsule).as_numpy()[1:]
    with pytest.raises(pb.TritonModelException, match="not been used"):
        pb.Tensor.from_dlpack("T", capsule)
    del array, capsule
    gc.collect()
    assert alive() is not None
    assert view.tolist() == [[1, 4], [2, 5]]
    del view
    assert alive() is None


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: pb.Tensor("", np.zeros(1)), "name"),
        (lambda: pb.Tensor("T", None), "needs an array"),
        (lambda: pb.Tensor("T", np.zeros(1, complex)), "complex128"),
        (lambda: pb.Tensor("T", np.array([b""], object)).to_dlpack(), "BYTES"),
        (lambda: pb.InferenceResponse([np.zeros(1)]), "not ndarray"),
        (lambda: pb.InferenceResponse(pb.Tensor("T", [1])), "not one tensor"),
        (lambda: pb.InferenceResponse(parameters={"k": [1]}), "'k' is list"),
        (lambda: pb.InferenceResponse(parameters={"k": 2**63}), "64 bits"),
        (lambda: kit.call("m", 1, timeout=-1), "timeout"),
        (lambda: kit.call("m", 1).get_response_sender().send(), "needs a response"),
        (lambda: kit.call("m", 1).get_response_sender().send(kit.reply(1), 2), "flags"),
        (lambda: pb.MetricFamily("m", "", pb.MetricFamily.COUNTER).Metric().set(1), "no set"),
        (lambda: pb.MetricFamily("m", "", pb.MetricFamily.COUNTER).Metric().increment(-1), "-1"),
        (lambda: pb.MetricFamily("m", "", pb.MetricFamily.HISTOGRAM).Metric(), "buckets"),
        (lambda: pb.deserialize_bytes_tensor(b"\5\0\0\0abc"), "past the end"),
    ],
)
def test_a_mistake_raises_where_it_is_made(mistake, words):
    with pytest.raises(pb.TritonModelException, match=words):
        mistake()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: pb.Tensor("T", None),
        lambda: pb.Tensor(1, np.zeros(1)),
        lambda: pb.Tensor.from_dlpack(None, np.zeros(1)),
        lambda: pb.InferenceResponse([np.zeros(1)]),
        lambda: pb.InferenceResponse(pb.Tensor("T", [1])),
        lambda: pb.TritonError("", "bad"),
        lambda: pb.InferenceRequest(inputs=[None]),
        lambda: pb.InferenceRequest(requested_output_names="Y"),
        lambda: kit.call("m", model_version=1.5),
        lambda: kit.call("m", model_version="latest"),
        lambda: kit.call("m", correlation_id=1.5),
        lambda: kit.call("m", flags=-1),
        lambda: kit.call("m", timeout="1"),
        lambda: kit.call("m", trace=1),
        lambda: kit.call("m", preferred_memory=1),
        lambda: pb.PreferredMemory("gpu"),
        lambda: pb.MetricFamily("m", "", "counter"),
        lambda: kit.call("m").get_response_sender().send([kit.reply(1)]),
    ],
)
def test_a_wrong_argument_is_caught_by_either_class_that_triton_raises(mistake):
    with pytest.raises(TypeError) as raised:
        mistake()
    assert isinstance(raised.value, pb.TritonModelException)


def test_sending_after_the_final_flag_raises_in_tritons_words():
    sender = kit.call("m").get_response_sender()
    sender.send(flags=kit.FINAL)
    for arguments in [(kit.reply(1),), (None, kit.FINAL)]:
        with pytest.raises(pb.TritonModelException, match="Response sender has been closed"):
            sender.send(*arguments)


@pytest.mark.parametrize("sequence", [tuple, iter, lambda items: np.array(items, object)])
@pytest.mark.parametrize("count", [0, 2])
def test_any_sequence_of_tensors_is_taken(sequence, count):
    tensors = [pb.Tensor(f"T{index}", np.zeros(1)) for index in range(count)]
    assert pb.InferenceResponse(sequence(tensors)).output_tensors() == tensors
    assert pb.InferenceRequest(inputs=sequence(tensors)).inputs() == tensors


def test_a_tensor_copies_what_triton_copies_so_a_batch_may_reuse_a_buffer():
    numbers, texts = np.zeros((2, 2)), np.array([b"old"], object)
    shared, strided, text = (pb.Tensor("T", array) for array in (numbers, numbers[:, 0], texts))
    numbers[:], texts[:] = 1, b"new"
    assert [tensor.as_numpy().flat[0] for tensor in (shared, strided, text)] == [1, 0, b"old"]


def test_byte_tensors_and_type_numbers_round_trip():
    raw = pb.serialize_byte_tensor(np.array([[b"a\0", "é"]], object))
    assert raw == b"\2\0\0\0a\0\2\0\0\0\xc3\xa9"
    assert pb.deserialize_bytes_tensor(raw).tolist() == [b"a\0", "é".encode()]
    for number in range(1, 15):
        assert pb.numpy_to_triton_type(pb.triton_to_numpy_type(number)) == number


def test_completion_fills_gaps_and_refuses_contradictions():
    given = {
        "max_batch_size": 8,
        "sequence_batching": {},
        "input": [{"name": "X", "data_type": "TYPE_INVALID", "dims": [3]}],
    }
    config = pb.ModelConfig(json.dumps(given))
    wanted = {"name": "X", "data_type": "TYPE_FP32", "dims": [3], "optional": True}
    config.add_input(wanted)
    assert config.as_dict()["input"] == [wanted]
    for mistake, words in [
        (lambda: config.add_input({**wanted, "dims": [4]}), "dims"),
        (lambda: config.add_output(wanted), "optional"),
        (lambda: config.add_output({"name": "Y"}), "data_type"),
        (lambda: config.set_max_batch_size(4), "max_batch_size 8"),
        (config.set_dynamic_batching, "sequence_batching"),
    ]:
        with pytest.raises(ValueError, match=words):
            mistake()


def test_the_fake_server_answers_calls_and_keeps_metrics():
    async def read():
        return [kit.result(r)[0] async for r in await kit.call("m", 3).async_exec(decoupled=True)]

    with FakeServer({"m": lambda request: map(kit.reply, range(kit.first(request)))}):
        assert asyncio.run(read()) == [0, 1, 2]
        assert kit.call("m", 1).exec().error().code() == pb.TritonError.UNSUPPORTED
        pb.unload_model("m")
        assert not pb.is_model_ready("m")
        family = pb.MetricFamily("depth", "", pb.MetricFamily.GAUGE)
        family.Metric({"a": "b"}).set(4)
        assert family.Metric({"a": "b"}).value() == 4
    assert kit.call("m", 1).exec().error().code() == pb.TritonError.NOT_FOUND


def test_a_recording_sender_keeps_copies():
    request, buffer = pb.InferenceRequest(), np.zeros(1)
    for value in (1, 2):
        buffer[0] = value
        request.get_response_sender().send(kit.answer(buffer), kit.FINAL if value == 2 else 0)
    sender = sender_of(request)
    assert ([kit.result(r)[0] for r in sender.responses], sender.ended) == ([1, 2], True)
    sender.cancelled = True
    assert request.is_cancelled()


def test_look_ups_take_a_models_own_stand_ins():
    tensor = pb.Tensor(b"X", np.ones(1))
    wrapper = SimpleNamespace(inputs=lambda: [tensor], output_tensors=lambda: [tensor])
    for find in (pb.get_input_tensor_by_name, pb.get_output_tensor_by_name):
        assert (find(wrapper, "X"), find(wrapper, "Y")) == (tensor, None)
